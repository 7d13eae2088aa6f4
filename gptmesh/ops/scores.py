"""How well each labelled token is predicted. Logits are made a tile of the vocabulary at a time."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from gptmesh.kernels.operation import Kernels
from gptmesh.mesh.dimensions import indices
from gptmesh.mesh.fused import Fused, Max, Native, Output, Steps, Sum
from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.xla import as_matrix, compiled, in_xla_engine, to_float32
from gptmesh.ops.dense import against_rows, native_against_rows
from gptmesh.ops.logits import Head, softmax_parts
from gptmesh.runtime import sizes


class Scores(NamedTuple):
    """Each is [batch, sequence], and zero where there is no label."""

    nll: mtf.Tensor
    correct: mtf.Tensor
    mean_logit: mtf.Tensor


def _padded_count(count: tf.Tensor) -> tf.Tensor:
    """Rounds up to one of four sizes per doubling, since each size is compiled anew."""
    doublings = tf.math.log(to_float32(tf.maximum(count, 64))) / math.log(2)
    unit = tf.bitwise.left_shift(1, tf.cast(doublings, tf.int32) - 2)
    return (tf.maximum(count, 1) + unit - 1) // unit * unit


@compiled
def _score_parts(
    logits: tf.Tensor, labels: tf.Tensor, ids: tf.Tensor, *, head: Head
) -> tuple[tf.Tensor, ...]:
    n_vocab, logits = head.n_vocab, head.logits(logits, ids)
    logit_sum = tf.reduce_sum(tf.where(ids < n_vocab, logits, 0.0), -1)
    top, total, picked = softmax_parts(logits, labels, ids)
    # Negated, so that a maximum finds the lowest of the ids that tie, as greedy decoding does.
    best = tf.reduce_max(tf.where(tf.equal(logits, top[:, None]), -ids, -n_vocab), -1)
    return top, total, picked, logit_sum, best


def native_score_parts(
    kernels: Kernels, logits: tf.Tensor, labels: tf.Tensor, ids: tf.Tensor, *, head: Head
) -> list[tf.Tensor]:
    inputs = {"logits": logits, "labels": labels, "ids": ids}
    results = [(dtype, labels.shape) for dtype in [tf.float32] * 4 + [tf.int32]]
    return kernels.run("score_logits", inputs, results, **head.native_settings)


def _token_scores(
    hidden: tf.Tensor,
    table: tf.Tensor,
    labels: tf.Tensor,
    ids: tf.Tensor,
    *,
    dims: tuple[mtf.Dimension, mtf.Dimension],
    head: Head,
    tile_ids: int,
    multiply: Callable[..., tf.Tensor] = against_rows,
    score_parts: Callable[..., Any] = _score_parts,
    pad: Callable[[tf.Tensor], tf.Tensor] = _padded_count,
) -> Steps:
    (vocab, embd), n_vocab = dims, head.n_vocab
    flat_labels = tf.reshape(labels, [-1])
    x, y = as_matrix(hidden, 1), flat_labels
    if skips_unscored := not in_xla_engine():
        scored = tf.cast(tf.where(flat_labels >= 0), tf.int32)
        count = tf.shape(scored)[0]
        chosen = tf.pad(scored[:, 0], [[0, pad(count) - count]])
        x, y = tf.gather(x, chosen), tf.gather(y, chosen)
    parts: list[tuple[tf.Tensor, ...]] = []
    for start in range(0, table.shape[0], tile_ids):
        chunk = slice(start, start + tile_ids)
        with tf.control_dependencies([parts[-1][0]] if parts else []):
            rows = table[chunk] if table.shape[0] > tile_ids else table
        logits = yield Sum(multiply(x, rows), [embd])
        parts.append(score_parts(logits, y, ids[chunk], head=head))
    tops, totals, picked, logit_sums, bests = map(tf.stack, zip(*parts, strict=True))
    top = yield Max(tf.reduce_max(tops, 0), [vocab])
    best = yield Max(tf.reduce_max(tf.where(tf.equal(tops, top), bests, -n_vocab), 0), [vocab])
    sums = yield Sum(tf.reduce_sum([totals * tf.exp(tops - top), picked, logit_sums], 1), [vocab])
    scores = top - sums[1] + tf.math.log(sums[0]), to_float32(tf.equal(-best, y)), sums[2] / n_vocab
    if not skips_unscored:
        return tuple(tf.reshape(tf.where(y >= 0, score, 0.0), sizes(labels)) for score in scores)
    return tuple(
        tf.reshape(tf.scatter_nd(scored, score[:count], tf.shape(flat_labels)), sizes(labels))
        for score in scores
    )


def _native_token_scores(kernels: Kernels, *slices: tf.Tensor, **settings: Any) -> Steps:
    return _token_scores(
        *slices,
        **settings,
        multiply=functools.partial(native_against_rows, kernels),
        score_parts=functools.partial(native_score_parts, kernels),
        pad=lambda count: tf.maximum(count, 1),
    )


def token_scores(hidden: mtf.Tensor, table: mtf.Tensor, labels: mtf.Tensor, head: Head) -> Scores:
    """Scores hidden [batch, sequence, embd] against table [vocab, embd], where labels >= 0."""
    vocab, embd = table.shape
    op = Fused(
        _token_scores,
        [hidden, table, labels, indices(table.mesh, vocab)],
        [Output(labels.shape.dims, tf.float32)] * 3,
        native=Native(_native_token_scores),
        dims=(vocab, embd),
        head=head,
        tile_ids=table.mesh.tiling.score_ids,
    )
    return Scores(*op.outputs)
