"""The element-wise work between matmuls. A `bias` is a list of one tensor, or of none."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from gptmesh.kernels.operation import ACTIVATIONS, Kernels, like
from gptmesh.mesh.derived import derived
from gptmesh.mesh.fused import Fused, Native, Output
from gptmesh.mesh.random import Dropout, dropout_mask
from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.xla import compiled, sum_leading, to_float32

Activation = Callable[[tf.Tensor], tf.Tensor]
Bias = Sequence[mtf.Tensor]


@dataclasses.dataclass(frozen=True)
class NativeActivation:
    """An activation that the native kernels know too, by `name`."""

    name: str
    function: Activation

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        return self.function(x)


def plus_bias(x: tf.Tensor, bias: Sequence[tf.Tensor]) -> tf.Tensor:
    return to_float32(x) + bias[0] if bias else to_float32(x)


@compiled
def _activate(x: tf.Tensor, *bias: tf.Tensor, activation: Activation) -> tf.Tensor:
    return tf.cast(activation(plus_bias(x, bias)), x.dtype)


def _activated(
    function: Callable[..., tf.Tensor],
    inputs: Sequence[mtf.Tensor],
    names: Sequence[str],
    activation: Activation,
) -> mtf.Tensor:
    """`names` are the native kernel's names for its inputs, the optional ones last."""

    def forward(kernels: Kernels, *slices: tf.Tensor, activation: NativeActivation) -> Any:
        named, kind = dict(zip(names, slices, strict=False)), ACTIVATIONS.index(activation.name)
        return kernels.run("activate", named, [like(slices[0])], kind=kind)

    def backward(kernels: Kernels, *slices: tf.Tensor, activation: NativeActivation) -> Any:
        named, kind = (
            dict(zip(["dy", *names], slices, strict=False)),
            ACTIVATIONS.index(activation.name),
        )
        return kernels.run("activate_gradient", named, [like(x) for x in slices[1:]], kind=kind)

    native = (forward, backward) if isinstance(activation, NativeActivation) else None
    result = Output.like(inputs[0])
    return derived(function, inputs, [], result, cheap=True, native=native, activation=activation)


def activate(x: mtf.Tensor, bias: Bias, activation: Activation) -> mtf.Tensor:
    """activation(x + bias)."""
    return _activated(_activate, [x, *bias], ["x", "bias"], activation)


@compiled
def _gate(x: tf.Tensor, gates: tf.Tensor, *biases: tf.Tensor, activation: Activation) -> tf.Tensor:
    factors = activation(plus_bias(gates, biases[1:]))
    if gates.shape.rank < x.shape.rank:
        factors = factors[..., None]
    return tf.cast(plus_bias(x, biases[:1]) * factors, x.dtype)


def gate(x: mtf.Tensor, gates: mtf.Tensor, biases: Bias, activation: Activation) -> mtf.Tensor:
    """(x + biases[0]) * activation(gates + biases[1]).

    Without biases, `gates` may lack the last dimension of `x`, to give each head one gate.
    """
    return _activated(
        _gate, [x, gates, *biases], ["linear", "x", "linear_bias", "bias"], activation
    )


@compiled
def _amplify(x: tf.Tensor, gain: tf.Tensor) -> tf.Tensor:
    return x * gain


def _native_amplify(
    kernels: Kernels, x: tf.Tensor, gain: tf.Tensor, addend: tf.Tensor | None = None
) -> tf.Tensor:
    return kernels.run("multiply", {"x": x, "factors": gain, "addend": addend}, [like(x)])[0]


@compiled
def _gain_gradient(dy: tf.Tensor, x: tf.Tensor, gain: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tf.reduce_sum(dy * x), gain.shape)


def amplify(x: mtf.Tensor, gain: mtf.Tensor, trainable: bool = True) -> mtf.Tensor:
    """Float32 `x` times a stored number. Only a trainable one keeps `x` for the backward pass."""

    def gradient(_: Fused, grads: list[mtf.Tensor]) -> list[mtf.Tensor]:
        dx = amplify(grads[0], gain)
        if not trainable:
            return [dx]
        result = Output.like(gain, x.shape.dims)
        return [dx, *Fused(_gain_gradient, [*grads, x, gain], [result]).outputs]

    native = Native(_native_amplify, ("addend",))
    return Fused(_amplify, [x, gain], [Output.like(x)], gradient=gradient, native=native).outputs[0]


@compiled
def _add_bias(x: tf.Tensor, *bias: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.cast(plus_bias(x, bias), dtype)


def _native_add_bias(
    kernels: Kernels,
    x: tf.Tensor,
    bias: tf.Tensor | None = None,
    *,
    dtype: tf.DType,
    addend: tf.Tensor | None = None,
) -> tf.Tensor:
    if bias is None and addend is None and x.dtype == dtype:
        return x
    inputs, row_axes = (
        {"x": x, "bias": bias, "addend": addend},
        1 if bias is None else bias.shape.rank,
    )
    return kernels.run("add", inputs, [like(x, dtype)], row_axes=row_axes)[0]


@compiled
def _sum_rows(dy: tf.Tensor, *, row_axes: int) -> tf.Tensor:
    return sum_leading(to_float32(dy), row_axes)


def _native_sum_rows(kernels: Kernels, dy: tf.Tensor, *, row_axes: int) -> tf.Tensor:
    result = tf.float32, dy.shape[-row_axes:]
    return kernels.run("sum_rows", {"x": dy}, [result], row_axes=row_axes)[0]


def add_bias(x: mtf.Tensor, bias: Bias, dtype: tf.DType = tf.float32) -> mtf.Tensor:
    """[rows..., columns...] plus a bias [columns...], in `dtype`."""
    if not bias and x.dtype == dtype:
        return x

    def gradient(_: Fused, grads: list[mtf.Tensor]) -> list[mtf.Tensor]:
        sums = [
            Fused(
                _sum_rows,
                grads,
                [Output.like(b, (x.shape - b.shape).dims)],
                native=Native(_native_sum_rows),
                row_axes=b.shape.ndims,
            ).outputs[0]
            for b in bias
        ]
        if not sums:
            return [cast(grads[0], x.dtype)]
        # Left to itself, the executor puts the sum off, and keeps the whole gradient alive for it.
        native, result = Native(_native_add_bias), Output.like(x)
        dx = Fused(_add_bias, grads, [result], native=native, after=sums, dtype=x.dtype)
        return [*dx.outputs, *sums]

    return Fused(
        _add_bias,
        [x, *bias],
        [Output(x.shape.dims, dtype)],
        gradient=gradient,
        native=Native(_native_add_bias, ("addend",)),
        is_bias=bool(bias),
        dtype=dtype,
    ).outputs[0]


def cast(x: mtf.Tensor, dtype: tf.DType = tf.float32) -> mtf.Tensor:
    return add_bias(x, [], dtype)


@compiled
def _drop(x: tf.Tensor, *noise: tf.Tensor, rate: float, weight: float) -> tf.Tensor:
    factor = dropout_mask(noise, rate) * weight if rate else weight
    return tf.cast(to_float32(x) * factor, x.dtype)


def _native_drop(
    kernels: Kernels,
    x: tf.Tensor,
    *noise: tf.Tensor,
    rate: float,
    weight: float,
    addend: tf.Tensor | None = None,
) -> tf.Tensor:
    if not rate:
        return _native_amplify(kernels, x, tf.constant(weight, tf.float32), addend)
    inputs = dict(zip(("key", "rows", "indices", "features"), noise, strict=True))
    inputs |= {"x": x, "addend": addend}
    return kernels.run("dropout", inputs, [like(x)], rate=rate, weight=weight)[0]


def drop(x: mtf.Tensor, dropout: Dropout, weight: float = 1.0) -> mtf.Tensor:
    """weight * dropout(x), for [batch, sequence, ...]."""
    if not dropout.rate and weight == 1:
        return x
    has_native = not dropout.rate or (x.dtype == tf.float32 and x.shape.ndims == 3)
    return Fused(
        _drop,
        [x, *dropout.inputs(x.shape.dims)],
        [Output.like(x)],
        gradient=lambda _, grads: [drop(grads[0], dropout, weight)],
        native=Native(_native_drop, ("addend",)) if has_native else None,
        rate=dropout.rate,
        weight=weight,
    ).outputs[0]


def scale(x: mtf.Tensor, factor: float) -> mtf.Tensor:
    return drop(x, Dropout(), factor)
