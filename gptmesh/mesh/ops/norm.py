"""Layer normalisation over the last dimension."""

from gptmesh.mesh.fused import Fused, Output, Steps, Sum
from gptmesh.mesh.kernel import sum_leading, to_float32
from gptmesh.mesh.shim import mtf, tf

EPSILON = 1e-5


def _share_of_mean(x: tf.Tensor, dim: mtf.Dimension) -> Sum:
    return Sum(tf.reduce_sum(x, -1, keepdims=True) / dim.size, [dim])


def _norm(
    x: tf.Tensor, gain: tf.Tensor, bias: tf.Tensor, *, dim: mtf.Dimension, dtype: tf.DType
) -> Steps:
    mean = yield _share_of_mean(x, dim)
    variance = yield _share_of_mean(tf.square(x - mean), dim)
    inverse_std = tf.math.rsqrt(variance + EPSILON)
    y = (x - mean) * inverse_std * gain + bias
    return tf.cast(y, dtype), mean[..., 0], inverse_std[..., 0]


def _norm_gradient(
    dy: tf.Tensor,
    x: tf.Tensor,
    gain: tf.Tensor,
    mean: tf.Tensor,
    inverse_std: tf.Tensor,
    *,
    dim: mtf.Dimension,
) -> Steps:
    dy, inverse_std = to_float32(dy), inverse_std[..., None]
    normal, d_normal = (x - mean[..., None]) * inverse_std, dy * gain
    shift = yield _share_of_mean(d_normal, dim)
    stretch = yield _share_of_mean(d_normal * normal, dim)
    dx = (d_normal - shift - normal * stretch) * inverse_std
    return dx, sum_leading(dy * normal, 1), sum_leading(dy, 1)


def layer_norm(x: mtf.Tensor, gain: mtf.Tensor, bias: mtf.Tensor, dtype: tf.DType) -> mtf.Tensor:
    """Float32 [rows..., embd] gives [rows..., embd] in `dtype`."""
    *rows, dim = x.shape

    def gradient(op: Fused, grads: list[mtf.Tensor]) -> list[mtf.Tensor]:
        inputs = [grads[0], x, gain, *op.outputs[1:]]
        results = [Output.like(x), Output.like(gain, rows), Output.like(bias, rows)]
        backward = Fused(_norm_gradient, inputs, results, one_kernel_unless_split=[dim], dim=dim)
        return list(backward.outputs)

    statistic = Output(rows, tf.float32)
    return Fused(
        _norm,
        [x, gain, bias],
        [Output(x.shape.dims, dtype), statistic, statistic],
        gradient=gradient,
        one_kernel_unless_split=[dim],
        cheap=True,
        dim=dim,
        dtype=dtype,
    ).outputs[0]
