"""The legal meshes and layouts that are worth comparing."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping

from gptmesh.config import Config
from gptmesh.errors import InputError
from gptmesh.mesh.tiling import divisors

# What a mesh axis can be used for: data, sequence, or two kinds of tensor parallelism.
# The dimensions of one use never meet in an operation, and so can share the axis.
_USES = {
    "data": ("batch",),
    "context": ("sequence",),
    "width": ("embd",),
    "model": ("heads", "intermediate_expanded", "experts", "vocab"),
}


def on_any_mesh(config: Config, devices: int) -> Iterator[Config]:
    """Each way to share the devices out among the uses."""
    for sizes in _factorizations(devices, len(_USES)):
        axes = {use: size for use, size in zip(_USES, sizes, strict=True) if size > 1}
        uses = {axis: axis for axis in axes}
        if sizes[0] == devices:  # As the default mesh is written.
            axes, uses = {"all": devices}, {"all": "data"}
        mesh_shape = ",".join(f"{axis}:{size}" for axis, size in axes.items())
        yield from _laid_out(config, mesh_shape, axes, uses)


def on_own_mesh(config: Config) -> Iterator[Config]:
    """Each way to give the config's axes a use. Some are left idle only if they must be."""
    axes = config.mesh_axes
    for n_used in range(min(len(axes), len(_USES)), -1, -1):
        found = [
            laid_out
            for used in itertools.combinations(axes, n_used)
            for uses in itertools.permutations(_USES, n_used)
            for laid_out in _laid_out(
                config, config.mesh_shape, axes, dict(zip(used, uses, strict=True))
            )
        ]
        if found:
            yield from found
            return


def _factorizations(number: int, count: int) -> Iterator[tuple[int, ...]]:
    if count == 1:
        yield (number,)
        return
    for first in reversed(divisors(number)):
        yield from ((first, *rest) for rest in _factorizations(number // first, count - 1))


def _laid_out(
    config: Config, mesh_shape: str | None, axes: Mapping[str, int], uses: Mapping[str, str]
) -> Iterator[Config]:
    """The config with each axis put to its use, if that is legal."""
    sizes, rules = config.dimension_sizes(), []
    for axis, use in uses.items():
        split = [name for name in _USES[use] if name in sizes and sizes[name] % axes[axis] == 0]
        if not split:
            return
        split += ["vocab"] if "vocab" in _USES[use] else []  # It is padded to fit.
        rules += [f"{name}:{axis}" for name in split]
    replicas = math.prod(axes[axis] for axis, use in uses.items() if use == "data")
    if required_replicas(config) in (None, replicas):
        with contextlib.suppress(InputError):
            yield config.replace(mesh_shape=mesh_shape, layout=",".join(rules) or None)


def required_replicas(config: Config) -> int | None:
    """The number of replicas, if the result depends on it and the config fixes it."""
    if config.replica_weights:
        return len(config.replica_weights)
    depends = config.gradient_combination != "mean" and config.mesh_shape is not None
    return config.shards("batch") if depends else None
