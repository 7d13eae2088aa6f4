"""Frozen matrices, perhaps quantized, held in the order in which the kernels read fastest."""

import dataclasses
from collections.abc import Sequence

from gptmesh.kernels import packing
from gptmesh.kernels.operation import Kernels
from gptmesh.mesh.narrow import Packing
from gptmesh.runtime import tf


@dataclasses.dataclass(frozen=True, eq=False)
class Packed:
    """A slice of a packed weight. TensorFlow's operations see a float32 tensor of its `shape`."""

    data: tf.Tensor
    shape: tf.TensorShape
    packing: Packing
    kernels: Kernels
    dtype = tf.float32

    @property
    def settings(self) -> dict[str, int]:
        """What a kernel needs to tell the matrix from the zeros that fill its panels and units."""
        rows, columns = self.packing.matrix_shape(self.shape)
        return {"n_matrix_rows": rows, "n_matrix_columns": columns}

    def as_stored(self, dtype: tf.DType = tf.float32) -> tf.Tensor:
        """The plain matrix [rows, columns]."""
        if self.packing.stacked:
            return tf.concat([self.expert(i).as_stored(dtype) for i in range(self.shape[0])], 0)
        result = dtype, list(self.settings.values())
        return self.kernels.run("unpack", {"matrix": self.data}, [result], **self.settings)[0]

    def expert(self, index: tf.Tensor | int) -> "Packed":
        """One matrix of a stack."""
        # A range of the first axis is a view, where an index would copy.
        data = tf.squeeze(self.data[index : index + 1], [0])
        return Packed(data, self.shape[1:], self.packing.of_one, self.kernels)

    def __getitem__(self, ids: slice) -> "Packed":
        """Some rows of a table, from the start of a panel."""
        assert not self.packing.transposed
        rows = slice(*ids.indices(self.shape[0]))
        shape = tf.TensorShape([rows.stop - rows.start, *self.shape[1:]])
        return dataclasses.replace(self, data=packing.of_rows(self.data, rows), shape=shape)

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        return from_matrix(self.packing, self.as_stored(), self.shape)


def from_matrix(held_as: Packing, matrix: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
    """`Packing.from_matrix` in a graph."""
    rows, columns = held_as.matrix_shape(shape)
    matrix = matrix[:, :columns] if matrix.shape[1] > columns else matrix
    if held_as.stacked:
        matrix = tf.reshape(matrix, [shape[0], rows // shape[0], columns])
    return tf.reshape(tf.linalg.matrix_transpose(matrix) if held_as.transposed else matrix, shape)


def matrix_input(
    name: str, matrix: tf.Tensor | Packed, row_axes: int
) -> tuple[dict[str, tf.Tensor], dict[str, int]]:
    """The input and the settings that a kernel's `matrix_input` reads."""
    if isinstance(matrix, Packed):
        return {name: matrix.data}, matrix.settings
    return {name: matrix}, {"row_axes": row_axes}
