"""Attention of one new token to remembered keys and values.

A cache is a ring, [batch, heads, slots, features]: position p lives in slot p mod slots. A local
layer's ring is as long as its window, so old keys leave it by being overwritten.
"""

from typing import NamedTuple

from gptmesh.mesh.fused import Fused, Output
from gptmesh.mesh.kernel import kernel, sizes, to_float32
from gptmesh.mesh.ops.attention import HIDDEN, Attended, attended_outputs
from gptmesh.mesh.ops.linear_attention import key_weights
from gptmesh.mesh.shim import mtf, tf


def _fill_cache(x: tf.Tensor, lengths: tf.Tensor, slots: tf.Tensor) -> tf.Tensor:
    last = lengths[:, None] - 1
    newest_in_slot = last - (last - slots) % sizes(slots)[0]
    ring = tf.gather(x, tf.maximum(newest_in_slot, 0), axis=2, batch_dims=1)
    return tf.compat.v1.placeholder_with_default(ring, [None, x.shape[1], None, x.shape[3]])


def fill_cache(x: mtf.Tensor, lengths: mtf.Tensor, slots: mtf.Tensor) -> mtf.Tensor:
    """A ring from the first `lengths` [batch] positions of [batch, heads, sequence, features]."""
    batch, heads, _, features = x.shape
    result = Output([batch, heads, *slots.shape, features], x.dtype)
    return Fused(_fill_cache, [x, lengths, slots], [result]).outputs[0]


def _last_position(x: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    last = tf.gather(x, lengths[:, None] - 1, batch_dims=1)
    return tf.compat.v1.placeholder_with_default(last, x.shape)


def last_position(x: mtf.Tensor, lengths: mtf.Tensor) -> mtf.Tensor:
    """Of [batch, sequence, embd], each row's last real position, as a sequence of one."""
    return Fused(_last_position, [x, lengths], [Output.like(x)]).outputs[0]


@kernel
def _places_to_write(position: tf.Tensor, k: tf.Tensor, slots: tf.Tensor) -> tf.Tensor:
    batch, heads, _, _ = sizes(k)
    row, head = tf.meshgrid(tf.range(batch), tf.range(heads), indexing="ij")
    return tf.stack([row, head, position % sizes(slots)[0] + tf.zeros_like(head)], -1)[:, :, None]


def _write(ring: tf.Tensor, where: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    return tf.tensor_scatter_nd_update(ring, where, x)


class Ring(NamedTuple):
    """A layer's cache."""

    keys: mtf.Tensor
    values: mtf.Tensor

    def write(
        self, k: mtf.Tensor, v: mtf.Tensor, position: mtf.Tensor, slots: mtf.Tensor
    ) -> "Ring":
        """Takes in a sequence of one at `position` [batch, 1]. `slots` numbers the ring's."""
        result = Output([*k.shape[:3], mtf.Dimension("coordinates", 3)], tf.int32)
        [where] = Fused(_places_to_write, [position, k, slots], [result]).outputs
        # No kernel, which would copy the whole ring.
        writes = (
            Fused(_write, [ring, where, x], [Output.like(ring)])
            for ring, x in zip(self, (k, v), strict=True)
        )
        return Ring(*(write.outputs[0] for write in writes))


def _visible(ring: tf.Tensor, position: tf.Tensor, first: tf.Tensor) -> tf.Tensor:
    """[batch, slots]: whether a slot holds one of the positions from `first` on."""
    n_slots = sizes(ring)[2]
    return position - (position - tf.range(n_slots)) % n_slots >= first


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
    position: tf.Tensor,
    first: tf.Tensor,
    *,
    scale: float,
) -> tuple[tf.Tensor, tf.Tensor]:
    scores = to_float32(tf.matmul(_by_shared_head(q, keys), keys, transpose_b=True)) * scale
    scores = tf.where(_visible(keys, position, first)[:, None, None], scores, HIDDEN)
    mixed = tf.matmul(tf.cast(tf.nn.softmax(scores), values.dtype), values)
    log_total = tf.reshape(tf.reduce_logsumexp(scores, -1), [-1, q.shape[1], 1])
    return _as_one_position(mixed, q), log_total


def cached_attention(
    q: mtf.Tensor, ring: Ring, position: mtf.Tensor, first: mtf.Tensor, scale: float
) -> Attended:
    """`attention` for a sequence of one, which sees from `first` to `position` [batch, 1]."""
    inputs = [q, *ring, position, first]
    return Attended(*Fused(_cached_attention, inputs, attended_outputs(q), scale=scale).outputs)


@kernel
def _cached_linear_attention(
    q: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, position: tf.Tensor
) -> tf.Tensor:
    weights = tf.where(_visible(keys, position, 0)[:, None, :, None], key_weights(keys), 0.0)
    queries = tf.nn.softmax(to_float32(_by_shared_head(q, keys)))
    queries /= tf.reduce_sum(weights, 2, keepdims=True)
    mixed = tf.matmul(tf.matmul(queries, weights, transpose_b=True), to_float32(values))
    return _as_one_position(mixed, q)


def cached_linear_attention(q: mtf.Tensor, ring: Ring, position: mtf.Tensor) -> mtf.Tensor:
    """`linear_attention` for a sequence of one."""
    inputs = [q, *ring, position]
    return Fused(_cached_linear_attention, inputs, attended_outputs(q)[:1]).outputs[0]
