"""Collectives over axes of the mesh, which are given by their numbers."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

_REDUCTIONS = {"SUM": jax.lax.psum, "MAX": jax.lax.pmax, "MIN": jax.lax.pmin}


class Group(NamedTuple):
    """The devices of a collective. A permute's runtime may join more than its axis."""

    axes: tuple[int, ...]
    permutes: bool

    def collective(self, x: jax.Array) -> jax.Array:
        """Any one over them."""
        if self.permutes:
            return permute(x, axes=self.axes, pairs=[(0, 1)])
        return all_reduce(x, axes=self.axes, kind="SUM")


def axis_names(axes: Sequence[int]) -> tuple[str, ...]:
    return tuple(f"axis_{axis}" for axis in axes)


def device_number(*, axes: Sequence[int]) -> jax.Array:
    return jax.lax.axis_index(axis_names(axes))


def all_gather(x: jax.Array, *, axes: Sequence[int], along: int) -> jax.Array:
    return jax.lax.all_gather(x, axis_names(axes), axis=along, tiled=True)


def permute(x: jax.Array, *, axes: Sequence[int], pairs: Sequence[Sequence[int]]) -> jax.Array:
    return jax.lax.ppermute(x, axis_names(axes), [(source, target) for source, target in pairs])


def reduce_scatter(x: jax.Array, *, axes: Sequence[int], along: int) -> jax.Array:
    """Gives float32 totals. Terms of 16 bits travel as they are, and are added where they land."""
    names = axis_names(axes)
    # Gloo's own reduce-scatter gives up on a process or a link after 30 seconds.
    over_gloo = jax.default_backend() == "cpu" and jax.process_count() > 1
    if x.dtype.itemsize > 2 and not over_gloo:
        return jax.lax.psum_scatter(x, names, scatter_dimension=along, tiled=True)
    parts = x.reshape(*x.shape[:along], jax.lax.axis_size(names), -1, *x.shape[along + 1 :])
    return jax.lax.all_to_all(parts, names, along, along).sum(along, dtype=jnp.float32)


def all_reduce(x: jax.Array, *, axes: Sequence[int], kind: str) -> jax.Array:
    count = jax.lax.axis_size(axis_names(axes))
    if kind != "SUM" or x.dtype.itemsize > 2 or count <= 2:
        return _REDUCTIONS[kind](x, axis_names(axes))
    # A ring would round a running sum of 16 bits at every hop.
    own = reduce_scatter(jnp.pad(x.ravel(), (0, -x.size % count)), axes=axes, along=0)
    return all_gather(own.astype(x.dtype), axes=axes, along=0)[: x.size].reshape(x.shape)
