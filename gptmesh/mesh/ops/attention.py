"""Causal attention, a block of queries at a time.

A block looks only at the keys that the causal mask and the local window can show it. The backward
pass makes the weights again from each query's log-sum-exp, so sequence x sequence is never kept.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gptmesh.mesh.dimensions import rename
from gptmesh.mesh.fused import Fused, Max, Output, Steps, Sum
from gptmesh.mesh.kernel import kernel, sum_leading, to_float32
from gptmesh.mesh.random import Dropout, dropout_mask
from gptmesh.mesh.shim import mtf, tf

# Finite, so that a query that sees none of this device's keys gives no NaN.
HIDDEN = -1e30
# Scores need every feature of a head, so a layout's split of them is undone inside attention.
WHOLE_FEATURES = "whole_features"
_SWAP_HEADS_AND_SEQUENCE = (0, 2, 1, 3)


class _Plan(NamedTuple):
    """The constants of one attention layer."""

    memory: mtf.Dimension
    window: int | None
    scale: float
    rate: float

    def blocks(self, q: tf.Tensor, k: tf.Tensor) -> Iterator[tuple[slice, slice]]:
        """Each block's queries and keys, as ranges of this device's slices."""
        length = self.memory.size
        n_queries, n_keys = q.shape[2] or length, k.shape[2] or length
        size = self.block_size
        for start in range(0, n_queries, size):
            queries = slice(start, min(start + size, n_queries))
            if n_queries == n_keys == length:
                first = max(0, start - self.window + 1) if self.window else 0
                yield queries, slice(first // size * size, queries.stop)
            else:  # Where a split slice lies is known only at run time.
                yield queries, slice(0, n_keys)

    @property
    def block_size(self) -> int:
        """Smaller blocks skip more of the mask; larger ones multiply faster and compile sooner."""
        return min(max(self.memory.size // 8, 64), 256)

    def scores(
        self, q: tf.Tensor, k: tf.Tensor, q_places: tf.Tensor, k_places: tf.Tensor
    ) -> tf.Tensor:
        distance = q_places[:, None] - k_places
        visible = distance >= 0
        if self.window:
            visible &= distance < self.window
        return tf.where(visible, to_float32(tf.matmul(q, k, transpose_b=True)) * self.scale, HIDDEN)

    def kept(
        self, noise: Sequence[tf.Tensor], q_places: tf.Tensor, k_places: tf.Tensor
    ) -> tf.Tensor:
        return dropout_mask([*noise, q_places, k_places], self.rate) if self.rate else 1.0


@kernel
def _attend(
    q: tf.Tensor,
    k: tf.Tensor,
    v: tf.Tensor,
    q_places: tf.Tensor,
    k_places: tf.Tensor,
    *noise: tf.Tensor,
    plan: _Plan,
) -> tuple[tf.Tensor, tf.Tensor]:
    outputs, log_totals = [], []
    for queries, keys in plan.blocks(q, k):
        places = q_places[queries], k_places[keys]
        scores = plan.scores(q[:, :, queries], k[:, :, keys], *places)
        top = tf.stop_gradient(tf.reduce_max(scores, -1, keepdims=True))
        weights = tf.exp(scores - top)
        total = tf.reduce_sum(weights, -1, keepdims=True)
        mixed = tf.matmul(tf.cast(weights * plan.kept(noise, *places), v.dtype), v[:, :, keys])
        outputs.append(tf.cast(to_float32(mixed) / total, v.dtype))
        log_totals.append((top + tf.math.log(total))[..., 0])
    return tf.transpose(tf.concat(outputs, 2), _SWAP_HEADS_AND_SEQUENCE), tf.concat(log_totals, 2)


def _attention(*slices: tf.Tensor, plan: _Plan) -> Steps:
    output, log_total = _attend(*slices, plan=plan)
    if slices[1].shape[2] in (None, plan.memory.size):
        return output, log_total
    # Each device attended to its own keys: weigh its output by its share of the softmax.
    top = yield Max(log_total, [plan.memory])
    part = tf.exp(log_total - top)
    total = yield Sum(part, [plan.memory])
    share = tf.transpose(part / total, (0, 2, 1))[..., None]
    merged = yield Sum(to_float32(output) * share, [plan.memory])
    return tf.cast(merged, output.dtype), top + tf.math.log(total)


class _BlockSums:
    """Sums of gradients over overlapping ranges of keys, kept a block apart."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._blocks: dict[int, tf.Tensor] = {}

    def add(self, keys: slice, per_pair: tf.Tensor, per_query: tf.Tensor) -> None:
        """Adds [queries, keys] transposed, times [queries, features]."""
        # XLA copies a left side to transpose it, so that is the small one.
        gradient = to_float32(tf.matmul(per_query, per_pair, transpose_a=True))
        for offset in range(0, keys.stop - keys.start, self._size):
            part, start = gradient[..., offset : offset + self._size], keys.start + offset
            self._blocks[start] = self._blocks[start] + part if start in self._blocks else part

    def total(self, dtype: tf.DType) -> tf.Tensor:
        return tf.cast(tf.linalg.matrix_transpose(tf.concat(list(self._blocks.values()), 3)), dtype)


@kernel
def _attention_gradient(
    dy: tf.Tensor,
    y: tf.Tensor,
    log_total: tf.Tensor,
    q: tf.Tensor,
    k: tf.Tensor,
    v: tf.Tensor,
    q_places: tf.Tensor,
    k_places: tf.Tensor,
    *noise: tf.Tensor,
    plan: _Plan,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    expected = tf.transpose(tf.reduce_sum(to_float32(dy) * to_float32(y), -1), (0, 2, 1))
    dy = tf.transpose(dy, _SWAP_HEADS_AND_SEQUENCE)
    dq, dk, dv = [], _BlockSums(plan.block_size), _BlockSums(plan.block_size)
    for queries, keys in plan.blocks(q, k):
        places = q_places[queries], k_places[keys]
        q_block, dy_block, k_block = q[:, :, queries], dy[:, :, queries], k[:, :, keys]
        weights = tf.exp(plan.scores(q_block, k_block, *places) - log_total[:, :, queries, None])
        kept = plan.kept(noise, *places)
        d_weights = to_float32(tf.matmul(dy_block, v[:, :, keys], transpose_b=True)) * kept
        d_scores = weights * (d_weights - expected[:, :, queries, None]) * plan.scale
        d_scores = tf.cast(d_scores, q.dtype)
        dq.append(tf.matmul(d_scores, k_block))
        dk.add(keys, d_scores, q_block)
        dv.add(keys, tf.cast(weights * kept, v.dtype), dy_block)
    return tf.concat(dq, 2), dk.total(k.dtype), dv.total(v.dtype)


def attention(
    q: mtf.Tensor,
    k: mtf.Tensor,
    v: mtf.Tensor,
    places: mtf.Tensor,
    *,
    window: int | None,
    scale: float,
    dropout: Dropout,
) -> mtf.Tensor:
    """Three of [batch, heads, sequence, features] give [batch, sequence, heads, features].

    `places` numbers the sequence. A query sees itself and the `window - 1` keys before it.
    """
    batch, heads, sequence, features = q.shape
    k, v, k_places = (rename(x, sequence.name, "memory_length") for x in (k, v, places))
    plan = _Plan(k_places.shape[0], window, scale, dropout.rate)
    inputs = [q, k, v, places, k_places, *dropout.inputs([batch, heads])]

    def gradient(op: Fused, grads: list[mtf.Tensor]) -> list[mtf.Tensor]:
        results = [Output.like(q, [plan.memory]), *(Output.like(x, [sequence]) for x in (k, v))]
        saved = [grads[0], *op.outputs, *inputs]
        return list(Fused(_attention_gradient, saved, results, plan=plan).outputs)

    results = [
        Output([batch, sequence, heads, features], q.dtype),
        Output([batch, heads, sequence], tf.float32),
    ]
    return Fused(_attention, inputs, results, gradient=gradient, plan=plan).outputs[0]


@kernel
def _split_heads(x: tf.Tensor, *bias: tf.Tensor) -> tf.Tensor:
    biased = tf.cast(to_float32(x) + bias[0], x.dtype) if bias else x
    return tf.transpose(biased, _SWAP_HEADS_AND_SEQUENCE)


@kernel
def _split_heads_gradient(dy: tf.Tensor, *, biased: bool) -> list[tf.Tensor]:
    dx = tf.transpose(dy, _SWAP_HEADS_AND_SEQUENCE)
    return [dx, sum_leading(to_float32(dx), 2)] if biased else [dx]


def split_heads(x: mtf.Tensor, bias: mtf.Tensor | None) -> mtf.Tensor:
    """[batch, sequence, heads, features] plus a bias gives [batch, heads, sequence, features]."""
    batch, sequence, heads, features = x.shape
    biases = [] if bias is None else [bias]

    def gradient(_: Fused, grads: list[mtf.Tensor]) -> list[mtf.Tensor]:
        results = [Output.like(x), *(Output.like(b, [batch, sequence]) for b in biases)]
        return list(Fused(_split_heads_gradient, grads, results, biased=bool(biases)).outputs)

    result = Output([batch, heads, sequence, features], x.dtype)
    y = Fused(_split_heads, [x, *biases], [result], gradient=gradient).outputs[0]
    return rename(y, features.name, WHOLE_FEATURES)
