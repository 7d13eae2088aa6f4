"""Choosing a layout, and the settings that make it fit. By rule, never by timing, so it repeats."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from gptmesh.config import Config
from gptmesh.errors import InputError
from gptmesh.mesh.native import runs_natively
from gptmesh.mesh.tiling import count_microbatches, divisors
from gptmesh.plan.estimate import Estimate, Planner
from gptmesh.plan.hardware import Hardware
from gptmesh.plan.layouts import on_any_mesh, required_replicas

# The keys that a plan may change. None of them changes the result.
PLANNED_KEYS = (
    *("mesh_shape", "layout", "tokens_per_mb_per_replica"),
    *("recompute_grad", "split_slots", "split_weights"),
)
# By this many tokens, a CPU's products run at full speed and adding up gradients costs under 1%.
_AMPLE_MICROBATCH_TOKENS = 4096
# The native kernels' threads share their work out as they go, which beats replicas on a few cores.
_CORES_PER_DEVICE = 8


def rank(planner: Planner, configs: Iterable[Config]) -> list[Estimate]:
    """Each layout at its best: those that fit by speed, then the rest by memory."""
    possible = filter(planner.can_lay_out, configs)
    return sorted((make_fit(planner, config) for config in possible), key=_sort_key)


def make_fit(planner: Planner, config: Config) -> Estimate:
    """The fastest settings that fit the config's layout, or else the leanest.

    Ways to save memory that the config already turns on are kept.
    """
    plain = _largest_microbatch(planner, config)
    if plain.fits_with_headroom:
        return plain
    leaner = (_largest_microbatch(planner, saving) for saving in _savings(config))
    return min([plain, *leaner], key=_sort_key)


def _sort_key(estimate: Estimate) -> tuple[bool, float]:
    fits = estimate.fits_with_headroom
    # Rounded, so that a near tie goes to the earlier, simpler layout.
    return not fits, float(f"{estimate.seconds:.3g}") if fits else estimate.peak


def _savings(config: Config) -> Iterator[Config]:
    splits: list[dict[str, Any]] = [{}]
    if config.shards("batch") > 1:
        splits += [{"split_slots": True}, {"split_weights": True}]
    for split in splits:
        for changes in (split, split | {"recompute_grad": True}):
            if any(getattr(config, key) != value for key, value in changes.items()):
                with contextlib.suppress(InputError):
                    yield config.replace(**changes)


def _largest_microbatch(planner: Planner, config: Config) -> Estimate:
    """The largest that fits, or else the leanest."""
    rows = config.train_batch_size // config.shards("batch")
    most_rows = rows // count_microbatches(config)
    if planner.hardware.is_cpu and config.tokens_per_mb_per_replica is None:
        most_rows = max(1, _AMPLE_MICROBATCH_TOKENS // config.n_ctx)
    tried = []
    for size in reversed([size for size in divisors(rows) if size <= most_rows]):
        if size != rows // count_microbatches(config):
            config = config.replace(tokens_per_mb_per_replica=size * config.n_ctx)
        tried.append(planner.estimate(config))
        if tried[-1].fits_with_headroom:
            break
    return min(tried, key=_sort_key)


def best_layouts(config: Config, hardware: Hardware, devices: int | None) -> list[Estimate]:
    """Ranks every mesh of `devices` or, if that is None, of any count that divides the cores."""
    counts = _device_counts(config, hardware, devices)
    configs = (found for count in counts for found in on_any_mesh(config, count))
    return rank(Planner(config, hardware), configs)


def with_default_mesh(config: Config, hardware: Hardware, devices: int | None) -> Config:
    """What a config with no mesh trains on: data parallelism, if that fits."""
    planner = Planner(config, hardware)
    counts = _device_counts(config, hardware, devices)
    if hardware.shared_cores and runs_natively(config):
        counts = [n for n in counts if n * _CORES_PER_DEVICE <= hardware.shared_cores] or counts[
            -1:
        ]
    for count in counts:
        if config.train_batch_size % count == 0 and required_replicas(config) in (None, count):
            replicas = config.replace(mesh_shape=f"all:{count}", layout="batch:all")
            if devices or count == 1 or _data_parallelism_pays(planner, replicas):
                chosen = _largest_microbatch(planner, replicas)
                if count == 1 or chosen.fits_with_headroom:
                    return chosen.config
    return require_one(best_layouts(config, hardware, devices), config, devices).config


def _device_counts(config: Config, hardware: Hardware, devices: int | None) -> list[int]:
    fixed = devices or required_replicas(config)
    return [fixed] if fixed else divisors(hardware.shared_cores or 1)[::-1]


def _data_parallelism_pays(planner: Planner, config: Config) -> bool:
    """Replicas with a core each never wait for one another within a step, unlike threads.

    But each holds its own gradients, so they pay only while the extra gradients take less memory
    than the activations.
    """
    replicas = config.n_devices
    whole_batch = planner.estimate(config.replace(tokens_per_mb_per_replica=None))
    return (replicas - 1) * whole_batch.gradients <= replicas * whole_batch.activations


def require_one(ranked: list[Estimate], config: Config, devices: int | None) -> Estimate:
    if ranked:
        return ranked[0]
    if replicas := required_replicas(config):
        raise InputError(
            f'{config.source}: "gradient_combination" depends on there being {replicas} replicas, '
            "and no layout of these devices has as many. Set mesh_shape and layout yourself."
        )
    raise InputError(
        f"{config.source}: no layout can use {devices} devices, since that number divides neither "
        f'the batch nor the model. Make "train_batch_size" a multiple of {devices}.'
    )


def changes(before: Config, after: Config) -> dict[str, Any]:
    values = {key: getattr(after, key) for key in PLANNED_KEYS}
    return {key: value for key, value in values.items() if value != getattr(before, key)}
