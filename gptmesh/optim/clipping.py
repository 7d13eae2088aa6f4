"""Clipping by the global norm."""

from gptmesh.runtime import tf


def clipping_factor(norm: tf.Tensor, limit: float | None) -> tf.Tensor:
    return limit / tf.maximum(norm, limit) if limit else tf.ones_like(norm)
