"""A short causal convolution, in which each channel has its own taps.

It is post * f(conv(pre * x) + bias), where f is SiLU or nothing, and `pre`, `post` and `bias` are
optional. x is [batch, sequence, channels...], and the taps are [taps, channels...], oldest first.
The state is the newest `taps` values of pre * x, as float32 [batch, taps, channels...].
"""

from collections.abc import Sequence

from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.xla import to_float32
from gptmesh.ops.sequences import Named, from_state, over_examples, unless_first
from gptmesh.runtime import sizes


def _convolution(
    x: tf.Tensor,
    taps: tf.Tensor,
    *,
    silu: bool,
    pre: tf.Tensor | None = None,
    post: tf.Tensor | None = None,
    bias: tf.Tensor | None = None,
    documents: tf.Tensor | None = None,
    state: tf.Tensor | None = None,
    lengths: tf.Tensor | None = None,
    positions: tf.Tensor | None = None,
) -> list[tf.Tensor]:
    n_taps, channel_axes = taps.shape[0], x.shape.rank - 2
    own = to_float32(x) if pre is None else to_float32(x) * to_float32(pre)
    if state is None:
        seen = tf.pad(own, [[0, 0], [n_taps, 0], *[[0, 0]] * channel_axes])
    else:
        seen = tf.concat([state if positions is None else unless_first(state, positions), own], 1)
    y = own * taps[-1]
    for back in range(1, n_taps):
        earlier = seen[:, n_taps - back : -back]
        if documents is not None:
            theirs = tf.pad(documents, [[0, 0], [back, 0]])[:, :-back]
            is_visible = tf.equal(documents, theirs)[(..., *[None] * channel_axes)]
            earlier = tf.where(is_visible, earlier, 0.0)
        y += earlier * taps[-1 - back]
    y = y if bias is None else y + bias
    y = y * tf.sigmoid(y) if silu else y
    y = tf.reshape(tf.cast(y if post is None else y * to_float32(post), x.dtype), sizes(x))
    if state is None:
        return [y]
    if lengths is None:
        return [y, seen[:, -n_taps:]]
    return [y, tf.gather(seen, lengths[:, None] + tf.range(n_taps), batch_dims=1)]


def convolve(
    inputs: Named, weights: Named, documents: mtf.Tensor | None, *, silu: bool, trainable: bool
) -> mtf.Tensor:
    """`inputs` are x, pre and post, and `weights` are the taps and the bias, in those orders."""
    return over_examples(
        _convolution,
        inputs,
        weights,
        documents,
        like="x",
        trainable=trainable,
        cheap=True,
        silu=silu,
    )


def convolve_from(
    state: mtf.Tensor, inputs: Named, weights: Named, *, silu: bool, **extent: mtf.Tensor
) -> Sequence[mtf.Tensor]:
    """The result and the new state, for a prefill's `lengths` or a step's `positions`."""
    given = {**inputs, **weights, **extent, "state": state}
    return from_state(_convolution, given, like="x", silu=silu)
