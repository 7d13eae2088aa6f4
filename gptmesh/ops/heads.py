"""Preparing queries, keys and values: splitting them into heads, and RoPE."""

import math
from typing import Any, NamedTuple

import numpy as np

from gptmesh.kernels.operation import Kernels, like
from gptmesh.mesh.dimensions import rename
from gptmesh.mesh.fused import Fused, Native, Output
from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.xla import compiled, to_float32
from gptmesh.ops.pointwise import Bias, add_bias
from gptmesh.runtime import sizes

# Scores need every feature of a head, so a layout's split of them is undone inside attention.
WHOLE_FEATURES = "whole_features"
# (rate, period): RoPE's result is also multiplied by 1 + rate * log(1 + position // period).
Growth = tuple[Any, Any] | None


def heads_first(x: tf.Tensor) -> tf.Tensor:
    """Swaps the sequence and the heads: TensorFlow's batched matmuls want the heads first."""
    return tf.transpose(x, (0, 2, 1, 3))


def as_heads(x: mtf.Tensor, bias: Bias) -> mtf.Tensor:
    """[batch, sequence, heads, features] plus a bias, with each head's features on one device."""
    return rename(add_bias(x, bias, x.dtype), x.shape[-1].name, WHOLE_FEATURES)


def from_heads(x: mtf.Tensor) -> mtf.Tensor:
    """Undoes `as_heads`."""
    return rename(x, x.shape[-1].name, "features_per_head")


def _regroup(x: tf.Tensor, *, last: tuple[int, ...]) -> tf.Tensor:
    width = math.prod(x.shape[2:])
    return tf.reshape(x, [*sizes(x)[:2], width // math.prod(last), *last])


def join_heads(x: mtf.Tensor) -> mtf.Tensor:
    """[batch, sequence, heads, features] as one axis, which is still split as the heads are."""
    batch, sequence, heads, features = x.shape
    joined = mtf.Dimension(heads.name, heads.size * features.size)
    return Fused(
        _regroup,
        [x],
        [Output([batch, sequence, joined], x.dtype)],
        gradient=lambda _, grads: [split_heads(grads[0], features)],
        last=(),
    ).outputs[0]


def split_heads(x: mtf.Tensor, features: mtf.Dimension) -> mtf.Tensor:
    """Undoes `join_heads`."""
    batch, sequence, joined = x.shape
    heads = mtf.Dimension(joined.name, joined.size // features.size)
    return Fused(
        _regroup,
        [x],
        [Output([batch, sequence, heads, features], x.dtype)],
        gradient=lambda _, grads: [join_heads(grads[0])],
        last=(features.size,),
    ).outputs[0]


class Angles(NamedTuple):
    """Each is [batch, sequence, pairs of features]."""

    cos: mtf.Tensor
    sin: mtf.Tensor


def _angles(
    positions: tf.Tensor, *, frequencies: tuple[float, ...], magnitude: float, growth: Growth
) -> list[tf.Tensor]:
    # Not compiled: XLA would work these out again for every head of every layer.
    radians = to_float32(positions)[..., None] * np.array(frequencies, np.float32)
    found = [x if magnitude == 1 else x * magnitude for x in (tf.cos(radians), tf.sin(radians))]
    if growth is None:
        return found
    rate, period = growth
    factor = 1 + rate * tf.math.log1p(to_float32(positions // period))
    return [x * factor[..., None] for x in found]


def angles(
    positions: mtf.Tensor, frequencies: tuple[float, ...], magnitude: float, growth: Growth = None
) -> Angles:
    """RoPE's cosines and sines at positions [batch, sequence], each times `magnitude`."""
    result = Output([*positions.shape, mtf.Dimension("pairs", len(frequencies))], tf.float32)
    op = Fused(
        _angles,
        [positions],
        [result] * 2,
        frequencies=frequencies,
        magnitude=magnitude,
        growth=growth,
    )
    return Angles(*op.outputs)


@compiled
def _rotate(x: tf.Tensor, cos: tf.Tensor, sin: tf.Tensor, *, direction: int) -> tf.Tensor:
    pairs = cos.shape[-1]
    first, second, rest = tf.split(to_float32(x), [pairs, pairs, x.shape[-1] - 2 * pairs], -1)
    cos, sin = cos[:, :, None], sin[:, :, None] * direction
    rotated = [first * cos - second * sin, second * cos + first * sin, rest]
    return tf.cast(tf.concat(rotated, -1), x.dtype)


def _native_rotate(
    kernels: Kernels, x: tf.Tensor, cos: tf.Tensor, sin: tf.Tensor, *, direction: int
) -> list[tf.Tensor]:
    inputs = {"x": x, "cos": cos, "sin": sin}
    return kernels.run("rotate", inputs, [like(x)], direction=direction, pairs=cos.shape[-1])


def rotate(x: mtf.Tensor, by: Angles, direction: int = 1) -> mtf.Tensor:
    """RoPE on [batch, sequence, heads, features]. With n pairs, feature i turns with feature
    i + n, and those from 2n on stay as they are."""
    return Fused(
        _rotate,
        [x, *by],
        [Output.like(x)],
        gradient=lambda _, grads: [rotate(grads[0], by, -direction)],
        native=Native(_native_rotate),
        direction=direction,
    ).outputs[0]
