"""The training loss and its gradients in one pass, so that tokens x vocabulary is never whole."""

import math
from typing import NamedTuple

from gptmesh.mesh.dimensions import indices
from gptmesh.mesh.fused import Fused, Max, Output, Steps, Sum
from gptmesh.mesh.kernel import kernel, to_float32
from gptmesh.mesh.ops.attention import HIDDEN
from gptmesh.mesh.ops.dense import against_rows, as_matrix
from gptmesh.mesh.shim import mtf, tf

# Logits held at once. Below this many, more chunks would save little and cost calls.
CHUNK_ELEMENTS = 2**22


class Loss(NamedTuple):
    total: mtf.Tensor
    hidden_gradient: mtf.Tensor
    table_gradient: mtf.Tensor | None = None


def real_logits(logits: tf.Tensor, ids: tf.Tensor, n_vocab: int) -> tf.Tensor:
    """Gives no probability to the ids that only pad the vocabulary."""
    return tf.where(ids < n_vocab, to_float32(logits), HIDDEN)


def softmax_parts(
    logits: tf.Tensor, labels: tf.Tensor, ids: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Of part of the vocabulary: the top logit, the sum of exp(logit - top), the label's logit."""
    top = tf.reduce_max(logits, -1)
    total = tf.reduce_sum(tf.exp(logits - top[:, None]), -1)
    local, size = labels - ids[0], ids.shape[0]
    picked = tf.gather(logits, tf.clip_by_value(local, 0, size - 1), batch_dims=1)
    return top, total, tf.where((local >= 0) & (local < size), picked, 0.0)


@kernel
def _loss_parts(
    logits: tf.Tensor, labels: tf.Tensor, ids: tf.Tensor, *, n_vocab: int
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    return softmax_parts(real_logits(logits, ids, n_vocab), labels, ids)


@kernel
def _loss_gradient(
    logits: tf.Tensor,
    labels: tf.Tensor,
    ids: tf.Tensor,
    top: tf.Tensor,
    sums: tf.Tensor,
    weight: tf.Tensor,
    *,
    n_vocab: int,
    z_loss: float,
) -> tuple[tf.Tensor, tf.Tensor]:
    log_z, scored = top + tf.math.log(sums[0]), to_float32(labels >= 0)
    probabilities = tf.exp(real_logits(logits, ids, n_vocab) - log_z[:, None])
    pull = probabilities * (1 + 2 * z_loss * log_z[:, None])
    gradient = (pull - to_float32(tf.equal(labels[:, None], ids))) * (scored * weight)[:, None]
    return tf.reduce_sum((log_z - sums[1]) * scored), tf.cast(gradient, logits.dtype)


def _cross_entropy(
    hidden: tf.Tensor,
    table: tf.Tensor,
    labels: tf.Tensor,
    ids: tf.Tensor,
    weight: tf.Tensor,
    *,
    dims: tuple[mtf.Dimension, mtf.Dimension],
    n_vocab: int,
    z_loss: float,
    frozen: bool,
) -> Steps:
    vocab, embd = dims
    rows, labels = as_matrix(hidden, 1), tf.reshape(labels, [-1])
    table = tf.cast(table, rows.dtype)
    # Each chunk reads the table and adds to its gradient, which enough rows make negligible.
    n_chunks = math.ceil(rows.shape[0] / max(256, CHUNK_ELEMENTS // table.shape[0]))
    size = math.ceil(rows.shape[0] / n_chunks)
    losses: list[tf.Tensor] = []
    d_rows: list[tf.Tensor] = []
    d_table: list[tf.Tensor] = []
    for start in range(0, rows.shape[0], size):
        with tf.control_dependencies(d_table + d_rows[-1:]):
            x, y = rows[start : start + size], labels[start : start + size]
        logits = yield Sum(against_rows(x, table), [embd])
        own_top, total, picked = _loss_parts(logits, y, ids, n_vocab=n_vocab)
        top = yield Max(own_top, [vocab])
        sums = yield Sum(tf.stack([total * tf.exp(own_top - top), picked]), [vocab])
        loss, d_logits = _loss_gradient(
            logits, y, ids, top, sums, weight, n_vocab=n_vocab, z_loss=z_loss
        )
        losses.append(loss)
        d_rows.append(tf.matmul(d_logits, table))
        if not frozen:
            part = to_float32(tf.matmul(d_logits, x, transpose_a=True))
            d_table = [d_table[0] + part if d_table else part]
    return tf.reduce_sum(losses), tf.reshape(tf.concat(d_rows, 0), hidden.shape), *d_table


def cross_entropy(
    hidden: mtf.Tensor,
    table: mtf.Tensor,
    labels: mtf.Tensor,
    weight: mtf.Tensor,
    *,
    n_vocab: int,
    z_loss: float,
    frozen: bool = False,
) -> Loss:
    """Scores hidden [batch, sequence, embd] against table [vocab, embd], where labels >= 0.

    `total` is the sum of negative log-likelihoods. The gradients are those of
    weight * (total + z_loss * the sum of log(Z)^2); a `frozen` table gets none.
    """
    vocab, embd = table.shape
    rows = labels.shape.dims
    results = [Output([], tf.float32, rows), Output.like(hidden, [vocab])]
    op = Fused(
        _cross_entropy,
        [hidden, table, labels, indices(table.mesh, vocab), weight],
        results if frozen else [*results, Output.like(table, rows)],
        dims=(vocab, embd),
        n_vocab=n_vocab,
        z_loss=z_loss,
        frozen=frozen,
    )
    return Loss(*op.outputs)
