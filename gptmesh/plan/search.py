"""Choosing a layout, and the settings that make it fit. By rule, never by timing, so it repeats."""

import contextlib
import dataclasses
import itertools
import json
import math
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from gptmesh.cluster.job import can_share
from gptmesh.config import Config
from gptmesh.errors import InputError
from gptmesh.mesh.native import runs_natively
from gptmesh.mesh.tiling import count_microbatches, divisors
from gptmesh.model.weights import count_parameters
from gptmesh.plan import units
from gptmesh.plan.cost import FLOAT
from gptmesh.plan.estimate import Estimate, Planner
from gptmesh.plan.hardware import Hardware, cpu_cluster

# The keys that a plan may change. None of them changes the result.
PLANNED_KEYS = (
    *("mesh_shape", "layout", "pipeline_interleave", "tokens_per_mb_per_replica"),
    *("recompute_grad", "split_slots", "split_weights"),
)
# By this many tokens, a CPU's matmuls run at full speed and adding up gradients costs under 1%.
_AMPLE_MICROBATCH_TOKENS = 4096
# The native kernels' threads share their work out as they go, which beats replicas on a few cores.
_CORES_PER_DEVICE = 8
_MOST_DEVICES = 4096  # `how_to_fit` looks no further.
# A pipeline scores and samples one stage at a time, so it must train this much faster to be chosen.
_PIPELINE_MARGIN = 1.05
# What a mesh axis can be used for: stages, data, sequence, or two kinds of tensor parallelism.
# The dimensions of one use never meet in an operation, and so can share the axis. The first axis
# crosses machines, so it goes to the use that sends least.
_USES = {
    "stages": ("layers",),
    "data": ("batch",),
    "context": ("sequence",),
    "width": ("embd",),
    "model": ("heads", "intermediate_expanded", "experts", "vocab"),
}


def _on_any_mesh(planner: Planner, config: Config, devices: int) -> Iterator[Config]:
    """Each way to share the devices out among the uses."""
    for sizes in _factorizations(devices, len(_USES)):
        axes = {use: size for use, size in zip(_USES, sizes, strict=True) if size > 1}
        uses = {axis: axis for axis in axes}
        if {"stages", "width"} <= axes.keys():  # Seldom any good, and they would double the search.
            continue
        if not can_share(axes, planner.hardware.processes):
            continue
        if axes.keys() <= {"data"}:  # As the default mesh is written.
            axes, uses = {"all": devices}, {"all": "data"}
        mesh_shape = ",".join(f"{axis}:{size}" for axis, size in axes.items())
        yield from _laid_out(planner, config, mesh_shape, axes, uses)


def _on_own_mesh(planner: Planner, config: Config) -> list[Config]:
    """Each way to give the config's axes a use. Some are left idle only if they must be."""
    shape, axes = config.mesh_shape, config.mesh_axes
    for n_used in range(min(len(axes), len(_USES)), -1, -1):
        found: list[Config] = []
        for used in itertools.combinations(axes, n_used):
            for uses in itertools.permutations(_USES, n_used):
                found += _laid_out(planner, config, shape, axes, dict(zip(used, uses, strict=True)))
        if found:
            return found
    return []


def _factorizations(number: int, count: int) -> Iterator[tuple[int, ...]]:
    if count == 1:
        yield (number,)
        return
    for first in reversed(divisors(number)):
        yield from ((first, *rest) for rest in _factorizations(number // first, count - 1))


def _laid_out(
    planner: Planner,
    config: Config,
    mesh_shape: str | None,
    axes: Mapping[str, int],
    uses: Mapping[str, str],
) -> Iterator[Config]:
    """The config with each axis put to its use, if that is legal."""
    sizes, rules = config.dimension_sizes(), []
    for axis, use in uses.items():
        if use == "stages":
            split = list(_USES[use]) if axes[axis] in planner.chunk_counts else []
        else:
            split = [name for name in _USES[use] if name in sizes and sizes[name] % axes[axis] == 0]
        if not split:
            return
        split += ["vocab"] if "vocab" in _USES[use] else []  # It is padded to fit.
        rules += [f"{name}:{axis}" for name in split]
    replicas = math.prod(axes[axis] for axis, use in uses.items() if use == "data")
    if required_replicas(config) in (None, replicas):
        with contextlib.suppress(InputError):
            layout = ",".join(rules) or None
            yield config.replace(mesh_shape=mesh_shape, layout=layout, pipeline_interleave=1)


def required_replicas(config: Config) -> int | None:
    """The number of replicas, if the result depends on it and the config fixes it."""
    if config.replica_weights:
        return len(config.replica_weights)
    depends = config.gradient_combination != "mean" and config.mesh_shape is not None
    return config.shards("batch") if depends else None


def _rank(planner: Planner, layouts: Iterable[Config]) -> list[Estimate]:
    """Each of a config's layouts at its best: those that fit by speed, then the rest by memory."""
    possible = filter(planner.can_lay_out, layouts)
    return sorted((_make_fit(planner, layout) for layout in possible), key=_sort_key)


def _make_fit(planner: Planner, config: Config) -> Estimate:
    """The fastest settings that fit the config's layout, or else the leanest.

    Ways to save memory that the config already turns on are kept.
    """
    plain = _best_microbatch(planner, config)
    if plain.fits_with_headroom:
        return plain
    leaner = (_best_microbatch(planner, saving) for saving in _savings(config))
    return min([plain, *leaner], key=_sort_key)


def _sort_key(estimate: Estimate) -> tuple[bool, float, int]:
    stages = estimate.config.shards("layers")
    if not estimate.fits_with_headroom:
        return True, estimate.peak, stages
    seconds = estimate.seconds * (_PIPELINE_MARGIN if stages > 1 else 1)
    # Rounded, so that a near tie goes to fewer stages, and then to the earlier, simpler layout.
    return False, float(f"{seconds:.3g}"), stages


def _savings(config: Config) -> Iterator[Config]:
    splits: list[dict[str, Any]] = [{}]
    if config.shards("batch") > 1:
        splits += [{"split_slots": True}, {"split_weights": True}]
    for split in splits:
        for changes in (split, split | {"recompute_grad": True}):
            if any(getattr(config, key) != value for key, value in changes.items()):
                with contextlib.suppress(InputError):
                    yield config.replace(**changes)


def _best_microbatch(planner: Planner, config: Config) -> Estimate:
    """The largest that fits, or else the leanest. A pipeline's is the fastest that fits."""
    rows = config.train_batch_size // config.shards("batch")
    most_rows = rows // count_microbatches(config)
    if config.tokens_per_mb_per_replica is None and not config.is_on_policy:
        ample = max(1, _AMPLE_MICROBATCH_TOKENS // config.n_ctx)
        most_rows = ample if planner.hardware.is_cpu else rows
    sizes = [size for size in divisors(rows) if size <= most_rows]
    if config.shards("layers") > 1:
        return _best_schedule(planner, config, sizes)
    tried = []
    for size in reversed(sizes):
        tried.append(planner.estimate(_in_microbatches(config, size)))
        if tried[-1].fits_with_headroom:
            break
    return min(tried, key=_sort_key)


def _in_microbatches(config: Config, size: int) -> Config:
    if size * count_microbatches(config) * config.shards("batch") == config.train_batch_size:
        return config
    return config.replace(tokens_per_mb_per_replica=size * config.n_ctx)


def _best_schedule(planner: Planner, config: Config, sizes: Sequence[int]) -> Estimate:
    """Larger microbatches stream the weights less often and widen the bubble.

    So they grow for as long as that is no worse, and the interleaving grows to suit them.
    """
    best = _best_interleave(planner, _in_microbatches(config, sizes[0]))
    for size in sizes[1:]:
        if not best.fits_with_headroom:
            break
        own = _in_microbatches(config, size)
        larger = _best_interleave(planner, own, least=best.config.pipeline_interleave)
        if _sort_key(larger) > _sort_key(best):
            break
        best = larger
    return best


def _best_interleave(planner: Planner, config: Config, least: int = 1) -> Estimate:
    """More narrows the bubble and sends more, so it grows for as long as that is better."""
    stages = config.shards("layers")
    numbers = [count // stages for count in planner.chunk_counts if count % stages == 0]
    each = (planner.estimate(config.replace(pipeline_interleave=x)) for x in numbers if x >= least)
    best = next(each)
    for estimate in each:
        if _sort_key(estimate) >= _sort_key(best):
            break
        best = estimate
    return best


def best_on_own_mesh(config: Config, hardware: Hardware) -> list[Estimate]:
    """Ranks every layout of the config's mesh."""
    planner = Planner(config, hardware)
    return _rank(planner, _on_own_mesh(planner, config))


def best_layouts(config: Config, hardware: Hardware, devices: int | None) -> list[Estimate]:
    """Ranks every mesh of `devices` or, if that is None, of any count that divides the cores."""
    planner, counts = Planner(config, hardware), _device_counts(config, hardware, devices)
    return _rank(planner, (x for count in counts for x in _on_any_mesh(planner, config, count)))


def with_default_mesh(config: Config, hardware: Hardware, devices: int | None) -> Config:
    """What a config with no mesh trains on: data parallelism, if that fits."""
    planner = Planner(config, hardware)
    counts = _device_counts(config, hardware, devices)
    if hardware.shared_cores and runs_natively(config):
        few = [count for count in counts if count * _CORES_PER_DEVICE <= hardware.shared_cores]
        counts = few or counts[-1:]
    for count in counts:
        if config.train_batch_size % count == 0 and required_replicas(config) in (None, count):
            mesh = {"mesh_shape": f"all:{count}", "layout": "batch:all"}
            replicas = config.replace(**mesh, pipeline_interleave=1)
            if devices or count == 1 or _data_parallelism_pays(planner, replicas):
                chosen = _best_microbatch(planner, replicas)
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


def flags(before: Config, after: Config) -> list[str]:
    """The arguments that turn one config into the other."""
    return [
        word
        for key, value in changes(before, after).items()
        for word in ("--set", f"{key}={value if isinstance(value, str) else json.dumps(value)}")
    ]


def how_to_fit(given: Config, estimate: Estimate) -> str:
    """The least change that will do: of settings, else of layout, else of the number of devices."""
    config, hardware = estimate.config, estimate.hardware

    def fitting_layout(devices: int) -> Estimate | None:
        return next((x for x in best_layouts(config, hardware, devices) if x.fits), None)

    tuned = _make_fit(Planner(config, hardware), config)
    if found := tuned if tuned.fits else fitting_layout(config.n_devices):
        needs = units.size(found.peak)
        return f"With {shlex.join(flags(given, found.config))} it needs about {needs}."
    devices = 2 ** config.n_devices.bit_length()
    if hardware.shared_cores:
        hardware, devices = cpu_cluster(hardware.memory), 2
    hardware = dataclasses.replace(hardware, processes=1)  # That is another job.
    least = FLOAT * (count_parameters(config) + count_parameters(config, trainable_only=True))
    while devices <= _MOST_DEVICES:
        worth_searching = least / devices + hardware.runtime < hardware.usable_memory
        if worth_searching and (found := fitting_layout(devices)):
            kind = "processes" if hardware.is_cpu else "devices"
            return (
                f"It fits on {devices} {kind} with that much memory each, with "
                f"{shlex.join(flags(given, found.config))}."
            )
        devices *= 2
    return "No layout fits it in that much memory. Use a smaller model or context."
