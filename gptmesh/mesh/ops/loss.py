"""The training loss and its gradients in one pass, so that tokens x vocabulary is never whole."""

import math
from typing import NamedTuple

from gptmesh.kernels.operation import Kernels, like
from gptmesh.mesh.dimensions import indices
from gptmesh.mesh.fused import Fused, Native, Output, Steps, Sum
from gptmesh.mesh.kernel import as_matrix, kernel, to_float32
from gptmesh.mesh.ops.dense import against_rows
from gptmesh.mesh.ops.matmul import matmul
from gptmesh.mesh.ops.objectives import CrossEntropy, Objective, Tile, tile_parts
from gptmesh.mesh.ops.scores import native_score_parts
from gptmesh.mesh.shim import mtf, tf

# Enough tokens for products to run at full speed, and a tile of logits that stays in the cache.
CHUNK_TOKENS = 512
TILE_IDS = 4096


class Loss(NamedTuple):
    total: mtf.Tensor
    hidden_gradient: mtf.Tensor
    table_gradient: mtf.Tensor | None = None


def _even_parts(size: int, most: int) -> list[int]:
    part = math.ceil(size / math.ceil(size / most))
    return [min(part, size - start) for start in range(0, size, part)]


@kernel
def _tile_gradient(
    tile: Tile, labels: tf.Tensor, weights: tf.Tensor, *statistics: tf.Tensor, objective: Objective
) -> tf.Tensor:
    head, is_label = objective.head, tf.equal(labels[:, None], tile.ids)
    gradient = objective.pull(head.logits(*tile), *statistics) - to_float32(is_label)
    if head.soft_cap:
        gradient *= 1 - tf.square(head.capped(tile.products) / head.soft_cap)
    return tf.cast(gradient * weights[:, None], tile.products.dtype)


def _loss(
    hidden: tf.Tensor,
    table: tf.Tensor,
    labels: tf.Tensor,
    ids: tf.Tensor,
    weight: tf.Tensor,
    *,
    dims: tuple[mtf.Dimension, mtf.Dimension],
    objective: Objective,
    frozen: bool,
) -> Steps:
    vocab, embd = dims
    rows, labels = as_matrix(hidden, 1), tf.reshape(labels, [-1])
    chunks, widths = _even_parts(rows.shape[0], CHUNK_TOKENS), _even_parts(ids.shape[0], TILE_IDS)
    tables, tile_ids = tf.split(tf.cast(table, rows.dtype), widths), tf.split(ids, widths)
    total, d_rows = 0.0, []
    d_tables: dict[int, tf.Tensor] = {}
    # Each tile waits for the one before it, or the executor would start them all at once.
    done: list[tf.Tensor] = []
    for x, y in zip(tf.split(rows, chunks), tf.split(labels, chunks), strict=True):
        tiles, parts = [], []
        for part, own_ids in zip(tables, tile_ids, strict=True):
            with tf.control_dependencies(done):
                products = against_rows(x, part)
            tiles.append(Tile((yield Sum(products, [embd])), own_ids))
            done = [tile_parts(tiles[-1], y, head=objective.head)]
            parts += done
        losses, statistics = yield from objective.statistics(tiles, tf.stack(parts, 1), vocab)
        scored = to_float32(y >= 0)
        total, weights, dx = total + tf.reduce_sum(losses * scored), scored * weight, None
        for index, (tile, part) in enumerate(zip(tiles, tables, strict=True)):
            with tf.control_dependencies(done):
                d_tile = _tile_gradient(tile, y, weights, *statistics, objective=objective)
            dx = _accumulate(dx, tf.matmul(d_tile, part))
            done = [dx]
            if not frozen:
                d_table = tf.matmul(d_tile, x, transpose_a=True)
                d_tables[index] = _accumulate(d_tables.get(index), d_table)
                done.append(d_tables[index])
        d_rows.append(dx)
    d_hidden = tf.cast(tf.reshape(tf.concat(d_rows, 0), hidden.shape), hidden.dtype)
    return total, d_hidden, *([] if frozen else [tf.concat(list(d_tables.values()), 0)])


def _accumulate(total: tf.Tensor | None, part: tf.Tensor) -> tf.Tensor:
    return to_float32(part) if total is None else total + to_float32(part)


def _native_loss(
    kernels: Kernels,
    hidden: tf.Tensor,
    table: tf.Tensor,
    labels: tf.Tensor,
    ids: tf.Tensor,
    weight: tf.Tensor,
    *,
    dims: tuple[mtf.Dimension, mtf.Dimension],
    objective: CrossEntropy,
    frozen: bool,
) -> Steps:
    """Takes the whole vocabulary at once: a row of logits becomes its gradient where it lies."""
    (vocab, embd), head = dims, objective.head
    rows, labels = as_matrix(hidden, 1), tf.reshape(labels, [-1])
    # Each chunk adds to all of the table's gradient. Without one, smaller chunks cost no more.
    chunks = _even_parts(rows.shape[0], CHUNK_TOKENS // 2 if frozen else CHUNK_TOKENS)
    sums: list[tf.Tensor] = []
    d_rows: list[tf.Tensor] = []
    d_table: list[tf.Tensor] = []  # The sum so far, unless the table is frozen.
    for x, y in zip(tf.split(rows, chunks), tf.split(labels, chunks), strict=True):
        with tf.control_dependencies(d_rows[-1:] + d_table):  # One chunk's logits at a time.
            logits = matmul(kernels, x, table, transpose_b=True)
        logits = yield Sum(logits, [embd])
        inputs = {"logits": logits, "labels": y, "ids": ids, "weight": weight}
        settings = {"n_vocab": head.n_vocab, "z_loss": objective.z_loss}
        if ids.shape[0] == vocab.size:
            results = [like(logits), like(y, tf.float32)]
            d_logits, losses = kernels.run("cross_entropy", inputs, results, **settings)
        else:
            parts = tf.stack(native_score_parts(kernels, logits, y, ids, head=head)[:3])[:, None]
            losses, (inputs["log_z"],) = yield from objective.statistics([], parts, vocab)
            [d_logits] = kernels.run("cross_entropy", inputs, [like(logits)], **settings)
            losses *= to_float32(y >= 0)
        sums.append(losses)
        d_rows.append(matmul(kernels, d_logits, table))
        if not frozen:
            so_far = d_table[0] if d_table else None
            d_table = [
                matmul(kernels, d_logits, x, transpose_a=True, dtype=tf.float32, addend=so_far)
            ]
    d_hidden = tf.reshape(tf.concat(d_rows, 0), hidden.shape)
    return tf.reduce_sum(tf.concat(sums, 0)), d_hidden, *d_table


def training_loss(
    hidden: mtf.Tensor,
    table: mtf.Tensor,
    labels: mtf.Tensor,
    weight: mtf.Tensor,
    objective: Objective,
    frozen: bool = False,
) -> Loss:
    """Scores hidden [batch, sequence, embd] against table [vocab, embd], where labels >= 0.

    `total` is the sum of the tokens' losses. The gradients are those of `weight` times that and
    any z-loss; a `frozen` table gets none.
    """
    vocab, embd = table.shape
    rows = labels.shape.dims
    results = [Output([], tf.float32, rows), Output.like(hidden, [vocab])]
    is_usual = isinstance(objective, CrossEntropy) and not objective.head.soft_cap
    op = Fused(
        _loss,
        [hidden, table, labels, indices(table.mesh, vocab), weight],
        results if frozen else [*results, Output.like(table, rows)],
        native=Native(_native_loss) if is_usual else None,
        dims=(vocab, embd),
        objective=objective,
        frozen=frozen,
    )
    return Loss(*op.outputs)
