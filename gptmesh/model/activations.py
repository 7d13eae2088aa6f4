"""The MLP's activations, by name."""

import math
from collections.abc import Callable

from gptmesh.runtime import tf


def _gelu(x: tf.Tensor) -> tf.Tensor:
    return 0.5 * x * (1 + tf.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def _gelu_exact(x: tf.Tensor) -> tf.Tensor:
    return 0.5 * x * (1 + tf.math.erf(x / math.sqrt(2)))


def _relu(x: tf.Tensor) -> tf.Tensor:
    return tf.nn.relu(x)


def _silu(x: tf.Tensor) -> tf.Tensor:
    return x * tf.sigmoid(x)


ACTIVATIONS: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "gelu": _gelu,
    "gelu_exact": _gelu_exact,
    "relu": _relu,
    "silu": _silu,
}
