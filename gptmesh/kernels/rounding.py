"""Rounding a matrix to small integers, with a scale for each block of columns in a row.

A value times its scale is exact in float32, and rounding those products again changes none of them.
A block that is not finite shows that in its scale.
"""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np


class IntegerType(NamedTuple):
    bits: int
    block: int  # How many consecutive values share a scale.
    scale_type: np.dtype[Any]  # The narrowest type that holds every scale.

    @property
    def itemsize(self) -> float:
        return self.bits / 8 + self.scale_type.itemsize / self.block

    def bytes_for(self, count: int) -> int:
        return -(-count * self.bits // 8)


INTEGER_TYPES = {
    "int8": IntegerType(8, 64, np.dtype(np.float32)),
    "int4": IntegerType(4, 32, np.dtype(ml_dtypes.bfloat16)),
}
BAND_ELEMENTS = 2**16  # Intermediate arrays of this size stay in the cache.
INT4_ERROR = 0.27  # No value moves by more than this share of the largest in its block.

_TINY = np.finfo(np.float32).tiny
# How many steps from zero the largest value of an int4 block is tried at. With 7 and 8 among them,
# a block that was rounded before is found again exactly.
_STEPS_TRIED = (6.75, 7, 7.33, 7.67, 8, 8.33, 8.67)
_FEWEST_STEPS, _MOST_STEPS = 6.6, 9.5  # So that it always becomes -7 or -8.


def to_integers(
    matrix: np.ndarray, dtype: str, scale_type: np.dtype[Any] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The int8 values [rows, blocks, block] and float32 scales [rows, blocks]. Zeros fill a row.

    `scale_type` is for another format's scales of int4, which need not keep the promises above.
    """
    kind, (rows, columns) = INTEGER_TYPES[dtype], matrix.shape
    values = np.empty((rows, -(-columns // kind.block), kind.block), np.int8)
    scales = np.empty(values.shape[:2], np.float32)
    height = max(1, BAND_ELEMENTS // columns)
    for top in range(0, rows, height):
        band = matrix[top : top + height]
        if columns % kind.block:
            band = np.pad(band, [(0, 0), (0, -columns % kind.block)])
        # Each block is a column, since NumPy is slow to reduce over a short last axis.
        blocks = np.array(band.reshape(len(band), -1, kind.block).T, np.float32, order="C")
        with np.errstate(invalid="ignore", over="ignore"):
            if dtype == "int8":
                own = _int8_scales(blocks)
            else:
                own = _int4_scales(blocks, scale_type or kind.scale_type)
            blocks /= np.where(np.abs(own) > 0, own, np.inf)
            if dtype == "int4":
                blocks.clip(-8, 7, out=blocks)
            values[top : top + height] = np.rint(blocks, out=blocks).astype(np.int8).T
        scales[top : top + height] = own.T
    return values, scales


def from_integers(values: np.ndarray, scales: np.ndarray) -> np.ndarray:
    products = values * scales
    products += 0  # Zero times a negative scale is -0, which a checkpoint's integers cannot hold.
    return products


def to_nibbles(values: np.ndarray) -> np.ndarray:
    """Two int4 to a byte: the first half of the last axis in the low bits, and the rest above."""
    half = -(-values.shape[-1] // 2)
    pairs = values[..., :half] & 15
    pairs[..., : values.shape[-1] - half] |= values[..., half:] << 4
    return pairs


def from_nibbles(pairs: np.ndarray) -> np.ndarray:
    return np.concatenate([(pairs << 4) >> 4, pairs >> 4], -1)


def _int8_scales(blocks: np.ndarray) -> np.ndarray:
    scales = np.abs(blocks).max(0) / np.float32(127)
    scales = np.where(scales < _TINY, np.float32(0), scales)
    # A scale keeps 16 bits, so multiplying it by an int8 is exact.
    rounded = ((scales.view(np.uint32) + 0x80) & 0xFFFFFF00).view(np.float32)
    return np.where(np.isfinite(scales), rounded, scales)  # A NaN's bits may carry into its sign.


def _int4_scales(blocks: np.ndarray, scale_type: np.dtype[Any]) -> np.ndarray:
    """Tries several roundings, fits a scale to each by least squares, and keeps the closest.

    The largest value gets a negative integer, since there is a -8 but no 8.
    """
    x = blocks.reshape(len(blocks), -1)
    low, high = x.min(0), x.max(0)
    largest = np.where(-low > high, low, high)
    shares, integers = x / np.where(largest == 0, np.float32(1), -largest), np.empty_like(x)
    products, squares = np.empty((2, len(_STEPS_TRIED), len(largest)), np.float32)
    for index, steps in enumerate(_STEPS_TRIED):
        np.rint(np.multiply(shares, np.float32(steps), integers), integers)
        if steps >= 7.5:
            integers.clip(-8, 7, out=integers)
        np.einsum("ij,ij->j", x, integers, out=products[index])
        np.einsum("ij,ij->j", integers, integers, out=squares[index])
    sizes = np.abs(products) / np.maximum(squares, 1)
    sizes = sizes.clip(np.abs(largest) / _MOST_STEPS, np.abs(largest) / _FEWEST_STEPS)
    sizes = np.where(sizes < _TINY, 0, sizes).astype(scale_type).astype(np.float32)
    # By how much each lowers the squared error. Float32 could not tell exact from nearly exact.
    wide = sizes.astype(np.float64)
    gains = wide * (2 * np.abs(products) - wide * squares)
    best = np.take_along_axis(sizes, gains.argmax(0)[None], 0)[0]
    return np.copysign(best, -largest).reshape(blocks.shape[1:])
