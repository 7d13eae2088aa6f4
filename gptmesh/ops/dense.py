"""Products with weights. TensorFlow's are plain two-dimensional ones, which it runs fastest."""

from collections.abc import Sequence

from gptmesh.kernels.operation import Kernels
from gptmesh.mesh.fused import Fused, Native, Output, recomputed_if_cheap
from gptmesh.mesh.kernel import as_matrix, to_float32
from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.weight_copies import cast_weight
from gptmesh.ops.matmul import matmul
from gptmesh.runtime import sizes


def _with_rows_of(
    x: tf.Tensor, n_rows: int, matrix: tf.Tensor, columns: Sequence[int]
) -> tf.Tensor:
    """Undoes `as_matrix`. A constant shape saves several operations per product in decoding."""
    rows = [size or -1 for size in x.shape[:n_rows]]
    return tf.reshape(matrix, [*(rows if rows.count(-1) < 2 else sizes(x)[:n_rows]), *columns])


def _matrix_of(weight: tf.Tensor, n_in: int, dtype: tf.DType) -> tf.Tensor:
    return as_matrix(cast_weight(weight, dtype), weight.shape.rank - n_in)


def _dense(x: tf.Tensor, weight: tf.Tensor, *, n_in: int) -> tf.Tensor:
    y = tf.matmul(as_matrix(x, n_in), _matrix_of(weight, n_in, x.dtype))
    return _with_rows_of(x, -n_in, y, weight.shape[n_in:])


def _dense_input_gradient(dy: tf.Tensor, weight: tf.Tensor, *, n_in: int) -> tf.Tensor:
    n_out = weight.shape.rank - n_in
    dx = tf.matmul(as_matrix(dy, n_out), _matrix_of(weight, n_in, dy.dtype), transpose_b=True)
    return _with_rows_of(dy, -n_out, dx, weight.shape[:n_in])


def _dense_weight_gradient(x: tf.Tensor, dy: tf.Tensor, *, n_in: int) -> tf.Tensor:
    n_rows = x.shape.rank - n_in
    dw = tf.matmul(as_matrix(x, n_in), as_matrix(dy, dy.shape.rank - n_rows), transpose_a=True)
    return tf.reshape(to_float32(dw), x.shape[n_rows:] + dy.shape[n_rows:])


def _native_dense(
    kernels: Kernels, x: tf.Tensor, weight: tf.Tensor, *, n_in: int, **added: tf.Tensor
) -> tf.Tensor:
    return matmul(kernels, x, weight, n_in, **added)


def _native_input_gradient(
    kernels: Kernels, dy: tf.Tensor, weight: tf.Tensor, *, n_in: int, **added: tf.Tensor
) -> tf.Tensor:
    return matmul(kernels, dy, weight, weight.shape.rank - n_in, transpose_b=True, **added)


def _native_weight_gradient(
    kernels: Kernels, x: tf.Tensor, dy: tf.Tensor, *, n_in: int
) -> tf.Tensor:
    return matmul(kernels, x, dy, x.shape.rank - n_in, transpose_a=True, dtype=tf.float32)


def dense(x: mtf.Tensor, weight: mtf.Tensor, trainable: bool = True) -> mtf.Tensor:
    """[rows..., in...] times [in..., out...] gives [rows..., out...]."""
    n_in = sum(dim in x.shape.dims for dim in weight.shape)
    rows, inner, outer = x.shape[:-n_in], weight.shape[:n_in], weight.shape[n_in:]

    def gradient(_: Fused, grads: list[mtf.Tensor]) -> list[mtf.Tensor]:
        [dy], dw = grads, []
        if trainable:
            inputs, result = [recomputed_if_cheap(x, dy), dy], Output.like(weight, summed=rows)
            native = Native(_native_weight_gradient)
            dw = Fused(_dense_weight_gradient, inputs, [result], native=native, n_in=n_in).outputs
        # Left to itself, the executor puts off weight gradients and keeps their inputs alive.
        result, native = Output.like(x, summed=outer), Native(_native_input_gradient, ("addend",))
        dx = Fused(
            _dense_input_gradient, [dy, weight], [result], native=native, after=dw, n_in=n_in
        ).outputs
        return [*dx, *dw]

    result = Output(rows + outer, x.dtype, summed=inner)
    native = Native(_native_dense, ("bias", "addend"))
    op = Fused(_dense, [x, weight], [result], gradient=gradient, native=native, n_in=n_in)
    return op.outputs[0]


def against_rows(x: tf.Tensor, table: tf.Tensor) -> tf.Tensor:
    """[n, width] times the transpose of [rows, width]."""
    return tf.matmul(x, cast_weight(table, x.dtype), transpose_b=True)


def _project(x: tf.Tensor, table: tf.Tensor) -> tf.Tensor:
    logits = to_float32(against_rows(as_matrix(x, 1), table))
    return _with_rows_of(x, -1, logits, table.shape[:1])


def native_against_rows(kernels: Kernels, x: tf.Tensor, table: tf.Tensor) -> tf.Tensor:
    return matmul(kernels, x, table, transpose_b=True, dtype=tf.float32)


def project(x: mtf.Tensor, table: mtf.Tensor) -> mtf.Tensor:
    """Logits, for inference: [rows..., embd] and [vocab, embd] give [rows..., vocab]."""
    vocab, embd = table.shape
    result = Output([*x.shape[:-1], vocab], tf.float32, summed=[embd])
    return Fused(_project, [x, table], [result], native=Native(native_against_rows)).outputs[0]
