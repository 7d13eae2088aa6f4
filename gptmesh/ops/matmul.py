"""The native matmul, over tensors with any number of axes."""

from gptmesh.kernels.operation import Kernels, axes_as_settings
from gptmesh.mesh.packed import Packed, matrix_input
from gptmesh.mesh.xla import as_matrix, to_float32
from gptmesh.ops.token_rows import ChangedTable
from gptmesh.runtime import sizes, tf


def is_decoding(x: tf.Tensor) -> bool:
    """Whether these are activations [batch, sequence, ...] with a sequence of one."""
    return bool(x.shape.rank > 2 and x.shape[1] == 1)


def matmul(
    kernels: Kernels,
    a: tf.Tensor,
    b: tf.Tensor | Packed | ChangedTable,
    summed_axes: int = 1,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    dtype: tf.DType | None = None,
    bias: tf.Tensor | None = None,
    addend: tf.Tensor | None = None,
    decoding: bool = False,
) -> tf.Tensor:
    """[rows..., summed...] times [summed..., columns...], plus a bias and an addend.

    A transposed side has its two groups of axes the other way round. The result is in `dtype`, or
    else in the type of `a`. `decoding` says so of rows that do not show it.
    """
    if isinstance(b, ChangedTable):
        plain = matmul(kernels, a, b.base, transpose_b=transpose_b, dtype=dtype)
        return b.corrected(plain, a, transpose_b)
    rows = slice(summed_axes, None) if transpose_a else slice(-summed_axes)
    columns = b.shape[:-summed_axes] if transpose_b else b.shape[summed_axes:]
    row_axes = len(columns) if transpose_b else summed_axes
    transpose_b ^= isinstance(b, Packed) and b.packing.transposed
    decoding = decoding or is_decoding(a)  # It is bound by memory, so it reads weights as stored.
    if a.dtype == tf.bfloat16 and kernels.multiplies_bfloat16 and not decoding:
        left = as_matrix(a, a.shape.rank - summed_axes if transpose_a else summed_axes)
        if isinstance(b, Packed):
            right = b.as_stored(a.dtype)
        else:
            right = tf.cast(as_matrix(b, b.shape.rank - row_axes), a.dtype)
        product = tf.matmul(left, right, transpose_a, transpose_b)
        product = tf.reshape(product, [*sizes(a)[rows], *columns])
        terms = {"x": product, "bias": bias, "addend": addend}
        result = dtype or a.dtype, product.shape
        return kernels.run("add", terms, [result], row_axes=len(columns))[0]
    inputs, settings = matrix_input("b", b if isinstance(b, Packed) else to_float32(b), row_axes)
    [product] = kernels.run(
        "matmul",
        {
            "a": to_float32(a),
            "bias": bias,
            "addend": addend if addend is None else to_float32(addend),
        }
        | inputs,
        [(tf.float32, [*a.shape[rows], *columns])],
        summed_axes=summed_axes,
        transpose_a=transpose_a,
        transpose_b=transpose_b,
        int16=kernels.int16,
        decoding=decoding,
        **axes_as_settings(columns),
        **settings,
    )
    return tf.cast(product, dtype or a.dtype)
