"""Layer norm and RMSNorm over the last dimension."""

from gptmesh.kernels.operation import Kernels, like
from gptmesh.mesh.fused import Fused, Native, Output, Steps, Sum
from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.xla import sum_leading, to_float32
from gptmesh.ops.pointwise import Bias, plus_bias


def _share_of_mean(x: tf.Tensor, dim: mtf.Dimension) -> Sum:
    return Sum(tf.reduce_sum(x, -1, keepdims=True) / dim.size, [dim])


def _norm(
    x: tf.Tensor,
    gain: tf.Tensor,
    *bias: tf.Tensor,
    dim: mtf.Dimension,
    centred: bool,
    epsilon: float,
    dtype: tf.DType,
) -> Steps:
    x, mean = to_float32(x), []
    if centred:
        mean = [(yield _share_of_mean(x, dim))]
        x -= mean[0]
    inverse_std = tf.math.rsqrt((yield _share_of_mean(tf.square(x), dim)) + epsilon)
    y = tf.cast(plus_bias(x * inverse_std * gain, bias), dtype)
    return y, *(statistic[..., 0] for statistic in (inverse_std, *mean))


def _norm_gradient(
    dy: tf.Tensor,
    x: tf.Tensor,
    gain: tf.Tensor,
    inverse_std: tf.Tensor,
    *mean: tf.Tensor,
    dim: mtf.Dimension,
    biased: bool,
) -> Steps:
    dy, inverse_std = to_float32(dy), inverse_std[..., None]
    normal = (to_float32(x) - mean[0][..., None] if mean else to_float32(x)) * inverse_std
    d_normal = dy * gain
    dx = d_normal - normal * (yield _share_of_mean(d_normal * normal, dim))
    if mean:
        dx -= yield _share_of_mean(d_normal, dim)
    d_gain, d_bias = sum_leading(dy * normal, gain.shape.rank), [sum_leading(dy, 1)] * biased
    return tf.cast(dx * inverse_std, x.dtype), d_gain, *d_bias


def _native_norm(
    kernels: Kernels,
    x: tf.Tensor,
    gain: tf.Tensor,
    bias: tf.Tensor | None = None,
    *,
    dim: mtf.Dimension,
    centred: bool,
    epsilon: float,
    dtype: tf.DType,
) -> list[tf.Tensor]:
    results = [like(x, dtype), *[(tf.float32, x.shape[:-1])] * (1 + centred)]
    inputs = {"x": x, "gain": gain, "bias": bias}
    return kernels.run("norm", inputs, results, centred=centred, epsilon=epsilon)


def _native_norm_gradient(
    kernels: Kernels,
    dy: tf.Tensor,
    x: tf.Tensor,
    gain: tf.Tensor,
    inverse_std: tf.Tensor,
    mean: tf.Tensor | None = None,
    *,
    dim: mtf.Dimension,
    biased: bool,
    addend: tf.Tensor | None = None,
) -> list[tf.Tensor]:
    inputs = {"dy": dy, "x": x, "gain": gain, "inverse_std": inverse_std}
    results = [like(x), *[like(gain)] * (1 + biased)]
    return kernels.run("norm_gradient", inputs | {"mean": mean, "addend": addend}, results)


def norm(
    x: mtf.Tensor, gain: mtf.Tensor, bias: Bias, *, centred: bool, epsilon: float, dtype: tf.DType
) -> mtf.Tensor:
    """[rows..., width] gives the same in `dtype`. The gain is [width], or one number."""
    *rows, dim = x.shape
    has_native = gain.shape.ndims > 0

    def gradient(op: Fused, grads: list[mtf.Tensor]) -> list[mtf.Tensor]:
        inputs = [grads[0], x, gain, *op.outputs[1:]]
        results = [Output.like(y, (x.shape - y.shape).dims) for y in (x, gain, *bias)]
        backward = Fused(
            _norm_gradient,
            inputs,
            results,
            native=Native(_native_norm_gradient, ("addend",), [dim]) if has_native else None,
            one_program_unless_split=[dim],
            dim=dim,
            biased=bool(bias),
        )
        return list(backward.outputs)

    return Fused(
        _norm,
        [x, gain, *bias],
        [Output(x.shape.dims, dtype), *[Output(rows, tf.float32)] * (1 + centred)],
        gradient=gradient,
        native=Native(_native_norm, unless_split=[dim]) if has_native else None,
        one_program_unless_split=[dim],
        cheap=True,
        dim=dim,
        centred=centred,
        epsilon=epsilon,
        dtype=dtype,
    ).outputs[0]
