"""The training loss and its gradients in one pass, without ever holding all of the logits."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gptmesh.kernels.operation import Kernels, like
from gptmesh.mesh.dimensions import indices
from gptmesh.mesh.fused import Fused, Native, Output, Steps, Sum
from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.tiling import Tiling
from gptmesh.mesh.weight_copies import cast_weight
from gptmesh.mesh.xla import as_matrix, compiled, to_float32, wait_for
from gptmesh.ops.dense import against_rows
from gptmesh.ops.embedding import native_lookup, native_lookup_gradient
from gptmesh.ops.logits import Criterion, CrossEntropy, Tile, tile_parts
from gptmesh.ops.matmul import matmul
from gptmesh.ops.scores import native_score_parts
from gptmesh.ops.token_rows import TrainedIds, table_gradient, trained_columns


class Loss(NamedTuple):
    total: mtf.Tensor
    hidden_gradient: mtf.Tensor
    table_gradient: mtf.Tensor | None = None


def even_parts(size: int, most: int) -> list[int]:
    part = math.ceil(size / math.ceil(size / most))
    return [min(part, size - start) for start in range(0, size, part)]


def _scaled(rows: tf.Tensor, factors: tf.Tensor | None) -> tf.Tensor:
    """Scales each token's row, which equals scaling its logits' gradient and is cheaper."""
    return rows if factors is None else rows * tf.cast(tf.reshape(factors, [-1, 1]), rows.dtype)


def _in_chunks(
    rows: tf.Tensor, labels: tf.Tensor, factors: tf.Tensor | None, sizes: list[int]
) -> Iterator[tuple[tf.Tensor, tf.Tensor, tf.Tensor]]:
    plain = tf.split(rows, sizes)
    scaled = plain if factors is None else tf.split(_scaled(rows, factors), sizes)
    return zip(plain, tf.split(labels, sizes), scaled, strict=True)


@compiled
def _tile_gradient(
    tile: Tile, labels: tf.Tensor, weights: tf.Tensor, *statistics: tf.Tensor, criterion: Criterion
) -> tf.Tensor:
    head, is_label = criterion.head, tf.equal(labels[:, None], tile.ids)
    gradient = criterion.gradient(head.logits(*tile), *statistics) - to_float32(is_label)
    gradient *= head.slope(tile.raw_logits)
    return tf.cast(gradient * weights[:, None], tile.raw_logits.dtype)


def _loss(
    hidden: tf.Tensor,
    table: tf.Tensor,
    labels: tf.Tensor,
    ids: tf.Tensor,
    weight: tf.Tensor,
    factors: tf.Tensor | None = None,
    *,
    dims: tuple[mtf.Dimension, mtf.Dimension],
    criterion: Criterion,
    trained: TrainedIds,
    tiling: Tiling,
) -> Steps:
    vocab, embd = dims
    rows, labels = as_matrix(hidden, 1), tf.reshape(labels, [-1])
    chunks = even_parts(rows.shape[0], tiling.loss_tokens(ids.shape[0]))
    widths = even_parts(ids.shape[0], tiling.loss_ids(ids.shape[0]))
    tables, tile_ids = tf.split(cast_weight(table, rows.dtype), widths), tf.split(ids, widths)
    total, d_rows = 0.0, []
    d_tables: dict[int, tf.Tensor] = {}
    # Each tile waits for the one before it, or the executor would start them all at once.
    done: list[tf.Tensor] = []
    for x, y, scaled_x in _in_chunks(rows, labels, factors, chunks):
        tiles, parts = [], []
        for part, own_ids in zip(tables, tile_ids, strict=True):
            raw_logits = against_rows(wait_for(x, done), part)
            tiles.append(Tile((yield Sum(raw_logits, [embd])), own_ids))
            done = [tile_parts(tiles[-1], y, head=criterion.head)]
            parts += done
        losses, statistics = yield from criterion.statistics(tiles, tf.stack(parts, 1), vocab)
        scored = to_float32(y >= 0)
        total, weights, dx = total + tf.reduce_sum(losses * scored), scored * weight, None
        for index, (tile, part) in enumerate(zip(tiles, tables, strict=True)):
            with tf.control_dependencies(done):
                d_tile = _tile_gradient(tile, y, weights, *statistics, criterion=criterion)
            dx = accumulate(dx, tf.matmul(d_tile, part))
            done = [dx]
            if trained != ():
                columns = trained_columns(d_tile, trained, tile.ids)
                d_table = tf.matmul(columns, scaled_x, transpose_a=True)
                d_tables[index] = accumulate(d_tables.get(index), d_table)
                done.append(d_tables[index])
        d_rows.append(dx)
    d_hidden = tf.cast(
        tf.reshape(_scaled(tf.concat(d_rows, 0), factors), hidden.shape), hidden.dtype
    )
    if trained:
        return total, d_hidden, (yield Sum(tf.add_n(list(d_tables.values())), [vocab]))
    return total, d_hidden, *([tf.concat(list(d_tables.values()), 0)] if d_tables else [])


def accumulate(total: tf.Tensor | None, part: tf.Tensor) -> tf.Tensor:
    return to_float32(part) if total is None else total + to_float32(part)


class ScoredRows:
    """A chunk's labelled rows. The first row always stays, since kernels take no empty tensor."""

    def __init__(self, kernels: Kernels, labels: tf.Tensor) -> None:
        self._kernels, self._n_rows = kernels, labels.shape[0]
        self._numbers = tf.range(self._n_rows)
        self._kept = tf.cast(tf.where((labels >= 0) | tf.equal(self._numbers, 0))[:, 0], tf.int32)
        self.labels = tf.gather(labels, self._kept)

    def taken_from(self, rows: tf.Tensor) -> tf.Tensor:
        return self._moved(native_lookup, rows)

    def among_zeros(self, rows: tf.Tensor) -> tf.Tensor:
        """Puts them back in their places."""
        return self._moved(native_lookup_gradient, rows)

    def _moved(self, move: Callable[..., tf.Tensor], rows: tf.Tensor) -> tf.Tensor:
        inputs = to_float32(rows), self._kept, self._numbers
        return tf.cast(move(self._kernels, *inputs, n_rows=self._n_rows), rows.dtype)


def _native_loss(
    kernels: Kernels,
    hidden: tf.Tensor,
    table: tf.Tensor,
    labels: tf.Tensor,
    ids: tf.Tensor,
    weight: tf.Tensor,
    factors: tf.Tensor | None = None,
    *,
    dims: tuple[mtf.Dimension, mtf.Dimension],
    criterion: CrossEntropy,
    trained: TrainedIds,
    tiling: Tiling,
) -> Steps:
    """Takes the whole vocabulary at once: the logits are overwritten with their gradient."""
    (vocab, embd), head = dims, criterion.head
    rows, labels = as_matrix(hidden, 1), tf.reshape(labels, [-1])
    # Each chunk rewrites the table's whole gradient, so small chunks pay only if it is frozen.
    most, frozen = tiling.loss_tokens(ids.shape[0]), trained is not None
    chunks = even_parts(rows.shape[0], most // 2 if frozen else most)
    sums: list[tf.Tensor] = []
    d_rows: list[tf.Tensor] = []
    d_table: list[tf.Tensor] = []  # The sum so far, if any row is trained.
    # Adapters are often trained on answers alone. No all-reduce is given a size that varies.
    skips_unscored = frozen and (ids.shape[0], rows.shape[1]) == (vocab.size, embd.size)
    for x, y, scaled_x in _in_chunks(rows, labels, factors, chunks):
        if scored := ScoredRows(kernels, y) if skips_unscored else None:
            x, y, scaled_x = scored.taken_from(x), scored.labels, scored.taken_from(scaled_x)
        with tf.control_dependencies(d_rows[-1:] + d_table):  # One chunk's logits at a time.
            logits = matmul(kernels, x, table, transpose_b=True)
        logits = yield Sum(logits, [embd])
        inputs = {"logits": logits, "labels": y, "ids": ids, "weight": weight}
        settings = head.native_settings | {"z_loss": criterion.z_loss}
        if ids.shape[0] == vocab.size:
            results = [like(logits), like(y, tf.float32)]
            d_logits, losses = kernels.run("cross_entropy", inputs, results, **settings)
        else:
            parts = tf.stack(native_score_parts(kernels, logits, y, ids, head=head)[:3])[:, None]
            losses, (inputs["log_z"],) = yield from criterion.statistics([], parts, vocab)
            [d_logits] = kernels.run("cross_entropy", inputs, [like(logits)], **settings)
            losses *= to_float32(y >= 0)
        sums.append(tf.reduce_sum(losses))
        dx = matmul(kernels, d_logits, table)
        d_rows.append(scored.among_zeros(dx) if scored else dx)
        if trained != ():
            so_far = d_table[0] if d_table else None
            columns = trained_columns(d_logits, trained, ids)
            d_table = [
                matmul(
                    kernels, columns, scaled_x, transpose_a=True, dtype=tf.float32, addend=so_far
                )
            ]
    d_hidden = tf.reshape(_scaled(tf.concat(d_rows, 0), factors), hidden.shape)
    if trained:
        d_table = [(yield Sum(d_table[0], [vocab]))]
    return tf.reduce_sum(tf.stack(sums)), d_hidden, *d_table


def training_loss(
    hidden: mtf.Tensor,
    table: mtf.Tensor,
    labels: mtf.Tensor,
    weight: mtf.Tensor,
    criterion: Criterion,
    trained: TrainedIds = None,
    factors: mtf.Tensor | None = None,
) -> Loss:
    """Scores hidden [batch, sequence, embd] against table [vocab, embd], where labels >= 0.

    `total` is the sum of the tokens' losses. The gradients are those of `weight` times that and
    any z-loss; the table's has a row for each `trained` id. `factors` [batch, sequence] multiply
    each token's share of the gradients.
    """
    vocab, embd = table.shape
    rows = labels.shape.dims
    results = [Output([], tf.float32, rows), Output.like(hidden, [vocab])]
    op = Fused(
        _loss,
        [
            hidden,
            table,
            labels,
            indices(table.mesh, vocab),
            weight,
            *([factors] if factors is not None else []),
        ],
        results + table_gradient(table, trained, rows),
        native=Native(_native_loss) if isinstance(criterion, CrossEntropy) else None,
        dims=(vocab, embd),
        criterion=criterion,
        trained=trained,
        tiling=table.mesh.tiling,
    )
    return Loss(*op.outputs)
