"""A model with Qwen3.5-0.8B's shape and random weights, beside its peers.

python -m benchmarks.hybrid write FOLDER
python -m benchmarks.hybrid lora FOLDER
python -m benchmarks --tasks decode prompt --contenders gptmesh llama.cpp --models FOLDER
"""

import argparse
import itertools
import multiprocessing
import os
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import machine, mkl
from benchmarks.contender import SMOLLM, Clock, Shape

KEYS: dict[str, Any] = {
    **{"n_layer": 24, "n_embd": 1024, "n_inner": 3584, "n_vocab": 248320, "n_ctx": 4096},
    **{"n_head": 8, "n_kv_head": 2, "head_dim": 256, "qk_norm": True, "attention_gate": "features"},
    **{"attention_types": [[["deltanet"] * 3 + ["global"], 6]], "deltanet_heads": 16},
    **{"deltanet_head_dim": 128, "rotary_emb": True, "rotary_fraction": 0.25, "rotary_base": 1e7},
    **{"rms_norm": True, "norm_epsilon": 1e-6, "no_bias": True, "qkv_bias": False},
    **{"mlp_glu": True, "activation_function": "silu"},
}
_RANK, _CONTEXT, _BATCH = 16, 512, 2
_LOSS_TOLERANCE = 2e-3  # Of the first step, which bfloat16 rounds.


class Case(NamedTuple):
    contender: str
    precision: str
    recomputes: bool


class Figures(NamedTuple):
    tokens_per_second: float
    peak_gib: float
    first_loss: float
    precision: str


def write(folder: Path) -> None:
    """With SmolLM2's tokenizer, in bfloat16 as the model is published."""
    import gptmesh
    from gptmesh.cluster.job import ONE_PROCESS
    from gptmesh.interop.formats import export
    from gptmesh.model.initial import InitialWeights
    from gptmesh.runs.sources import open_model

    config, tokenizer = gptmesh.Config(**KEYS), open_model(SMOLLM, job=ONE_PROCESS).tokenizer
    assert tokenizer is not None
    export("hf", config, InitialWeights(config), tokenizer.with_context(0), str(folder), "bfloat16")


def _train_with_peft(case: Case, shape: Shape, inputs: Path, clock: Clock) -> None:
    """In bfloat16 the frozen weights are held so too, as recipes have them."""
    import peft
    import torch
    import transformers

    from benchmarks.peers import torch_eager

    model = transformers.AutoModelForCausalLM.from_pretrained(
        shape.init_from, dtype=getattr(torch, case.precision), attn_implementation="sdpa"
    )
    if case.recomputes:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    settings = peft.LoraConfig(r=_RANK, lora_alpha=_RANK, target_modules="all-linear")
    model = peft.get_peft_model(model, settings).train()

    def mean_loss(tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        loss = model(input_ids=tokens, labels=labels, shift_labels=labels, use_cache=False).loss
        return torch.as_tensor(loss)

    trained = [tensor for tensor in model.parameters() if tensor.requires_grad]
    torch_eager.fit(trained, mean_loss, shape, inputs, clock, case.precision)


def _measure(case: Case, shape: Shape, inputs: Path) -> Figures:
    clock, chosen = Clock(), case.precision
    if case.contender == "gptmesh":
        from benchmarks import ours

        chosen = ours.train(shape, inputs, clock, case.precision, recompute_grad=case.recomputes)
    else:
        _train_with_peft(case, shape, inputs, clock)
    speed = shape.tokens_per_step / clock.seconds_per_step
    return Figures(speed, machine.peak_memory_bytes() / 2**30, clock.losses[0], chosen)


def lora(folder: Path, turns: int, recomputes: bool) -> None:
    """Each case has a process of its own in each turn, and all take the same batches."""
    from benchmarks import ours

    sizes = {key: KEYS[key] for key in ("n_layer", "n_head", "n_embd", "n_vocab")}
    shape = Shape("", **sizes, n_ctx=_CONTEXT, batch=_BATCH, init_from=str(folder), lora_rank=_RANK)
    cases = [Case("gptmesh", "float32", recomputes), Case("PEFT", "float32", recomputes)]
    cases += [Case("gptmesh", "auto", recomputes), Case("PEFT", "bfloat16", recomputes)]
    found: dict[Case, list[Figures]] = {case: [] for case in cases}
    os.environ.update(mkl.environment())
    with tempfile.TemporaryDirectory() as inputs:
        ours.write_inputs(shape, Path(inputs))
        for _, case in itertools.product(range(turns), cases):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                found[case].append(process.submit(_measure, case, shape, Path(inputs)).result())
            print(*case, found[case][-1], flush=True)
    losses = [figures.first_loss for own in found.values() for figures in own]
    if not max(losses) - min(losses) < _LOSS_TOLERANCE:
        raise SystemExit(f"error: the first losses differ: {losses}")
    for case, own in found.items():
        speeds, peaks, *_ = zip(*own, strict=True)
        print(
            f"{case.contender}, {case.precision}: {statistics.median(speeds):.0f} tokens/s "
            f"({min(speeds):.0f} to {max(speeds):.0f}), peak {statistics.median(peaks):.2f} GiB"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("task", choices=("write", "lora"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--turns", type=int, default=3, help="of lora (default: 3)")
    parser.add_argument("--recompute", action="store_true", help="activations, on both sides")
    args = parser.parse_args()
    if args.task == "write":
        write(args.folder)
    else:
        lora(args.folder.resolve(), args.turns, args.recompute)
