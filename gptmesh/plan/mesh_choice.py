"""Fitting a config to the job's devices, by rule and never by timing, so the choice repeats."""

import dataclasses
import logging
import shlex
from typing import Literal

from gptmesh.cluster import machine
from gptmesh.cluster.engine import accelerators
from gptmesh.cluster.members import find_cluster
from gptmesh.config import Config
from gptmesh.errors import InputError, setting
from gptmesh.mesh.native import require_engine_can_run
from gptmesh.mesh.tiling import count_microbatches, divisors
from gptmesh.plan import hardware, search, units
from gptmesh.plan.estimate import Planner
from gptmesh.plan.layer_costs import flops_per_token

logger = logging.getLogger(__name__)

# What `--auto_layout` and `--auto_layout_and_mesh_shape` leave to the planner.
Auto = Literal["layout", "mesh"]
# A GPU's share of a step. An H100 needs about 15 ms for this in float32. Below that, launching
# kernels and collectives is assumed to take as long as the arithmetic.
_LEAST_FLOPS = 1e12


def fit_for_training(config: Config, auto: Auto | None = None) -> Config:
    """With no mesh given, also chooses one, and the microbatch size. Warns if it will not fit."""
    given = config
    available, devices = _available(1 if auto == "mesh" else config.n_devices)
    is_free = auto == "mesh" or config.mesh_shape is None
    if available.is_gpu and devices and is_free and find_cluster().size == 1:
        devices = gpus_worth_using(config, devices)
    if auto:
        if is_free:
            ranked = search.best_layouts(config, available, devices)
        else:
            ranked = search.best_on_own_mesh(config, available)
        config = search.require_one(ranked, config, devices).config
        logger.info("Planned: %s", shlex.join(search.flags(given, config)) or "as in the config")
    elif config.mesh_shape is None:
        config = search.with_default_mesh(config, available, devices)
    check_machine(config)
    estimate = Planner(config, available).estimate(config)
    if estimate.bubble and count_microbatches(config) < config.shards("layers"):
        logger.warning(
            "With fewer microbatches than stages, the pipeline is idle %.0f%% of the time. "
            'Raise "train_batch_size", or lower "tokens_per_mb_per_replica".',
            100 * estimate.bubble,
        )
    if not estimate.fits:
        logger.warning(
            "Training needs about %s of memory, and there is %s. %s",
            *(units.size(estimate.peak), units.size(available.usable_memory)),
            search.how_to_fit(given, estimate),
        )
    return config


def gpus_worth_using(config: Config, visible: int) -> int:
    """The most that divide the batch and are kept busy, or more if the model needs their memory."""
    flops = flops_per_token(config) * config.train_batch_size * config.n_ctx
    busy = [n for n in divisors(config.train_batch_size) if n <= min(visible, flops / _LEAST_FLOPS)]
    least = min(visible, search.required_replicas(config) or max(busy, default=1))
    for count in range(least, visible):
        ranked = search.best_layouts(config, hardware.own_gpus(), count)
        if any(estimate.fits_with_headroom for estimate in ranked):
            why = 'more would not share this batch well. "mesh_shape" overrides it.'
            logger.info("Using %d of %d GPUs: %s", count, visible, why)
            return count
    return visible


def can_drive(n_devices: int) -> bool:
    """Whether this process can have that many devices."""
    return n_devices <= (accelerators().number or machine.most_logical_devices())


def check_machine(config: Config) -> None:
    require_engine_can_run(config)
    processes, (platform, count) = find_cluster().size, accelerators()
    if not can_drive(config.n_devices // processes):
        who = f"each of {processes} processes" if processes > 1 else "this machine"
        kind = f"{platform.upper()}{'s' * (count > 1)}"
        has = f"{count} visible {kind}" if count else f"{machine.usable_cores()} cores"
        more = "use more machines" if count else "start more processes"
        raise InputError(
            f'{config.source}: mesh_shape "{config.mesh_shape}" has {config.n_devices} devices, '
            f"and {who} has {has}. Add {setting('mesh_shape', None)} {setting('layout', None)} "
            f"to have a mesh chosen, or {more} (see docs/scaling.md)."
        )
    if not count and not machine.has_instructions_for(config.precision):
        logger.warning(
            "This processor has no %s instructions, so it will be slower than float32 (%s).",
            *(config.precision, setting("precision", "float32")),
        )


def _available(asked_for: int) -> tuple[hardware.Hardware, int | None]:
    """This job's hardware, and its number of devices unless one process may choose that."""
    processes, (platform, count) = find_cluster().size, accelerators()
    if count:
        device = hardware.own_gpus() if platform == "gpu" else hardware.tpu()
        return dataclasses.replace(device, processes=processes), processes * count
    if processes == 1:
        return hardware.this_machine(), None
    per_process = max(1, asked_for // processes)
    return hardware.cpu_cluster(devices_per_process=per_process), processes
