"""Writing to a KV cache, and the attention of one new token to it.

A cache is keys and values, each [batch, heads, positions, features]. A row holds its tokens from
position 0 on, and whatever lies past its newest token is ignored.
"""

from collections.abc import Sequence
from typing import Any

from gptmesh.kernels.operation import Kernels, like
from gptmesh.mesh.fused import Fused, Native, Output
from gptmesh.mesh.linked import scatter, write_slice
from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.xla import compiled, in_xla_engine, to_float32
from gptmesh.ops.attention import MASKED_LOGIT, Attended, attended_outputs, soft_capped
from gptmesh.ops.heads import heads_first
from gptmesh.runtime import sizes


def _to_store(k: tf.Tensor, v: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Moves a NaN or infinity from the value to the key.

    A slot keeps its last sample's entries. A mask hides a key, but 0 times such a value is NaN.
    """
    is_finite = tf.math.is_finite(v)
    return tf.where(is_finite, k, tf.cast(float("nan"), k.dtype)), tf.where(
        is_finite, v, tf.zeros_like(v)
    )


def _extend_cache(
    k: tf.Tensor, v: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, indices: tf.Tensor
) -> list[tf.Tensor]:
    def write(cache: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        if in_xla_engine():
            return write_slice(cache, 2, indices[0], heads_first(x))
        begin, end = (tf.stack([0, 0, at]) for at in (indices[0], indices[-1] + 1))
        whole_axes = {"begin_mask": 0b011, "end_mask": 0b011}
        return tf.raw_ops.TensorStridedSliceUpdate(
            input=cache, value=heads_first(x), begin=begin, end=end, strides=[1] * 3, **whole_axes
        )

    keys, values = map(write, (keys, values), _to_store(k, v))
    return [heads_first(keys), heads_first(values), tf.range(sizes(keys)[2]), keys, values]


def extend_cache(
    k: mtf.Tensor, v: mtf.Tensor, cache: Sequence[mtf.Tensor], indices: mtf.Tensor
) -> list[mtf.Tensor]:
    """Writes k and v [batch, sequence, heads, features] at the consecutive `indices`.

    Gives all the keys and values in that same order of axes, their indices, and the new cache.
    """
    results = list(map(Output.like, [k, v, indices, *cache]))
    return list(Fused(_extend_cache, [k, v, *cache, indices], results).outputs)


def write_token(cache: tf.Tensor, x: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
    """Writes [batch, 1, heads, features] at each row's own position [batch, 1]."""
    # This updates in place. Inside a function that TensorFlow compiles, it would copy the cache.
    rows, heads = tf.range(sizes(x)[0])[:, None], tf.range(x.shape[2])
    at = rows[..., None] * [1, 0, 0] + heads[:, None] * [0, 1, 0] + positions[..., None] * [0, 0, 1]
    return scatter(cache, at, x[:, 0])


@compiled
def _attend_to_cache(
    q: tf.Tensor,
    keys: tf.Tensor,
    values: tf.Tensor,
    positions: tf.Tensor,
    *,
    window: int,
    scale: float,
    soft_cap: float | None,
) -> tuple[tf.Tensor, tf.Tensor]:
    # GQA: the queries that share a head of keys become the rows of one matmul.
    grouped = tf.reshape(q, [-1, keys.shape[1], q.shape[2] // keys.shape[1], q.shape[3]])
    scores = soft_capped(to_float32(tf.matmul(grouped, keys, transpose_b=True)) * scale, soft_cap)
    distance = (positions - tf.range(sizes(keys)[2]))[:, None, None]
    scores = tf.where((distance >= 0) & (distance < window), scores, MASKED_LOGIT)
    mixed = tf.matmul(tf.cast(tf.nn.softmax(scores), values.dtype), values)
    log_total = tf.reshape(tf.reduce_logsumexp(scores, -1), [-1, q.shape[2], 1])
    return tf.reshape(mixed, [-1, 1, q.shape[2], q.shape[3]]), log_total


def _cached_attention(*slices: tf.Tensor, **settings: Any) -> list[tf.Tensor]:
    q, k, v, keys, values, positions = slices
    k, v = compiled(_to_store)(k, v)
    cache = write_token(keys, k, positions), write_token(values, v, positions)
    return [*_attend_to_cache(q, *cache, positions, **settings), *cache]


def _native_cached_attention(
    kernels: Kernels, *slices: tf.Tensor, soft_cap: float | None, **settings: float
) -> list[tf.Tensor]:
    inputs = dict(zip(("q", "k", "v", "keys", "values", "positions"), slices, strict=True))
    q, cache = inputs["q"], like(inputs["keys"])
    results = [like(q), (tf.float32, [q.shape[0], q.shape[2], 1]), cache, cache]
    return kernels.run("cached_attention", inputs, results, soft_cap=soft_cap or 0, **settings)


def cached_attention(
    heads: Sequence[mtf.Tensor],
    cache: Sequence[mtf.Tensor],
    positions: mtf.Tensor,
    window: int | None,
    scale: float,
    soft_cap: float | None = None,
) -> tuple[Attended, list[mtf.Tensor]]:
    """`attention` for q, k and v of one token at `positions` [batch, 1], and the new cache."""
    op = Fused(
        _cached_attention,
        [*heads, *cache, positions],
        [*attended_outputs(heads[0]), *map(Output.like, cache)],
        native=Native(_native_cached_attention),
        window=min(window or tf.int32.max, tf.int32.max),
        scale=scale,
        soft_cap=soft_cap,
    )
    return Attended(*op.outputs[:2]), list(op.outputs[2:])
