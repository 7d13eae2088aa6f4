"""Norms of split tensors, and clipping by them."""

from collections.abc import Mapping, Sequence

from gptmesh.mesh.placement import PlacementMesh
from gptmesh.mesh.variables import Variable
from gptmesh.runtime import tf


def squared_norms(
    mesh: PlacementMesh, tensors: Mapping[Variable, Sequence[tf.Tensor]]
) -> tf.Tensor:
    """One figure per tensor, given as one part for each of its variable's `slices`.

    Each element counts once, however many devices and processes hold it.
    """
    halves, shares, owners = [], [], []
    for index, (variable, parts) in enumerate(tensors.items()):
        for held, part in zip(variable.slices, parts, strict=True):
            with tf.device(held.device):
                halves.append(tf.nn.l2_loss(part))
            shares.append(2 / held.copies)
            owners.append(index)
    squares = tf.math.unsorted_segment_sum(tf.stack(halves) * shares, owners, len(tensors))
    return mesh.sum_over_processes(squares)


def clipping_factor(norm: tf.Tensor, limit: float | None) -> tf.Tensor:
    return limit / tf.maximum(norm, limit) if limit else tf.ones_like(norm)
