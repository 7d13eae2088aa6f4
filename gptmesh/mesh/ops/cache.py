"""Attention of one new token to remembered keys and values.

A cache is a ring, [batch, heads, slots, features]: position p lives in slot p mod slots. A local
layer's ring is as long as its window, so old keys leave it by being overwritten.
"""

from gptmesh.mesh.fused import Fused, Output
from gptmesh.mesh.kernel import kernel, sizes, to_float32
from gptmesh.mesh.ops.attention import HIDDEN
from gptmesh.mesh.shim import mtf, tf


def _fill_cache(x: tf.Tensor, lengths: tf.Tensor, n_slots: tf.Tensor) -> tf.Tensor:
    last = lengths[:, None] - 1
    newest_in_slot = last - (last - tf.range(n_slots)) % n_slots
    ring = tf.gather(x, tf.maximum(newest_in_slot, 0), axis=2, batch_dims=1)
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


@kernel
def _attend_to_ring(
    q: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, position: tf.Tensor, *, scale: float
) -> tf.Tensor:
    scores = to_float32(tf.matmul(q, keys, transpose_b=True)) * scale
    written = tf.range(sizes(keys)[2]) <= position[:, :, None, None]
    weights = tf.nn.softmax(tf.where(written, scores, HIDDEN))
    return tf.transpose(tf.matmul(tf.cast(weights, values.dtype), values), (0, 2, 1, 3))


@kernel
def _places_to_write(position: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
    batch, heads, n_slots, _ = sizes(keys)
    row, head = tf.meshgrid(tf.range(batch), tf.range(heads), indexing="ij")
    return tf.stack([row, head, position % n_slots + tf.zeros_like(head)], -1)[:, :, None]


def _cached_attention(
    q: tf.Tensor,
    k: tf.Tensor,
    v: tf.Tensor,
    keys: tf.Tensor,
    values: tf.Tensor,
    position: tf.Tensor,
    *,
    scale: float,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    where = _places_to_write(position, keys)
    # Outside XLA these may write in place; a kernel would copy the whole ring.
    keys = tf.tensor_scatter_nd_update(keys, where, k)
    values = tf.tensor_scatter_nd_update(values, where, v)
    return _attend_to_ring(q, keys, values, position, scale=scale), keys, values


def cached_attention(
    q: mtf.Tensor,
    k: mtf.Tensor,
    v: mtf.Tensor,
    cache: tuple[mtf.Tensor, mtf.Tensor],
    position: mtf.Tensor,
    scale: float,
) -> tuple[mtf.Tensor, tuple[mtf.Tensor, mtf.Tensor]]:
    """Like `attention` for a sequence of one, at `position` [batch, 1]. Gives the new cache."""
    batch, heads, sequence, features = q.shape
    results = [Output([batch, sequence, heads, features], q.dtype), *map(Output.like, cache)]
    inputs = [q, k, v, *cache, position]
    output, keys, values = Fused(_cached_attention, inputs, results, scale=scale).outputs
    return output, (keys, values)
