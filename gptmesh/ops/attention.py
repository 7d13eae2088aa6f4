"""Softmax attention in the manner of FlashAttention, a block of queries at a time.

A block looks only at the keys that the causal mask and the local window can show it. The backward
pass recomputes the weights from each query's log-sum-exp, so sequence x sequence is never kept.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from gptmesh.kernels.operation import Kernels, like
from gptmesh.mesh.derived import derived
from gptmesh.mesh.dimensions import gathered, rename, scattered
from gptmesh.mesh.fused import Fused, Max, Native, Output, Steps, Sum
from gptmesh.mesh.linked import linked
from gptmesh.mesh.random import Dropout, dropout_mask
from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.tiling import suits_cudnn
from gptmesh.mesh.xla import compiled, in_xla_engine, to_float32
from gptmesh.ops.heads import heads_first
from gptmesh.runtime import sizes

# Finite, so that a query that sees none of this device's keys gives no NaN.
MASKED_LOGIT = -1e30
# Inference loops over the blocks of a longer context, which may be a million tokens.
_LONGEST_UNROLLED = 2048
_SHORTEST_SERIALIZED = 2048


class Attended(NamedTuple):
    mixed: mtf.Tensor  # [batch, sequence, heads, features]
    log_total: mtf.Tensor  # [batch, heads, sequence]: the log-sum-exp of each query's scores.


def soft_capped(x: tf.Tensor, cap: float | None) -> tf.Tensor:
    return cap * tf.tanh(x / cap) if cap else x


class _Plan(NamedTuple):
    """The constants of one attention layer."""

    memory: mtf.Dimension
    window: int | None
    causal: bool
    by_document: bool
    scale: float
    rate: float
    block_size: int
    soft_cap: float | None
    aligned: bool = True  # The first query is the first key's.
    suits_cudnn: bool = False

    def for_cudnn(self, q: tf.Tensor, k: tf.Tensor) -> dict[str, Any] | None:
        """Its settings, if it is to be used. That takes whole sequences of a known length."""
        if not (self.suits_cudnn and q.shape[1] == k.shape[1] == self.memory.size):
            return None
        window = self.window if self.window and self.window < self.memory.size else None
        return {"scale": self.scale, "causal": self.causal, "window": window}

    def blocks(self, q: tf.Tensor, k: tf.Tensor) -> Iterator[tuple[slice, slice]]:
        """Each block's queries and keys, as ranges of this device's slices."""
        length = self.memory.size
        n_queries, n_keys = q.shape[2] or length, k.shape[2] or length
        if q.shape[2] is None and in_xla_engine():  # One block compiles soonest.
            yield slice(0, n_queries), slice(0, n_keys)
            return
        size, farthest = self.block_size, (self.window or length) - 1
        for start in range(0, n_queries, size):
            queries = slice(start, min(start + size, n_queries))
            if self.aligned and n_queries == n_keys == length:
                last = queries.stop + (0 if self.causal else farthest + -farthest % size)
                yield queries, slice(max(0, start - farthest) // size * size, min(last, length))
            else:  # Where a split slice lies is known only at run time.
                yield queries, slice(0, n_keys)

    def serialized(self, x: tf.Tensor, after: Sequence[tf.Tensor]) -> tf.Tensor:
        """`x` with a false dependency on `after`, so that XLA holds one block at a time."""
        if self.memory.size < _SHORTEST_SERIALIZED or not after or None in after[0].shape.as_list():
            return x
        return x + tf.cast(0 * sum(tf.reduce_sum(to_float32(y)) for y in after), x.dtype)

    def scores(
        self,
        q: tf.Tensor,
        k: tf.Tensor,
        mask_inputs: Sequence[tf.Tensor],
        queries: slice,
        keys: slice,
        after: Sequence[tf.Tensor],
    ) -> tf.Tensor:
        """`mask_inputs` are query and key indices, then any documents, then dropout's inputs."""
        distance = mask_inputs[0][queries, None] - mask_inputs[1][keys]
        visible = distance >= (0 if self.causal else -self.memory.size)
        if self.window:
            visible &= tf.abs(distance) < self.window
        if self.by_document:
            visible &= (tf.less_equal if self.causal else tf.equal)(
                mask_inputs[2][:, None, queries, None], mask_inputs[3][:, None, None, keys]
            )
        scores = tf.matmul(
            self.serialized(q[:, :, queries], after), k[:, :, keys], transpose_b=True
        )
        scores = soft_capped(to_float32(scores) * self.scale, self.soft_cap)
        return tf.where(visible, scores, MASKED_LOGIT)

    def slopes(self, scores: tf.Tensor) -> tf.Tensor:
        """The derivatives of `scores` by the products of queries and keys."""
        if not self.soft_cap:
            return self.scale
        # The square of a masked score would overflow.
        return self.scale * (1 - tf.square(tf.maximum(scores / self.soft_cap, -1.0)))

    def dropout_factors(
        self, mask_inputs: Sequence[tf.Tensor], queries: slice, keys: slice
    ) -> tf.Tensor:
        if not self.rate:
            return 1.0
        noise = mask_inputs[4 if self.by_document else 2 :]
        return dropout_mask([*noise, mask_inputs[0][queries], mask_inputs[1][keys]], self.rate)


def for_each_query_head(x: tf.Tensor, q: tf.Tensor, axis: int = 1) -> tf.Tensor:
    """GQA: repeats each head of keys or values for the group of queries that shares it."""
    n_heads, n_shared = q.shape[1], x.shape[axis]
    if n_heads == n_shared:
        return x
    shape = sizes(x)
    repeated = tf.stack([x] * (n_heads // n_shared), axis + 1)
    return tf.reshape(repeated, [*shape[:axis], n_heads, *shape[axis + 1 :]])


def _attend_block(
    q: tf.Tensor,
    k: tf.Tensor,
    v: tf.Tensor,
    mask_inputs: Sequence[tf.Tensor],
    plan: _Plan,
    queries: slice = slice(None),
    keys: slice = slice(None),
    after: Sequence[tf.Tensor] = (),
) -> tuple[tf.Tensor, tf.Tensor]:
    scores = plan.scores(q, k, mask_inputs, queries, keys, after)
    top = tf.stop_gradient(tf.reduce_max(scores, -1, keepdims=True))
    weights = tf.exp(scores - top)
    total = tf.reduce_sum(weights, -1, keepdims=True)
    kept = tf.cast(weights * plan.dropout_factors(mask_inputs, queries, keys), v.dtype)
    output = tf.cast(to_float32(tf.matmul(kept, v[:, :, keys])) / total, v.dtype)
    return output, (top + tf.math.log(total))[..., 0]


def _attend_in_a_loop(
    q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, mask_inputs: Sequence[tf.Tensor], plan: _Plan
) -> tuple[tf.Tensor, tf.Tensor]:
    """Each block takes all the keys, but the graph does not grow with the context."""
    batch, heads, length, features = sizes(q)
    size = tf.minimum(length, plan.block_size)
    blocks = tf.reshape(tf.minimum(tf.range(length + -length % size), length - 1), [-1, size])

    def attend(queries: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        own = list(mask_inputs)
        for index in (0, 2) if plan.by_document else (0,):
            own[index] = tf.gather(mask_inputs[index], queries, axis=-1)
        return _attend_block(tf.gather(q, queries, axis=2), k, v, own, plan)

    outputs, log_totals = tf.map_fn(
        attend, blocks, fn_output_signature=(v.dtype, tf.float32), parallel_iterations=1
    )
    outputs = tf.reshape(tf.transpose(outputs, (1, 0, 3, 2, 4)), [batch, -1, heads, features])
    log_totals = tf.reshape(tf.transpose(log_totals, (1, 2, 0, 3)), [batch, heads, -1])
    return outputs[:, :length], log_totals[:, :, :length]


@compiled
def _attend(
    q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, *mask_inputs: tf.Tensor, plan: _Plan
) -> tuple[tf.Tensor, tf.Tensor]:
    if rule := plan.for_cudnn(q, k):
        like = [q, tf.zeros([q.shape[0], q.shape[2], q.shape[1]])]
        output, log_total = linked("attention", [q, k, v], like, **rule)
        return output, log_total
    q, k, v = map(heads_first, (q, k, v))
    k, v = for_each_query_head(k, q), for_each_query_head(v, q)
    if q.shape[2] is None and plan.memory.size > _LONGEST_UNROLLED:
        return _attend_in_a_loop(q, k, v, mask_inputs, plan)
    blocks: list[tuple[tf.Tensor, tf.Tensor]] = []
    for queries, keys in plan.blocks(q, k):
        after = blocks[-1][:1] if blocks else ()
        blocks.append(_attend_block(q, k, v, mask_inputs, plan, queries, keys, after))
    outputs, log_totals = zip(*blocks, strict=True)
    return heads_first(tf.concat(outputs, 2)), tf.concat(log_totals, 2)


def _attention(*slices: tf.Tensor, plan: _Plan, attend: Callable[..., Any] = _attend) -> Steps:
    output, log_total = attend(*slices, plan=plan)
    if slices[1].shape[1] in (None, plan.memory.size):
        return output, log_total
    # Each device attended to its own keys: weigh its output by its share of the softmax.
    top = yield Max(log_total, [plan.memory])
    part = tf.exp(log_total - top)
    total = yield Sum(part, [plan.memory])
    share = tf.transpose(part / total, (0, 2, 1))[..., None]
    merged = yield Sum(to_float32(output) * share, [plan.memory])
    return tf.cast(merged, output.dtype), top + tf.math.log(total)


class _BlockSums:
    """Sums of gradients over overlapping ranges of keys, stored block by block."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._blocks: dict[int, tf.Tensor] = {}

    def add(self, keys: slice, per_pair: tf.Tensor, per_query: tf.Tensor) -> None:
        """Adds [queries, keys] transposed, times [queries, features]."""
        # XLA copies the left operand to transpose it, so the smaller one goes on the left.
        gradient = to_float32(tf.matmul(per_query, per_pair, transpose_a=True))
        for offset in range(0, keys.stop - keys.start, self._size):
            part, start = gradient[..., offset : offset + self._size], keys.start + offset
            self._blocks[start] = self._blocks[start] + part if start in self._blocks else part

    def so_far(self, keys: slice) -> list[tf.Tensor]:
        return [part for start, part in self._blocks.items() if keys.start <= start < keys.stop]

    def total(self, of: tf.Tensor) -> tf.Tensor:
        total = tf.linalg.matrix_transpose(tf.concat(list(self._blocks.values()), 3))
        if total.shape != of.shape:  # Groups of queries share these keys.
            total = tf.reduce_sum(tf.reshape(total, [*of.shape[:2], -1, *of.shape[2:]]), 2)
        return tf.cast(total, of.dtype)


@compiled
def _attention_gradient(
    dy: tf.Tensor,
    y: tf.Tensor,
    log_total: tf.Tensor,
    q: tf.Tensor,
    own_k: tf.Tensor,
    own_v: tf.Tensor,
    *mask_inputs: tf.Tensor,
    plan: _Plan,
    through_total: bool,
) -> tuple[tf.Tensor, ...]:
    """With `through_total`, the last of `mask_inputs` is the gradient of `log_total`."""
    if (rule := plan.for_cudnn(q, own_k)) and not through_total:
        heads = [q, own_k, own_v]
        return tuple(linked("attention_gradient", [dy, y, log_total, *heads], heads, **rule))
    expected = tf.transpose(tf.reduce_sum(to_float32(dy) * to_float32(y), -1), (0, 2, 1))
    if through_total:
        expected, mask_inputs = expected - mask_inputs[-1], mask_inputs[:-1]
    dy, q, own_k, own_v = map(heads_first, (dy, q, own_k, own_v))
    k, v = for_each_query_head(own_k, q), for_each_query_head(own_v, q)
    dq, dk, dv = [], _BlockSums(plan.block_size), _BlockSums(plan.block_size)
    after: list[tf.Tensor] = []
    for queries, keys in plan.blocks(q, k):
        scores = plan.scores(q, k, mask_inputs, queries, keys, after)
        weights = tf.exp(scores - log_total[:, :, queries, None])
        kept, dy_block = (
            plan.dropout_factors(mask_inputs, queries, keys),
            plan.serialized(dy[:, :, queries], after),
        )
        d_weights = to_float32(tf.matmul(dy_block, v[:, :, keys], transpose_b=True)) * kept
        d_scores = weights * (d_weights - expected[:, :, queries, None]) * plan.slopes(scores)
        d_scores = tf.cast(d_scores, q.dtype)
        dq.append(tf.matmul(d_scores, k[:, :, keys]))
        dk.add(keys, d_scores, q[:, :, queries])
        dv.add(keys, tf.cast(weights * kept, v.dtype), dy_block)
        after = [dq[-1], *dk.so_far(keys), *dv.so_far(keys)]
    return tuple(map(heads_first, (tf.concat(dq, 2), dk.total(own_k), dv.total(own_v))))


def _run_natively(
    kernels: Kernels, name: str, slices: Sequence[tf.Tensor], results: Any, plan: _Plan, **more: Any
) -> list[tf.Tensor]:
    """`slices` are q, k, v and the mask's inputs."""
    names = ["q", "k", "v", "query_indices", "key_indices"]
    names += ["query_documents", "key_documents"] if plan.by_document else []
    names += ["key", "row_numbers", "head_numbers"] if plan.rate else []
    inputs = dict(zip(names, slices, strict=True)) | more
    settings = {"causal": plan.causal, "scale": plan.scale, "rate": plan.rate}
    settings |= {"window": plan.window or 0, "soft_cap": plan.soft_cap or 0}
    return kernels.run(name, inputs, results, **settings)


def _native_attend(kernels: Kernels, *slices: tf.Tensor, plan: _Plan) -> list[tf.Tensor]:
    batch, sequence, heads, _ = slices[0].shape
    results = [like(slices[0]), (tf.float32, [batch, heads, sequence])]
    return _run_natively(kernels, "attention", slices, results, plan)


def _native_attention(kernels: Kernels, *slices: tf.Tensor, plan: _Plan) -> Steps:
    return _attention(*slices, plan=plan, attend=functools.partial(_native_attend, kernels))


def _native_attention_gradient(
    kernels: Kernels,
    dy: tf.Tensor,
    y: tf.Tensor,
    log_total: tf.Tensor,
    *slices: tf.Tensor,
    plan: _Plan,
    through_total: bool,
) -> list[tf.Tensor]:
    more = {"dy": dy, "y": y, "log_total": log_total}
    if through_total:
        slices, more["d_log_total"] = slices[:-1], slices[-1]
    results = [like(x) for x in slices[:3]]
    return _run_natively(kernels, "attention_gradient", slices, results, plan, **more)


def attended_outputs(q: mtf.Tensor) -> list[Output]:
    batch, sequence, heads, _ = q.shape
    return [Output.like(q), Output([batch, heads, sequence], tf.float32)]


def attention(
    q: mtf.Tensor,
    k: mtf.Tensor,
    v: mtf.Tensor,
    indices: mtf.Tensor,
    *,
    documents: mtf.Tensor | None,
    window: int | None,
    causal: bool,
    scale: float,
    dropout: Dropout,
    key_indices: mtf.Tensor | None = None,
    soft_cap: float | None = None,
    last_readers: mtf.Tensor | None = None,
) -> Attended:
    """Takes three of [batch, sequence, heads, features]; `k` and `v` may have fewer heads.

    `indices` numbers the sequence. A query sees the keys less than `window` away that have its own
    number in `documents` [batch, sequence], which never falls along a row. In causal attention,
    later documents also see a key, up to its number in `last_readers`. In inference without
    `documents`, the keys may be more than the queries, and `key_indices` then numbers them. With
    `soft_cap`, the scaled scores become cap * tanh(scores / cap).
    """
    batch, sequence, heads, _ = q.shape

    def of_keys(x: mtf.Tensor) -> mtf.Tensor:
        return rename(x, sequence.name, "memory_length")

    k, v = of_keys(k), of_keys(v)
    mask_inputs = [y for x in (indices, documents) if x is not None for y in (x, of_keys(x))]
    if last_readers is not None:
        assert causal and documents is not None
        mask_inputs[3] = of_keys(last_readers)
    block_size = q.mesh.tiling.attention_queries(k.shape[1].size)
    by_document = documents is not None
    plan = _Plan(k.shape[1], window, causal, by_document, scale, dropout.rate, block_size, soft_cap)
    if key_indices is not None:
        mask_inputs[1], plan = of_keys(key_indices), plan._replace(aligned=False)
    elif q.mesh.tiling.cudnn and not (by_document or dropout.rate or soft_cap):
        plan = plan._replace(suits_cudnn=suits_cudnn(q.dtype.name, q.shape[3].size, causal, window))
    inputs = [q, k, v, *mask_inputs, *dropout.inputs([batch, heads])]

    def gradient(op: Fused, grads: list[mtf.Tensor]) -> list[mtf.Tensor]:
        dy, *d_total = (grad for grad in grads if grad is not None)
        results = [Output.like(q, [plan.memory]), *(Output.like(x, [sequence]) for x in (k, v))]
        saved = [dy, *op.outputs, *inputs, *d_total]
        native = Native(_native_attention_gradient)
        backward = Fused(
            _attention_gradient,
            saved,
            results,
            native=native,
            plan=plan,
            through_total=bool(d_total),
        )
        return list(backward.outputs)

    op = Fused(
        _attention,
        inputs,
        attended_outputs(q),
        gradient=gradient,
        native=Native(_native_attention),
        one_program_unless_split=[plan.memory],
        plan=plan,
    )
    return Attended(*op.outputs)


@compiled
def _attend_to_learned_keys(
    mixed: tf.Tensor,
    log_total: tf.Tensor,
    q: tf.Tensor,
    k: tf.Tensor,
    v: tf.Tensor,
    *noise: tf.Tensor,
    scale: float,
    rate: float,
) -> tf.Tensor:
    q = heads_first(q)
    k, v = for_each_query_head(k, q, 0), for_each_query_head(v, q, 0)
    scores = tf.einsum("bhsf,hmf->bhsm", to_float32(q), k) * scale
    weights = tf.nn.softmax(tf.concat([log_total[..., None], scores], -1))
    kept = weights[..., 1:] * (dropout_mask(noise, rate) if rate else 1.0)
    own = to_float32(mixed) * heads_first(weights[..., :1])
    return tf.cast(own + tf.einsum("bhsm,hmf->bshf", kept, v), mixed.dtype)


def attend_to_learned_keys(
    attended: Attended, q: mtf.Tensor, k: mtf.Tensor, v: mtf.Tensor, scale: float, dropout: Dropout
) -> mtf.Tensor:
    """Extends `attention`'s result to learned keys and values [heads, memory, features]."""
    noise = dropout.inputs([*attended.log_total.shape, k.shape[1]])
    result = Output.like(attended.mixed)
    return derived(
        _attend_to_learned_keys, [*attended, q, k, v], noise, result, scale=scale, rate=dropout.rate
    )


def _number_documents(tokens: tf.Tensor, *, eos_id: int) -> tf.Tensor:
    return tf.cumsum(tf.cast(tf.equal(tokens, eos_id), tf.int32), 1)


def number_documents(tokens: mtf.Tensor, eos_id: int) -> mtf.Tensor:
    """Ids [batch, sequence] give each token's document number. An EOS begins a new document."""
    tokens = gathered(tokens, "sequence")
    op = Fused(_number_documents, [tokens], [Output.like(tokens)], eos_id=eos_id)
    return scattered(op.outputs[0], "sequence")
