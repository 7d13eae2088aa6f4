"""Frozen matrices, perhaps quantized, held in the order in which the kernels read fastest."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gptmesh.kernels import packing, rounding
from gptmesh.kernels.operation import Kernels
from gptmesh.mesh.regions import Region
from gptmesh.runtime import tf


@dataclasses.dataclass(frozen=True)
class Packing:
    """How one weight is held: as a matrix with a row for each output, or for each id of a table."""

    dtype: str  # As in the key `weight_dtype`.
    row_axes: int
    transposed: bool  # Whether the rows are the weight's last axes, and not its first.

    def sides(self, shape: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Splits a shape into the entries of the matrix's rows and those of its columns."""
        cut = len(shape) - self.row_axes if self.transposed else self.row_axes
        first, last = tuple(shape[:cut]), tuple(shape[cut:])
        return (last, first) if self.transposed else (first, last)

    def pack(self, value: np.ndarray) -> np.ndarray:
        matrix = self.as_matrix(value)
        if self.dtype == "auto":
            return packing.pack(matrix, "bfloat16" if packing.fits_bfloat16(matrix) else "float32")
        return packing.pack(matrix, self.dtype)

    def unpack(self, packed: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        return self.from_matrix(packing.unpack(packed, *map(math.prod, self.sides(shape))), shape)

    def from_matrix(self, matrix: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        """Drops any columns that only fill a block."""
        matrix = matrix[:, : math.prod(self.sides(shape)[1])]
        return (matrix.T if self.transposed else matrix).reshape(shape)

    def read_rounded(
        self, read: Callable[[Region], np.ndarray], region: Region, shape: Sequence[int]
    ) -> np.ndarray:
        """A region of the rounded weight. Whole rows are rounded, so no layout changes it."""
        if self.dtype in ("auto", "float32"):
            return read(region)
        whole_rows, own = self._whole_rows(region, shape)
        value = read(whole_rows)
        return self.unpack(self.pack(value), value.shape)[own]

    def read_int8(
        self, read: Callable[[Region], np.ndarray], region: Region, shape: Sequence[int]
    ) -> list[np.ndarray]:
        """The two factors of `read_rounded`: the int8 values, and the scale of each."""
        whole_rows, own = self._whole_rows(region, shape)
        value = read(whole_rows)
        values, scales = rounding.to_integers(self.as_matrix(value), self.dtype)
        factors = values.reshape(len(values), -1), np.repeat(scales, values.shape[2], 1)
        return [self.from_matrix(x, value.shape)[own] for x in factors]

    def _whole_rows(self, region: Region, shape: Sequence[int]) -> tuple[Region, Region]:
        """The rows that a region touches, and where it lies within them."""
        rows = self.sides(range(len(shape)))[0]
        return (
            tuple(x if i in rows else slice(0, shape[i]) for i, x in enumerate(region)),
            tuple(slice(None) if i in rows else x for i, x in enumerate(region)),
        )

    def pack_rounded(self, value: np.ndarray) -> np.ndarray:
        """Packs what `read_rounded` gave: in float32, if the layout cuts through its blocks."""
        packed = self.pack(value)
        if np.array_equal(self.unpack(packed, value.shape), value):
            return packed
        return packing.pack(self.as_matrix(value), "float32")

    def as_matrix(self, value: np.ndarray) -> np.ndarray:
        rows, columns = map(math.prod, self.sides(value.shape))
        return value.reshape(columns, rows).T if self.transposed else value.reshape(rows, columns)


def shared_run(dtype: str, own: Sequence[int], whole: Sequence[int]) -> int:
    """How many values in a row of a slice surely share a scale. These are the columns' shapes."""
    block = rounding.INTEGER_TYPES[dtype].block
    cut = [axis for axis, size in enumerate(own) if size != whole[axis]]
    if not cut:
        return block
    # A slice's values lie in runs, which begin at multiples of their length within each band.
    band = math.prod(whole[cut[-1] :]) if cut[-1] else 0
    return math.gcd(block, math.prod(own[cut[-1] :]), band)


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
        rows, columns = map(math.prod, self.packing.sides(self.shape))
        return {"n_matrix_rows": rows, "n_matrix_columns": columns}

    def as_stored(self, dtype: tf.DType = tf.float32) -> tf.Tensor:
        """The plain matrix [rows, columns]."""
        result = dtype, list(self.settings.values())
        return self.kernels.run("unpack", {"matrix": self.data}, [result], **self.settings)[0]

    def __getitem__(self, ids: slice) -> "Packed":
        """Some rows of a table, from the start of a panel."""
        rows = range(self.shape[0])[ids]
        assert not self.packing.transposed and rows.start % packing.PANEL == 0
        data = self.data[rows.start // packing.PANEL : -(-rows.stop // packing.PANEL)]
        shape = tf.TensorShape([len(rows), *self.shape[1:]])
        return dataclasses.replace(self, data=data, shape=shape)

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        matrix = self.as_stored()
        return tf.reshape(tf.transpose(matrix) if self.packing.transposed else matrix, self.shape)


def matrix_input(
    name: str, matrix: tf.Tensor | Packed, row_axes: int
) -> tuple[dict[str, tf.Tensor], dict[str, int]]:
    """The input and the settings that a kernel's `matrix_input` reads."""
    if isinstance(matrix, Packed):
        return {name: matrix.data}, matrix.settings
    return {name: matrix}, {"row_axes": row_axes}
