"""Operations that only make or rearrange values."""

from gptmesh.mesh.dimensions import indices
from gptmesh.mesh.fused import Fused, Output
from gptmesh.mesh.shim import mtf, tf


def _ones(numbers: tf.Tensor) -> tf.Tensor:
    return tf.ones(numbers.shape)


def ones(mesh: mtf.Mesh, dim: mtf.Dimension) -> mtf.Tensor:
    return Fused(_ones, [indices(mesh, dim)], [Output([dim], tf.float32)]).outputs[0]


def _unstack(x: tf.Tensor) -> list[tf.Tensor]:
    return list(tf.unstack(x, axis=2))


def _stack(*parts: tf.Tensor) -> tf.Tensor:
    return tf.stack(parts, axis=2)


def unstack(x: mtf.Tensor) -> list[mtf.Tensor]:
    """[batch, sequence, n, width] as n of [batch, sequence, width]. No layout may split n."""
    batch, sequence, count, width = x.shape

    def gradient(_: Fused, grads: list[mtf.Tensor]) -> list[mtf.Tensor]:
        return list(Fused(_stack, grads, [Output.like(x)]).outputs)

    parts = [Output([batch, sequence, width], x.dtype)] * count.size
    return list(Fused(_unstack, [x], parts, gradient=gradient).outputs)
