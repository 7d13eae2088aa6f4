"""Matrices as the kernels read them (see c/matrix.h): bytes [panels, units, bytes in a unit].

A panel is 16 consecutive rows, and a unit some consecutive columns of them. Zeros fill both.

A unit of float32 is [2 columns][16 rows]. Any other holds the scales of its 16 rows, if it has
any, and then 16-bit words [groups][16 rows][2]. A word holds 16 / bits fields, from its lowest
bits up. Field f of word j in group g is column g * (32 / bits) + 2 * f + j of the unit.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ml_dtypes
import numpy as np

from gptmesh.kernels.rounding import BAND_ELEMENTS, INTEGER_TYPES, from_integers, to_integers

PANEL = 16
BYTES_PER_ELEMENT = {"float32": 4, "bfloat16": 2} | {
    name: kind.itemsize for name, kind in INTEGER_TYPES.items()
}
_UNIT_COLUMNS = {"float32": 2, "bfloat16": 2} | {
    name: kind.block for name, kind in INTEGER_TYPES.items()
}
_UNIT_BYTES = {name: int(PANEL * n * BYTES_PER_ELEMENT[name]) for name, n in _UNIT_COLUMNS.items()}
_DTYPES = {size: name for name, size in _UNIT_BYTES.items()}
_MOST_THREADS = 4  # NumPy calls this short leave more threads waiting for the interpreter.


def packed_shape(rows: int, columns: int, dtype: str) -> tuple[int, int, int]:
    return -(-rows // PANEL), -(-columns // _UNIT_COLUMNS[dtype]), _UNIT_BYTES[dtype]


def pack(matrix: np.ndarray, dtype: str, threads: int = 1) -> np.ndarray:
    """Rounds a float32 matrix to `dtype`. Packing what `unpack` gives changes no value."""
    rows, columns = matrix.shape
    packed = np.empty(packed_shape(rows, columns, dtype), np.uint8)

    def fill(band: slice) -> None:
        _pack_band(matrix[band.start * PANEL : band.stop * PANEL], dtype, packed[band])

    bands = _bands(packed)
    with ThreadPoolExecutor(threads := min(threads, len(bands), _MOST_THREADS)) as pool:
        list((pool.map if threads > 1 else map)(fill, bands))
    return packed


def unpack(packed: np.ndarray, rows: int, columns: int) -> np.ndarray:
    panels, units, _ = packed.shape
    matrix = np.empty((panels, PANEL, units, _UNIT_COLUMNS[dtype_of(packed)]), np.float32)
    for band in _bands(packed):
        matrix[band] = _unpack_band(packed[band])
    return matrix.reshape(panels * PANEL, -1)[:rows, :columns]


def of_rows(packed: Any, rows: slice) -> Any:
    """The part of a packed array or tensor that holds these rows. They must begin a panel."""
    assert rows.start % PANEL == 0
    return packed[rows.start // PANEL : -(-rows.stop // PANEL)]


def of_columns(packed: np.ndarray, columns: slice) -> np.ndarray:
    """The part that holds these columns. They must begin a unit."""
    width = _UNIT_COLUMNS[dtype_of(packed)]
    assert columns.start % width == 0
    return packed[:, columns.start // width : -(-columns.stop // width)]


def dtype_of(packed: np.ndarray) -> str:
    return _DTYPES[packed.shape[2]]


def fits_bfloat16(matrix: np.ndarray) -> bool:
    """Whether bfloat16 holds every element exactly."""
    return not np.bitwise_or.reduce(matrix.view(np.uint32), None) & 0xFFFF


def _bands(packed: np.ndarray) -> list[slice]:
    """Of panels."""
    height = max(1, BAND_ELEMENTS // (PANEL * packed.shape[1] * _UNIT_COLUMNS[dtype_of(packed)]))
    return [slice(top, top + height) for top in range(0, len(packed), height)]


def _pack_band(matrix: np.ndarray, dtype: str, packed: np.ndarray) -> None:
    panels, units, _ = packed.shape
    shape = panels * PANEL, units * _UNIT_COLUMNS[dtype]
    if matrix.shape != shape:
        matrix = np.pad(matrix, [(0, n - own) for n, own in zip(shape, matrix.shape, strict=True)])
    if dtype == "float32":
        columns = matrix.reshape(panels, PANEL, -1).swapaxes(1, 2)
        packed.view(np.float32).reshape(columns.shape)[...] = columns
        return
    if dtype == "bfloat16":
        words, start = matrix.astype(ml_dtypes.bfloat16, "C").view(np.uint16), 0
    else:
        kind, (values, scales) = INTEGER_TYPES[dtype], to_integers(matrix, dtype)
        start = PANEL * kind.scale_type.itemsize
        scales = scales.reshape(panels, PANEL, units).swapaxes(1, 2)
        packed[..., :start].view(kind.scale_type)[...] = scales
        words = _to_words(values, kind.bits)
    pairs = words.view(np.uint32).reshape(panels, PANEL, units, -1).transpose(0, 2, 3, 1)
    packed[..., start:].view(np.uint32).reshape(pairs.shape)[...] = pairs


def _unpack_band(packed: np.ndarray) -> np.ndarray:
    """[panels, rows, units, columns]."""
    dtype, (panels, units, _) = dtype_of(packed), packed.shape
    if dtype == "float32":
        return packed.view(np.float32).reshape(panels, units, 2, PANEL).transpose(0, 3, 1, 2)
    kind = INTEGER_TYPES.get(dtype)
    start = PANEL * kind.scale_type.itemsize if kind else 0
    pairs = packed[..., start:].view(np.uint32).reshape(panels, units, -1, PANEL)
    words = np.ascontiguousarray(pairs.transpose(0, 3, 1, 2)).view(np.uint16)
    if kind is None:
        return words.view(ml_dtypes.bfloat16)
    scales = packed[..., :start].view(kind.scale_type).astype(np.float32).swapaxes(1, 2)
    return from_integers(_from_words(words, kind.bits), scales[..., None])


def _to_words(values: np.ndarray, bits: int) -> np.ndarray:
    """Joins the fields of int8 values [..., columns], a pair of words at a time."""
    fields = (values.view(np.uint8) & (2**bits - 1)).astype(np.uint16).view(np.uint32)
    count = 16 // bits
    pairs = fields[..., ::count].copy()
    for field in range(1, count):
        pairs |= fields[..., field::count] << (field * bits)
    return pairs.view(np.uint16)


def _from_words(words: np.ndarray, bits: int) -> np.ndarray:
    count = 16 // bits
    fields = np.empty((*words.shape[:-1], words.shape[-1] // 2 * count), np.uint32)
    for field in range(count):
        at_top = (words << (16 - (field + 1) * bits)).view(np.int16)
        fields[..., field::count] = (at_top >> (16 - bits)).view(np.uint32)
    return fields.view(np.int16)
