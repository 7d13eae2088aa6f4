"""A frozen token table with a trained change to some of its rows, or to all of them."""

import dataclasses

from gptmesh.kernels.operation import Kernels
from gptmesh.mesh.dimensions import indices
from gptmesh.mesh.fused import Dims, Fused, Native, Output
from gptmesh.mesh.packed import Packed
from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.xla import as_matrix, to_float32
from gptmesh.runtime import sizes

# The ids whose rows of a table get a gradient; None for all of them.
TrainedIds = tuple[int, ...] | None


def _within(indices: tf.Tensor, size: int) -> tuple[tf.Tensor, tf.Tensor]:
    """The indices moved into a slice of that size, and whether each lay there already."""
    nearest = tf.clip_by_value(indices, 0, size - 1)
    return nearest, tf.equal(nearest, indices)


def _columns(x: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    nearest, is_here = _within(indices, x.shape[-1])
    return tf.gather(x, nearest, axis=-1) * tf.cast(is_here, x.dtype)


def trained_columns(d_logits: tf.Tensor, trained: TrainedIds, ids: tf.Tensor) -> tf.Tensor:
    """Of [tokens, ids], those that the table's gradient is made from. Other slices' are zero."""
    return d_logits if trained is None else _columns(d_logits, tf.constant(trained) - ids[0])


def table_gradient(table: mtf.Tensor, trained: TrainedIds, summed: Dims) -> list[Output]:
    """What a loss gives for its table: nothing, if that is frozen."""
    if trained is None:
        return [Output.like(table, summed)]
    dims = [mtf.Dimension("token_rows", len(trained)), table.shape[1]]
    return [Output(dims, table.dtype, summed)] if trained else []


@dataclasses.dataclass(frozen=True, eq=False)
class ChangedTable:
    """A slice whose rows at `indices` have `change` added, without a copy of the table.

    TensorFlow's operations see the sum. Indices outside the slice belong to other devices.
    """

    base: tf.Tensor | Packed
    change: tf.Tensor
    indices: tf.Tensor
    dtype = tf.float32

    @property
    def shape(self) -> tf.TensorShape:
        return self.base.shape

    def __getitem__(self, ids: slice) -> "ChangedTable":
        return ChangedTable(self.base[ids], self.change, self.indices - ids.start)

    def _own_rows(self) -> tuple[tf.Tensor, tf.Tensor]:
        nearest, is_here = _within(self.indices, self.shape[0])
        return nearest, self.change * to_float32(is_here)[:, None]

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        indices, change = self._own_rows()
        return tf.tensor_scatter_nd_add(self.base, indices[:, None], change)

    def corrected(self, product: tf.Tensor, x: tf.Tensor, transposed: bool) -> tf.Tensor:
        """`x` times this table, or its transpose, given the product with the base alone."""
        if not transposed:
            extra = tf.matmul(to_float32(_columns(x, self.indices)), self.change)
            return product + tf.cast(extra, product.dtype)
        indices, change = self._own_rows()
        extra = tf.matmul(to_float32(as_matrix(x, 1)), change, transpose_b=True)
        cells = tf.stack(tf.meshgrid(tf.range(sizes(extra)[0]), indices, indexing="ij"), -1)
        total = tf.tensor_scatter_nd_add(
            as_matrix(product, 1), cells, tf.cast(extra, product.dtype)
        )
        return tf.reshape(total, sizes(product))


def _native_changed(
    _: Kernels | None, base: tf.Tensor, change: tf.Tensor, ids: tf.Tensor, *, trained: TrainedIds
) -> tf.Tensor | ChangedTable:
    if trained is None:
        return tf.convert_to_tensor(base) + change
    return ChangedTable(base, change, tf.constant(trained) - ids[0])


def _changed(*slices: tf.Tensor, trained: TrainedIds) -> tf.Tensor:
    return tf.convert_to_tensor(_native_changed(None, *slices, trained=trained))


def changed_table(table: mtf.Tensor, change: mtf.Tensor, trained: TrainedIds) -> mtf.Tensor:
    """[vocab, embd] with `change` added to the rows of those ids. It passes no gradient back."""
    inputs, native = [table, change, indices(table.mesh, table.shape[0])], Native(_native_changed)
    return Fused(_changed, inputs, [Output.like(table)], native=native, trained=trained).outputs[0]


def _one_hot(ids: tf.Tensor, *, among: tuple[int, ...]) -> tf.Tensor:
    return to_float32(tf.equal(ids[..., None], among))


def one_hot(ids: mtf.Tensor, among: tuple[int, ...]) -> mtf.Tensor:
    """[batch, sequence, token_rows]: all zeros for an id that is not among those."""
    result = Output([*ids.shape, mtf.Dimension("token_rows", len(among))], tf.float32)
    return Fused(_one_hot, [ids], [result], among=among).outputs[0]
