"""The `xla` engine's programs for a config, with what the runner must know to call them."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax.extend import mlir as converters
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from benchmarks.travelling.runner.manifest import Case, Model, Program, Weight, prompt_length
from benchmarks.travelling.runner.seeded import seed_of
from benchmarks.travelling.shapes import CACHE_POSITIONS
from gptmesh.config import Config
from gptmesh.estimator.compiling import described_mesh, lower_training, without_weights
from gptmesh.estimator.decoding import as_arrays
from gptmesh.estimator.xla_decoding import XlaDevice
from gptmesh.mesh.tiling import count_microbatches
from gptmesh.mesh.tracing import Buffer, Lowered
from gptmesh.model.initial import InitialWeights
from gptmesh.model.weights import weight_specs
from gptmesh.optim.optimizer import starting_values
from gptmesh.pjrt.module import Module
from gptmesh.plan.hardware import Hardware
from gptmesh.sampling.engine import Step
from gptmesh.sampling.options import SampledIds, SamplingOptions
from gptmesh.steps.attention_check import comparison, shapes_for_cudnn

# Gains and biases are random too, so that a misplaced one changes the loss.
_LEAST_DEVIATION = 0.02


class Lowerer:
    """`files` collects the programs, by their names in the folder."""

    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self.files: dict[str, bytes] = {}

    def training(self, config: Config) -> Case:
        """With our own attention blocks, and also with cuDNN's attention where that applies."""
        case = _empty_case(config, config.train_batch_size)
        mesh, shapes = described_mesh(config, self._hardware), shapes_for_cudnn([config])
        read = starting_values(config, InitialWeights(config), 0, training=True)
        for attention in ("blocks", "cudnn") if shapes else ("blocks",):
            mesh.tiling = mesh.tiling._replace(cudnn=attention == "cudnn")
            lowered, metrics = lower_training(config, mesh)
            inputs = dict.fromkeys(("tokens", "labels", "step"), 0)
            names = {buffer: buffer.name for buffer in lowered.reads}
            case["programs"][attention] = self._program(lowered, names, inputs, metrics)
            for name in names.values() - case["model"]["weights"].keys():
                case["fills"][name] = float(read(name, ()))
        case["comparisons"] = [
            self._program(comparison(mesh, shape).lower(), {}, {}, ["error"]) for shape in shapes
        ]
        return case

    def decoding(self, config: Config, batch: int, prefills: bool) -> Case:
        """Greedy, on matrices that are held in the config's precision."""
        config = config.replace(weight_dtype=config.precision)
        case = _empty_case(config, batch)
        binder = without_weights(config, described_mesh(config, self._hardware), frozen=True)
        device = XlaDevice(binder, binder.on_xla, SampledIds.of(config, None))
        allocate = device.allocate.lower(batch, case["capacity"])
        for buffer, of in zip(allocate.writes, allocate.module.results, strict=False):
            buffer.shape = of.shape
        made = {buffer: f"made/{number}" for number, buffer in enumerate(allocate.writes)}

        def add(name: str, lowered: Lowered, inputs: Mapping[str, Any], *outputs: str) -> None:
            names = {buffer: buffer.name for buffer in lowered.reads} | made
            case["programs"][name] = self._program(lowered, names, inputs, outputs)

        add("allocate", allocate, {}, "nothing")
        rows = np.zeros(batch, np.int32)
        if prefills:
            tokens = np.zeros((batch, prompt_length(case) - 1), np.int32)
            inputs = dict.fromkeys(("slots", "tokens", "lengths", "start"), 0)
            add("prefill", device.prefill.lower(rows, tokens, rows, 0), inputs, "nothing")
        step = Step(rows, rows, rows, rows, seen=np.full((batch, 1), -1, np.int32))
        options = dict(sorted(as_arrays(SamplingOptions(temperature=0)).items()))
        values = step._asdict() | options | {"logprobs": np.array(False)}
        defaults = {name: value.item(0) for name, value in values.items()}
        decode = device.run_decode.lower(step, options, False)
        add("decode", decode, defaults, "token", "logprob", "entropy")
        return case

    def _program(
        self,
        lowered: Lowered,
        names: Mapping[Buffer, str],
        inputs: Mapping[str, Any],
        outputs: Sequence[str],
    ) -> Program:
        module, artifact = lowered.module, _for_older_runtimes(lowered.module)
        assert len(module.arguments) == len(lowered.reads) + len(inputs)
        assert len(module.results) == len(lowered.writes) + len(outputs)
        file = f"programs/{hashlib.sha256(artifact).hexdigest()[:16]}.mlirbc"
        self.files[file] = artifact
        return Program(
            file=file,
            arguments=list(module.arguments),
            results=list(module.results),
            n_updated=module.n_updated,
            reads=[names[buffer] for buffer in lowered.reads],
            writes=[names[buffer] for buffer in lowered.writes],
            inputs=dict(inputs),
            outputs=list(outputs),
        )


def _for_older_runtimes(module: Module) -> bytes:
    """The GPU machine's JAX may be older than this one."""
    oldest = stablehlo.StablehloCompatibilityRequirement.WEEK_12
    version = stablehlo.get_version_from_compatibility_requirement(oldest)
    with mlir.make_ir_context():
        bytecode = mlir.module_to_bytecode(module.parsed())
    return bytes(converters.serialize_portable_artifact(bytecode, version))


def _empty_case(config: Config, batch: int) -> Case:
    assert config.n_vocab is not None
    weights = {
        name: Weight(
            shape=list(spec.shape),
            seed=seed_of(name),
            mean=spec.mean,
            deviation=spec.std or _LEAST_DEVIATION,
            decays=spec.decays,
        )
        for name, spec in weight_specs(config).items()
    }
    model = Model(
        n_layer=config.n_layer,
        n_embd=config.n_embd,
        n_ctx=config.n_ctx,
        n_vocab=config.n_vocab,
        rotary_base=config.rotary_base if config.rotary_emb else None,
        rms_norm=config.rms_norm,
        norm_epsilon=config.norm_epsilon,
        activation=config.activation_function,
        precision=config.precision,
        weights=weights,
    )
    return Case(
        model=model,
        batch=batch,
        microbatches=count_microbatches(config),
        capacity=min(CACHE_POSITIONS, config.n_ctx),
        adamw={
            "lr": config.lr,
            "betas": (config.beta1, config.beta2),
            "eps": config.epsilon,
            "weight_decay": config.weight_decay,
        },
        clip_norm=config.gradient_clipping or None,
        fills={},
        programs={},
        comparisons=[],
    )
