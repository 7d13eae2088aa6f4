"""Looking up rows of a table whose rows may lie on other devices."""

from gptmesh.mesh.dimensions import indices
from gptmesh.mesh.fused import Fused, Output
from gptmesh.mesh.shim import mtf, tf


def _local_rows(ids: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """Each id's row in this slice, or -1."""
    local = ids - rows[0]
    return tf.where((local >= 0) & (local < rows.shape[0]), local, -1)


def _lookup(table: tf.Tensor, ids: tf.Tensor, rows: tf.Tensor, *, n_rows: int) -> tf.Tensor:
    if table.shape[0] == n_rows:
        return tf.gather(table, ids)
    local = _local_rows(ids, rows)
    return tf.where(local[..., None] >= 0, tf.gather(table, tf.maximum(local, 0)), 0.0)


def _lookup_gradient(dy: tf.Tensor, ids: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    return tf.math.unsorted_segment_sum(dy, _local_rows(ids, rows), rows.shape[0])


def lookup(table: mtf.Tensor, ids: mtf.Tensor) -> mtf.Tensor:
    """[rows, embd] at [batch, sequence] gives [batch, sequence, embd]."""
    row_dim, embd = table.shape
    rows = indices(table.mesh, row_dim)

    def gradient(_: Fused, grads: list[mtf.Tensor]) -> list[mtf.Tensor]:
        result = Output.like(table, summed=ids.shape.dims)
        return list(Fused(_lookup_gradient, [*grads, ids, rows], [result]).outputs)

    result = Output([*ids.shape, embd], table.dtype, summed=[row_dim])
    inputs = [table, ids, rows]
    return Fused(_lookup, inputs, [result], gradient=gradient, n_rows=row_dim.size).outputs[0]
