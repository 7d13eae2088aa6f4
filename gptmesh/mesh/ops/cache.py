"""Attention of one new token to remembered keys and values.

A cache is a ring, [batch, heads, slots, features]. Every row's newest position lies in the same
slot, `cursor` mod slots, so one slice update writes them all, in place. A local layer's ring is as
long as its window, so old keys leave it by being overwritten.
"""

from typing import NamedTuple

from gptmesh.mesh.fused import Fused, Output
from gptmesh.mesh.kernel import kernel, sizes, to_float32
from gptmesh.mesh.ops.attention import HIDDEN, Attended, attended_outputs
from gptmesh.mesh.ops.linear_attention import key_weights
from gptmesh.mesh.shim import mtf, tf

FILLED_CURSOR = -1


def _fill_cache(x: tf.Tensor, lengths: tf.Tensor, n_slots: tf.Tensor) -> tf.Tensor:
    positions = tf.maximum(lengths[:, None] + tf.range(-n_slots, 0), 0)
    ring = tf.gather(x, positions, axis=2, batch_dims=1)
    return tf.compat.v1.placeholder_with_default(ring, [None, x.shape[1], None, x.shape[3]])


def fill_cache(x: mtf.Tensor, lengths: mtf.Tensor, n_slots: mtf.Tensor) -> mtf.Tensor:
    """A ring from the first `lengths` [batch] positions of [batch, heads, sequence, features]."""
    batch, heads, sequence, features = x.shape
    result = Output([batch, heads, mtf.Dimension("slots", sequence.size), features], x.dtype)
    return Fused(_fill_cache, [x, lengths, n_slots], [result]).outputs[0]


def _last_position(x: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    last = tf.gather(x, lengths[:, None] - 1, batch_dims=1)
    return tf.compat.v1.placeholder_with_default(last, x.shape)


def last_position(x: mtf.Tensor, lengths: mtf.Tensor) -> mtf.Tensor:
    """Of [batch, sequence, embd], each row's last real position, as a sequence of one."""
    return Fused(_last_position, [x, lengths], [Output.like(x)]).outputs[0]


def _write(ring: tf.Tensor, x: tf.Tensor, begin: tf.Tensor) -> tf.Tensor:
    # A kernel would copy the whole ring, and so does a scatter.
    whole = 0b011
    return tf.raw_ops.TensorStridedSliceUpdate(
        input=ring,
        value=x,
        begin=begin,
        end=begin + 1,
        strides=[1] * 3,
        begin_mask=whole,
        end_mask=whole,
    )


class Ring(NamedTuple):
    """A layer's cache."""

    keys: mtf.Tensor
    values: mtf.Tensor

    def write(self, k: mtf.Tensor, v: mtf.Tensor, begin: mtf.Tensor) -> "Ring":
        """Takes in a sequence of one. `begin` is (0, 0, the slot)."""
        pairs = zip(self, (k, v), strict=True)
        return Ring(*(Fused(_write, [r, x, begin], [Output.like(r)]).outputs[0] for r, x in pairs))


def _visible(ring: tf.Tensor, cursor: tf.Tensor, reach: tf.Tensor) -> tf.Tensor:
    """[batch, slots]: whether a slot is among the `reach` newest."""
    n_slots = sizes(ring)[2]
    return (cursor - tf.range(n_slots)) % n_slots < reach


def _by_shared_head(q: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
    """The queries that share a head of keys, side by side in place of the sequence."""
    return tf.reshape(q, [-1, keys.shape[1], q.shape[1] // keys.shape[1], q.shape[3]])


def _as_one_position(mixed: tf.Tensor, q: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.reshape(mixed, [-1, 1, q.shape[1], q.shape[3]]), q.dtype)


@kernel
def _cached_attention(
    q: tf.Tensor,
    keys: tf.Tensor,
    values: tf.Tensor,
    cursor: tf.Tensor,
    reach: tf.Tensor,
    *,
    scale: float,
) -> tuple[tf.Tensor, tf.Tensor]:
    scores = to_float32(tf.matmul(_by_shared_head(q, keys), keys, transpose_b=True)) * scale
    scores = tf.where(_visible(keys, cursor, reach)[:, None, None], scores, HIDDEN)
    mixed = tf.matmul(tf.cast(tf.nn.softmax(scores), values.dtype), values)
    log_total = tf.reshape(tf.reduce_logsumexp(scores, -1), [-1, q.shape[1], 1])
    return _as_one_position(mixed, q), log_total


def cached_attention(
    q: mtf.Tensor, ring: Ring, cursor: mtf.Tensor, reach: mtf.Tensor, scale: float
) -> Attended:
    """`attention` for a sequence of one, which sees the `reach` [batch, 1] newest positions."""
    inputs = [q, *ring, cursor, reach]
    return Attended(*Fused(_cached_attention, inputs, attended_outputs(q), scale=scale).outputs)


@kernel
def _cached_linear_attention(
    q: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, cursor: tf.Tensor, reach: tf.Tensor
) -> tf.Tensor:
    weights = tf.where(_visible(keys, cursor, reach)[:, None, :, None], key_weights(keys), 0.0)
    queries = tf.nn.softmax(to_float32(_by_shared_head(q, keys)))
    queries /= tf.reduce_sum(weights, 2, keepdims=True)
    mixed = tf.matmul(tf.matmul(queries, weights, transpose_b=True), to_float32(values))
    return _as_one_position(mixed, q)


def cached_linear_attention(
    q: mtf.Tensor, ring: Ring, cursor: mtf.Tensor, reach: mtf.Tensor
) -> mtf.Tensor:
    """`linear_attention` for a sequence of one."""
    inputs = [q, *ring, cursor, reach]
    return Fused(_cached_linear_attention, inputs, attended_outputs(q)[:1]).outputs[0]
