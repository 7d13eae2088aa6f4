"""The element-wise work between products. A `bias` is a list of one tensor, or of none."""

from collections.abc import Callable, Sequence

from gptmesh.mesh.derived import derived
from gptmesh.mesh.fused import Fused, Output
from gptmesh.mesh.kernel import kernel, sum_leading, to_float32
from gptmesh.mesh.random import Dropout, dropout_mask
from gptmesh.mesh.shim import mtf, tf

Activation = Callable[[tf.Tensor], tf.Tensor]
Bias = Sequence[mtf.Tensor]


def plus_bias(x: tf.Tensor, bias: Sequence[tf.Tensor]) -> tf.Tensor:
    return to_float32(x) + bias[0] if bias else to_float32(x)


@kernel
def _activate(x: tf.Tensor, *bias: tf.Tensor, activation: Activation) -> tf.Tensor:
    return tf.cast(activation(plus_bias(x, bias)), x.dtype)


def activate(x: mtf.Tensor, bias: Bias, activation: Activation) -> mtf.Tensor:
    """activation(x + bias)."""
    return derived(_activate, [x, *bias], [], Output.like(x), cheap=True, activation=activation)


@kernel
def _gate(x: tf.Tensor, gates: tf.Tensor, *biases: tf.Tensor, activation: Activation) -> tf.Tensor:
    return tf.cast(plus_bias(x, biases[:1]) * activation(plus_bias(gates, biases[1:])), x.dtype)


def gate(x: mtf.Tensor, gates: mtf.Tensor, biases: Bias, activation: Activation) -> mtf.Tensor:
    """(x + biases[0]) * activation(gates + biases[1])."""
    return derived(
        _gate, [x, gates, *biases], [], Output.like(x), cheap=True, activation=activation
    )


@kernel
def _amplify(x: tf.Tensor, gain: tf.Tensor) -> tf.Tensor:
    return x * gain


def amplify(x: mtf.Tensor, gain: mtf.Tensor) -> mtf.Tensor:
    """Float32 `x` times a learned number."""
    return derived(_amplify, [x, gain], [], Output.like(x))


@kernel
def _add_bias(x: tf.Tensor, *bias: tf.Tensor) -> tf.Tensor:
    return plus_bias(x, bias)


@kernel
def _sum_rows(dy: tf.Tensor) -> tf.Tensor:
    return sum_leading(dy, 1)


def add_bias(x: mtf.Tensor, bias: Bias) -> mtf.Tensor:
    """[rows..., embd] plus a bias, in float32."""

    def gradient(_: Fused, grads: list[mtf.Tensor]) -> list[mtf.Tensor]:
        sums = [Fused(_sum_rows, grads, [Output.like(b, x.shape[:-1])]).outputs[0] for b in bias]
        return [cast(grads[0], x.dtype), *sums]

    result = Output(x.shape.dims, tf.float32)
    return Fused(_add_bias, [x, *bias], [result], gradient=gradient).outputs[0]


@kernel
def _cast(x: tf.Tensor, *, dtype: tf.DType) -> tf.Tensor:
    return tf.cast(x, dtype)


def cast(x: mtf.Tensor, dtype: tf.DType) -> mtf.Tensor:
    if x.dtype == dtype:
        return x
    result = Output(x.shape.dims, dtype)
    return Fused(
        _cast, [x], [result], gradient=lambda _, grads: [cast(grads[0], x.dtype)], dtype=dtype
    ).outputs[0]


@kernel
def _drop(x: tf.Tensor, *noise: tf.Tensor, rate: float, weight: float) -> tf.Tensor:
    return x * (dropout_mask(noise, rate) * weight if rate else weight)


def drop(x: mtf.Tensor, dropout: Dropout, weight: float = 1.0) -> mtf.Tensor:
    """weight * dropout(x), in float32."""
    if not dropout.rate and weight == 1:
        return x
    return Fused(
        _drop,
        [x, *dropout.inputs(x.shape.dims)],
        [Output.like(x)],
        gradient=lambda _, grads: [drop(grads[0], dropout, weight)],
        rate=dropout.rate,
        weight=weight,
    ).outputs[0]
