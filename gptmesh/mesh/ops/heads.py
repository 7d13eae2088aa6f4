"""Getting queries, keys and values ready: by head, and turned by their positions."""

from typing import NamedTuple

import numpy as np

from gptmesh.mesh.dimensions import rename
from gptmesh.mesh.fused import Fused, Output
from gptmesh.mesh.kernel import kernel, sum_leading, to_float32
from gptmesh.mesh.ops.pointwise import Bias, plus_bias
from gptmesh.mesh.shim import mtf, tf

# Scores need every feature of a head, so a layout's split of them is undone inside attention.
WHOLE_FEATURES = "whole_features"
SWAP_HEADS_AND_SEQUENCE = (0, 2, 1, 3)


@kernel
def _split_heads(x: tf.Tensor, *bias: tf.Tensor) -> tf.Tensor:
    return tf.transpose(tf.cast(plus_bias(x, bias), x.dtype), SWAP_HEADS_AND_SEQUENCE)


@kernel
def _split_heads_gradient(dy: tf.Tensor, *, biased: bool) -> list[tf.Tensor]:
    dx = tf.transpose(dy, SWAP_HEADS_AND_SEQUENCE)
    return [dx, sum_leading(to_float32(dx), 2)] if biased else [dx]


def split_heads(x: mtf.Tensor, biases: Bias) -> mtf.Tensor:
    """[batch, sequence, heads, features] plus a bias gives [batch, heads, sequence, features]."""
    batch, sequence, heads, features = x.shape

    def gradient(_: Fused, grads: list[mtf.Tensor]) -> list[mtf.Tensor]:
        results = [Output.like(x), *(Output.like(b, [batch, sequence]) for b in biases)]
        return list(Fused(_split_heads_gradient, grads, results, biased=bool(biases)).outputs)

    result = Output([batch, heads, sequence, features], x.dtype)
    y = Fused(_split_heads, [x, *biases], [result], gradient=gradient).outputs[0]
    return rename(y, features.name, WHOLE_FEATURES)


class Angles(NamedTuple):
    """Each is [batch, sequence, half of the features]."""

    cos: mtf.Tensor
    sin: mtf.Tensor


def _angles(positions: tf.Tensor, *, width: int, base: float) -> tuple[tf.Tensor, tf.Tensor]:
    # No kernel: XLA would work these out again for every head of every layer.
    frequencies = (base ** -(np.arange(0, width, 2) / width)).astype(np.float32)
    turned = to_float32(positions)[..., None] * frequencies
    return tf.cos(turned), tf.sin(turned)


def angles(positions: mtf.Tensor, width: int, base: float) -> Angles:
    """How far `rotate` turns each pair of a head's `width` features at [batch, sequence]."""
    result = Output([*positions.shape, mtf.Dimension("pairs", width // 2)], tf.float32)
    return Angles(*Fused(_angles, [positions], [result] * 2, width=width, base=base).outputs)


@kernel
def _rotate(x: tf.Tensor, cos: tf.Tensor, sin: tf.Tensor, *, direction: int) -> tf.Tensor:
    (first, second), cos, sin = (
        tf.split(to_float32(x), 2, -1),
        cos[:, None],
        sin[:, None] * direction,
    )
    return tf.cast(tf.concat([first * cos - second * sin, second * cos + first * sin], -1), x.dtype)


def rotate(x: mtf.Tensor, by: Angles, direction: int = 1) -> mtf.Tensor:
    """Turns [batch, heads, sequence, features], pairing each feature with the one half along."""
    return Fused(
        _rotate,
        [x, *by],
        [Output.like(x)],
        gradient=lambda _, grads: [rotate(grads[0], by, -direction)],
        direction=direction,
    ).outputs[0]
