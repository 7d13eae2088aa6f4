"""How a frozen weight is seen as a matrix, and rounded and packed in bands. Needs no TensorFlow."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from gptmesh.cluster.machine import usable_cores
from gptmesh.kernels import packing, rounding
from gptmesh.mesh.regions import Region, in_bands, shape_of, within

Read = Callable[[Region], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Packing:
    """How one weight is held: as a matrix with a row for each output, or for each id of a table."""

    dtype: str  # As in the key `weight_dtype`.
    row_axes: int
    transposed: bool  # Whether the rows are the weight's last axes, and not its first.
    stacked: bool = False  # Whether the first axis counts experts. Each is packed on its own.

    def sides(self, shape: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Splits a shape into the entries of the matrix's rows and those of its columns."""
        if not self.transposed:
            return tuple(shape[: self.row_axes]), tuple(shape[self.row_axes :])
        first, cut = int(self.stacked), len(shape) - self.row_axes
        return (*shape[:first], *shape[cut:]), tuple(shape[first:cut])

    @property
    def of_one(self) -> "Packing":
        """That of one matrix in a stack."""
        return dataclasses.replace(self, stacked=False)

    def as_matrix(self, value: np.ndarray) -> np.ndarray:
        rows, columns = self.sides(range(value.ndim))
        return value.transpose(rows + columns).reshape(self.matrix_shape(value.shape))

    def from_matrix(self, matrix: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        """Drops any columns that only fill a block."""
        rows, columns = self.sides(shape)
        value = matrix[:, : math.prod(columns)].reshape(rows + columns)
        row_axes, column_axes = self.sides(range(len(shape)))
        return value.transpose(np.argsort(row_axes + column_axes))

    def bands(self, shape: Sequence[int]) -> list[Region]:
        """Parts of an array that are rounded and packed apart."""
        return in_bands(tuple(slice(0, size) for size in shape), aligned=not self.stacked)

    def pack(self, value: np.ndarray) -> np.ndarray:
        return self.pack_bands(value.__getitem__, value.shape)

    def pack_bands(self, read: Read, shape: Sequence[int]) -> np.ndarray:
        """Packs an array of that shape, and holds only one band of it in float32."""
        bands, threads = self.bands(shape), usable_cores()

        def empty(dtype: str) -> np.ndarray:
            size = self.of_one.matrix_shape(shape[self.stacked :])
            return np.empty((*shape[: self.stacked], *packing.packed_shape(*size, dtype)), np.uint8)

        def fill(packed: np.ndarray, band: Region, value: np.ndarray) -> None:
            for own, part in self._matrices(value, packed, band):
                part[...] = packing.pack(
                    self.of_one.as_matrix(own), packing.dtype_of(part), threads
                )

        may_widen = self.dtype == "auto"
        packed = empty("bfloat16" if may_widen else self.dtype)
        for index, band in enumerate(bands):
            value = read(band)
            if may_widen and not packing.fits_bfloat16(value):
                may_widen, narrow, packed = False, packed, empty("float32")
                for done in bands[:index]:
                    fill(packed, done, self.unpack(narrow, done))
            fill(packed, band, value)
        return packed

    def unpack(self, packed: np.ndarray, band: Region) -> np.ndarray:
        """One of `bands`, or the whole array."""
        value, one = np.empty(shape_of(band), np.float32), self.of_one
        for own, part in self._matrices(value, packed, band):
            own[...] = one.from_matrix(
                packing.unpack(part, *one.matrix_shape(own.shape)), own.shape
            )
        return value

    def read_rounded(self, read: Read, region: Region, shape: Sequence[int]) -> np.ndarray:
        """A region of the rounded weight. Whole blocks are rounded, so no layout changes it."""
        if self.dtype in ("auto", "float32"):
            return read(region)
        if self.dtype == "bfloat16":
            return read(region).astype(ml_dtypes.bfloat16).astype(np.float32)
        return rounding.from_integers(*self.read_integers(read, region, shape))

    def read_integers(self, read: Read, region: Region, shape: Sequence[int]) -> list[np.ndarray]:
        """The two factors of `read_rounded`: the integers, and the scale of each."""
        block, wider = rounding.INTEGER_TYPES[self.dtype].block, list(region)
        first, *others = self.sides(range(len(shape)))[1]
        start, stop = region[first].start, region[first].stop
        wider[first] = slice(start - start % block, min(stop + -stop % block, shape[first]))
        for axis in others:
            wider[axis] = slice(0, shape[axis])
        value = read(tuple(wider))
        values, scales = rounding.to_integers(self.as_matrix(value), self.dtype)
        factors = values.reshape(len(values), -1), np.repeat(scales, block, 1)
        return [self.from_matrix(x, value.shape)[within(region, tuple(wider))] for x in factors]

    def cuts_blocks(self, own: Sequence[int], whole: Sequence[int]) -> bool:
        """Whether a slice of the shape `own` may hold only a part of a block."""
        kind = rounding.INTEGER_TYPES.get(self.dtype)
        return kind is not None and self.shared_run(own, whole) < kind.block

    def shared_run(self, own: Sequence[int], whole: Sequence[int]) -> int:
        """How many values in a row of a slice of the shape `own` surely share a scale."""
        block = rounding.INTEGER_TYPES[self.dtype].block
        own, whole = self.sides(own)[1], self.sides(whole)[1]
        cut = [axis for axis, size in enumerate(own) if size != whole[axis]]
        if not cut:
            return block
        # A slice's values lie in runs, which begin at multiples of their length within each period.
        period = math.prod(whole[cut[-1] :]) if cut[-1] else 0
        return math.gcd(block, math.prod(own[cut[-1] :]), period)

    def matrix_shape(self, shape: Sequence[int]) -> tuple[int, int]:
        rows, columns = self.sides(shape)
        return math.prod(rows), math.prod(columns)

    def _matrices(
        self, value: np.ndarray, packed: np.ndarray, band: Region
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Views of each matrix in a band's value, and of its place in the packed array."""
        if self.stacked:
            return list(zip(value, packed[band[0]], strict=True))
        along, per_index = band[0], math.prod(self.sides(value.shape)[self.transposed][1:])
        span = slice(along.start * per_index, along.stop * per_index)
        return [(value, (packing.of_columns if self.transposed else packing.of_rows)(packed, span))]
