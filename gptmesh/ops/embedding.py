"""Looking up rows of a table whose rows may lie on other devices."""

from gptmesh.kernels.operation import Kernels
from gptmesh.mesh.dimensions import indices
from gptmesh.mesh.fused import Fused, Native, Output
from gptmesh.mesh.packed import matrix_input
from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.xla import as_matrix, in_xla_engine


def _local_rows(ids: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """Each id's row in this slice, or -1."""
    local = ids - rows[0]
    return tf.where((local >= 0) & (local < rows.shape[0]), local, -1)


def _lookup(table: tf.Tensor, ids: tf.Tensor, rows: tf.Tensor, *, n_rows: int) -> tf.Tensor:
    if table.shape[0] == n_rows:
        return tf.gather(table, ids)
    local = _local_rows(ids, rows)
    return tf.where(local[..., None] >= 0, tf.gather(table, tf.maximum(local, 0)), 0.0)


def _lookup_gradient(dy: tf.Tensor, ids: tf.Tensor, rows: tf.Tensor, *, n_rows: int) -> tf.Tensor:
    if in_xla_engine():
        return _sums_by_id(as_matrix(dy, 1), tf.reshape(ids, [-1]), rows)
    return tf.math.unsorted_segment_sum(dy, _local_rows(ids, rows), rows.shape[0])


def _sums_by_id(terms: tf.Tensor, ids: tf.Tensor, wanted: tf.Tensor) -> tf.Tensor:
    """Sorts, then sums in doubling strides. A deterministic GPU would scatter one row at a time."""
    order = tf.argsort(ids, stable=True)
    ids, sums = tf.gather(ids, order), tf.gather(terms, order)
    for stride in (2**power for power in range((ids.shape[0] - 1).bit_length())):
        earlier = tf.where(tf.equal(ids[stride:], ids[:-stride])[:, None], sums[:-stride], 0.0)
        sums += tf.pad(earlier, [[stride, 0], [0, 0]])
    last = tf.maximum(tf.searchsorted(ids, wanted, "right") - 1, 0)
    return tf.where(tf.equal(tf.gather(ids, last), wanted)[:, None], tf.gather(sums, last), 0.0)


def native_lookup(
    kernels: Kernels, table: tf.Tensor, ids: tf.Tensor, rows: tf.Tensor, *, n_rows: int
) -> tf.Tensor:
    inputs, settings = matrix_input("table", table, 1)
    inputs |= {"ids": ids, "rows": rows}
    result = tf.float32, [*ids.shape, table.shape[1]]
    return kernels.run("lookup", inputs, [result], n_rows=n_rows, **settings)[0]


def native_lookup_gradient(
    kernels: Kernels,
    dy: tf.Tensor,
    ids: tf.Tensor,
    rows: tf.Tensor,
    *,
    n_rows: int,
    addend: tf.Tensor | None = None,
) -> tf.Tensor:
    inputs = {"dy": dy, "ids": ids, "rows": rows, "addend": addend}
    result = tf.float32, [rows.shape[0], dy.shape[-1]]
    return kernels.run("lookup_gradient", inputs, [result], n_rows=n_rows)[0]


def lookup(table: mtf.Tensor, ids: mtf.Tensor) -> mtf.Tensor:
    """[rows, embd] at [batch, sequence] gives [batch, sequence, embd]."""
    row_dim, embd = table.shape
    rows, n_rows = indices(table.mesh, row_dim), row_dim.size

    def gradient(_: Fused, grads: list[mtf.Tensor]) -> list[mtf.Tensor]:
        result = Output.like(table, summed=ids.shape.dims)
        inputs, native = [*grads, ids, rows], Native(native_lookup_gradient, ("addend",))
        return list(Fused(_lookup_gradient, inputs, [result], native=native, n_rows=n_rows).outputs)

    result = Output([*ids.shape, embd], table.dtype, summed=[row_dim])
    inputs, native = [table, ids, rows], Native(native_lookup)
    op = Fused(_lookup, inputs, [result], gradient=gradient, native=native, n_rows=n_rows)
    return op.outputs[0]


def _divide(ids: tf.Tensor, *, by: int) -> tuple[tf.Tensor, tf.Tensor]:
    return ids // by, ids % by


def divide(ids: mtf.Tensor, by: int) -> list[mtf.Tensor]:
    """The quotient and the remainder."""
    return list(Fused(_divide, [ids], [Output.like(ids)] * 2, by=by).outputs)
