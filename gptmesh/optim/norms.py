"""Norms of split tensors, and clipping by them."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from gptmesh.mesh.packed import Packed
from gptmesh.mesh.placement import PlacementMesh
from gptmesh.mesh.variables import Split
from gptmesh.runtime import tf

_Split = TypeVar("_Split", bound=Split)


def squared_norms(mesh: PlacementMesh, tensors: Mapping[_Split, Sequence[tf.Tensor]]) -> tf.Tensor:
    """One number per tensor, given as one part for each of its split's `slices`.

    Each element counts once, however many devices and processes hold it.
    """
    sums, shares, owners = [], [], []
    for index, (split, parts) in enumerate(tensors.items()):
        for held, part in zip(split.slices, parts, strict=True):
            with tf.device(held.device):
                sums.append(_sum_squares(mesh, part))
            shares.append(1 / held.copies)
            owners.append(index)
    squares = tf.math.unsorted_segment_sum(tf.stack(sums) * shares, owners, len(tensors))
    return mesh.sum_over_processes(squares)


def _sum_squares(mesh: PlacementMesh, x: tf.Tensor | Packed) -> tf.Tensor:
    x = x.as_stored() if isinstance(x, Packed) else x
    if mesh.kernels:
        return mesh.kernels.run("sum_squares", {"x": x}, [(tf.float32, [])])[0]
    return 2 * tf.nn.l2_loss(x)


def clipping_factor(norm: tf.Tensor, limit: float | None) -> tf.Tensor:
    return limit / tf.maximum(norm, limit) if limit else tf.ones_like(norm)
