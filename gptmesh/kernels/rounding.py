"""Rounding a matrix to small integers, with a scale for each block of columns in a row.

A value times its scale is exact in float32, and rounding those products again changes none of them.
A block that is not finite shows that in its scale.
"""

from typing import NamedTuple

import ml_dtypes
import numpy as np


class IntegerType(NamedTuple):
    bits: int
    block: int  # How many consecutive values share a scale.
    scale_type: np.dtype  # The narrowest type that holds every scale.

    @property
    def itemsize(self) -> float:
        return self.bits / 8 + self.scale_type.itemsize / self.block


INTEGER_TYPES = {
    "int8": IntegerType(8, 64, np.dtype(np.float32)),
    "int4": IntegerType(4, 32, np.dtype(ml_dtypes.bfloat16)),
}
_TINY = np.finfo(np.float32).tiny


def to_integers(matrix: np.ndarray, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    """The int8 values [rows, blocks, block] and float32 scales [rows, blocks]. Zeros fill a row."""
    block = INTEGER_TYPES[dtype].block
    blocks = np.zeros((len(matrix), -(-matrix.shape[1] // block), block), np.float32)
    blocks.reshape(len(matrix), -1)[:, : matrix.shape[1]] = matrix
    with np.errstate(invalid="ignore"):
        scales = _int8_scales(blocks) if dtype == "int8" else _int4_scales(blocks)
        blocks /= np.where(np.abs(scales) > 0, scales, np.inf)[..., None]
        if dtype == "int4":
            np.clip(blocks, -8, 7, out=blocks)
        return np.rint(blocks, out=blocks).astype(np.int8), scales


def _int8_scales(blocks: np.ndarray) -> np.ndarray:
    scales = np.abs(blocks).max(-1) / np.float32(127)
    scales = np.where(scales < _TINY, np.float32(0), scales)
    # A scale keeps 16 bits, so multiplying it by an int8 is exact.
    return ((scales.view(np.uint32) + 0x80) & 0xFFFFFF00).view(np.float32)


def _int4_scales(blocks: np.ndarray) -> np.ndarray:
    """The value of largest size becomes -8, which has no positive counterpart."""
    low, high = blocks.min(-1), blocks.max(-1)
    scales = np.where(-low > high, low, high) / np.float32(-8)
    scales = np.where(np.abs(scales) < _TINY, np.float32(0), scales)
    return scales.astype(ml_dtypes.bfloat16).astype(np.float32)
