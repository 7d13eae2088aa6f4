"""Getting queries, keys and values ready: by head, and turned by their positions."""

from typing import NamedTuple

import numpy as np

from gptmesh.kernels.operation import Kernels, like
from gptmesh.mesh.dimensions import rename
from gptmesh.mesh.fused import Fused, Native, Output
from gptmesh.mesh.kernel import kernel, to_float32
from gptmesh.mesh.ops.pointwise import Bias, add_bias
from gptmesh.mesh.shim import mtf, tf

# Scores need every feature of a head, so a layout's split of them is undone inside attention.
WHOLE_FEATURES = "whole_features"


def heads_first(x: tf.Tensor) -> tf.Tensor:
    """Swaps the sequence and the heads: TensorFlow's batched products want the heads first."""
    return tf.transpose(x, (0, 2, 1, 3))


def as_heads(x: mtf.Tensor, bias: Bias) -> mtf.Tensor:
    """[batch, sequence, heads, features] plus a bias, with each head's features on one device."""
    return rename(add_bias(x, bias, x.dtype), x.shape[-1].name, WHOLE_FEATURES)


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
    first, second = tf.split(to_float32(x), 2, -1)
    cos, sin = cos[:, :, None], sin[:, :, None] * direction
    return tf.cast(tf.concat([first * cos - second * sin, second * cos + first * sin], -1), x.dtype)


def _native_rotate(
    kernels: Kernels, x: tf.Tensor, cos: tf.Tensor, sin: tf.Tensor, *, direction: int
) -> list[tf.Tensor]:
    return kernels.run("rotate", {"x": x, "cos": cos, "sin": sin}, [like(x)], direction=direction)


def rotate(x: mtf.Tensor, by: Angles, direction: int = 1) -> mtf.Tensor:
    """Turns [batch, sequence, heads, features], pairing each feature with the one half along."""
    return Fused(
        _rotate,
        [x, *by],
        [Output.like(x)],
        gradient=lambda _, grads: [rotate(grads[0], by, -direction)],
        native=Native(_native_rotate),
        direction=direction,
    ).outputs[0]
