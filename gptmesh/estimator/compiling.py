"""The `xla` engine's steps for a config alone, with no weights, no data and no devices."""

import functools
import importlib.util
import time
from typing import Any

import numpy as np

from gptmesh.cluster.job import ONE_PROCESS
from gptmesh.cluster.pjrt_client import start_jax
from gptmesh.config import Config
from gptmesh.errors import InputError
from gptmesh.estimator.on_xla import training_function
from gptmesh.estimator.restore import Binder, SecondModel, bind_model
from gptmesh.mesh.native import refuse_offload
from gptmesh.mesh.resident import ResidentStore
from gptmesh.mesh.simd import SimdMesh
from gptmesh.mesh.tracing import Lowered
from gptmesh.objectives import can_share_prompts, needs_second_model, placed_beside
from gptmesh.plan.accelerators import PUBLISHED
from gptmesh.plan.cost import packs_examples, tiling_for
from gptmesh.plan.hardware import Hardware
from gptmesh.runtime import quietly
from gptmesh.steps.rows import Rows
from gptmesh.waiting import waiting


def described_mesh(config: Config, hardware: Hardware) -> SimdMesh:
    """Of GPUs of that kind, which can only be compiled for."""
    start_jax("--compile", extra="cuda")
    if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
        raise InputError('--compile needs the CUDA compiler. Install it: pip install -e ".[cuda]".')
    from gptmesh.pjrt.devices import Devices
    from gptmesh.pjrt.targets import Target, described_devices

    gpu, axes = PUBLISHED[hardware.name], config.mesh_axes or {"all": 1}
    chip = gpu.capability, gpu.multiprocessors, gpu.flops
    memories = hardware.memory, gpu.memory_bandwidth, gpu.cache_mebibytes * 2**20
    with quietly():
        found = described_devices(
            Target(hardware.name, *chip, *memories),
            config.n_devices,
            hardware.devices_per_node or 1,
        )
    runtime, tiling = Devices(found, list(axes.values())), tiling_for(config, hardware)
    rules = config.layout_rules
    return SimdMesh(axes, rules, runtime, tiling, ONE_PROCESS, config.reduce_dtype, config.tf32)


def without_weights(config: Config, mesh: SimdMesh, frozen: bool = False) -> Binder:
    """The model on variables that are never loaded. `config.sources` say what they would hold."""
    refuse_offload(config)
    sources, second = config.sources, None
    store = ResidentStore(sources.start_fits_bfloat16)
    if needs_second_model(config) and not frozen:
        fits = sources.teacher_fits_bfloat16 if config.teacher else sources.start_fits_bfloat16
        other = placed_beside(sources.teacher or config, config)
        second = SecondModel(other, ResidentStore(fits), None)
    bind = functools.partial(bind_model, config, store, mesh, frozen, not frozen, second)
    return Binder(bind, mesh, store, [config, *([second.config] if second else [])], [])


def lower_training(config: Config, mesh: SimdMesh) -> tuple[Lowered, list[str]]:
    """Also gives the names of its metrics."""
    batch = np.broadcast_to(np.int32(0), (config.train_batch_size, config.n_ctx))
    rows = Rows(batch, batch, batch if packs_examples(config) else None)
    if config.is_on_policy:
        readers = batch if can_share_prompts(config) else None
        rows = rows._replace(last_readers=readers, advantages=batch.astype(np.float32))
    inputs: Any = rows, np.int64(0)
    function = training_function(without_weights(config, mesh), *inputs)
    return function.lower(*inputs), sorted(function.outputs)


def compile_training(config: Config, hardware: Hardware) -> dict[str, Any]:
    """The bytes that the step needs on each device, and how long all of compiling it took."""
    start = time.perf_counter()
    with waiting("Lowering the step"):
        mesh = described_mesh(config, hardware)
        lowered, _ = lower_training(config, mesh)
    with waiting(f"Compiling it for {hardware.name}"), quietly():
        memory = mesh.runtime.compile(lowered.module).memory
    total = sum(memory.values())
    return {
        "bytes": total,
        "state_bytes": memory["arguments"],
        "temporary_bytes": total - memory["arguments"],
        "fits": total <= hardware.usable_memory,
        "seconds": time.perf_counter() - start,
    }
