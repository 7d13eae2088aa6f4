"""Norms of split tensors, and clipping by the global norm."""

from collections.abc import Sequence

from gptmesh.runtime import tf


def squared_norms(tensors: Sequence[Sequence[tf.Tensor]]) -> tf.Tensor:
    """One figure per tensor, which is given as its distinct slices: no replica counts twice."""
    halves, owners = [], []
    for index, slices in enumerate(tensors):
        for part in slices:
            with tf.device(part.device):
                halves.append(tf.nn.l2_loss(part))
            owners.append(index)
    return 2 * tf.math.unsorted_segment_sum(tf.stack(halves), owners, len(tensors))


def clipping_factor(norm: tf.Tensor, limit: float | None) -> tf.Tensor:
    return limit / tf.maximum(norm, limit) if limit else tf.ones_like(norm)
