"""The element-wise work between products, each piece as one pass over memory."""

from collections.abc import Callable

from gptmesh.mesh.fused import Fused, Output
from gptmesh.mesh.kernel import kernel, sum_leading, to_float32
from gptmesh.mesh.random import Dropout, dropout_mask
from gptmesh.mesh.shim import mtf, tf

Activation = Callable[[tf.Tensor], tf.Tensor]


def _rows(x: mtf.Tensor, bias: mtf.Tensor) -> list[mtf.Dimension]:
    return list((x.shape - bias.shape).dims)


@kernel
def _activate(x: tf.Tensor, bias: tf.Tensor, *, activation: Activation) -> tf.Tensor:
    return tf.cast(activation(to_float32(x) + bias), x.dtype)


@kernel
def _activate_gradient(
    dy: tf.Tensor, x: tf.Tensor, bias: tf.Tensor, *, activation: Activation
) -> tuple[tf.Tensor, tf.Tensor]:
    biased = to_float32(x) + bias
    [dx] = tf.gradients(activation(biased), biased, to_float32(dy))
    return tf.cast(dx, x.dtype), sum_leading(dx, bias.shape.rank)


def activate(x: mtf.Tensor, bias: mtf.Tensor, activation: Activation) -> mtf.Tensor:
    """activation(x + bias)."""

    def gradient(op: Fused, grads: list[mtf.Tensor]) -> list[mtf.Tensor]:
        results = [Output.like(x), Output.like(bias, _rows(x, bias))]
        return list(Fused(_activate_gradient, [*grads, x, bias], results, **op.settings).outputs)

    return Fused(
        _activate, [x, bias], [Output.like(x)], gradient=gradient, cheap=True, activation=activation
    ).outputs[0]


def _dropped(x: tf.Tensor, noise: tuple[tf.Tensor, ...], rate: float) -> tf.Tensor:
    return x * dropout_mask(noise, rate) if rate else x


@kernel
def _add_branch(
    x: tf.Tensor, branch: tf.Tensor, bias: tf.Tensor, *noise: tf.Tensor, rate: float
) -> tf.Tensor:
    return x + _dropped(to_float32(branch) + bias, noise, rate)


@kernel
def _add_branch_gradient(
    dy: tf.Tensor, *noise: tf.Tensor, rate: float, dtype: tf.DType
) -> tuple[tf.Tensor, tf.Tensor]:
    dy = _dropped(dy, noise, rate)
    return tf.cast(dy, dtype), sum_leading(dy, 1)


def add_branch(x: mtf.Tensor, branch: mtf.Tensor, bias: mtf.Tensor, dropout: Dropout) -> mtf.Tensor:
    """x + dropout(branch + bias), all over [rows..., embd]. The sum is float32."""
    noise, rate = dropout.inputs(x.shape.dims), dropout.rate

    def gradient(_: Fused, grads: list[mtf.Tensor]) -> list[mtf.Tensor]:
        results = [Output.like(branch), Output.like(bias, _rows(x, bias))]
        backward = Fused(
            _add_branch_gradient, grads + noise, results, rate=rate, dtype=branch.dtype
        )
        return [*grads, *backward.outputs]

    inputs = [x, branch, bias, *noise]
    return Fused(_add_branch, inputs, [Output.like(x)], gradient=gradient, rate=rate).outputs[0]


@kernel
def _drop(x: tf.Tensor, *noise: tf.Tensor, rate: float) -> tf.Tensor:
    return _dropped(x, noise, rate)


def drop(x: mtf.Tensor, dropout: Dropout) -> mtf.Tensor:
    if not dropout.rate:
        return x
    return Fused(
        _drop,
        [x, *dropout.inputs(x.shape.dims)],
        [Output.like(x)],
        gradient=lambda _, grads: [drop(grads[0], dropout)],
        rate=dropout.rate,
    ).outputs[0]
