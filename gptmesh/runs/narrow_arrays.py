"""Lossless storage of float32 arrays in the narrowest type that holds them."""

import math
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from gptmesh.config import Config
from gptmesh.kernels.rounding import (
    INTEGER_TYPES,
    IntegerType,
    from_integers,
    from_nibbles,
    to_nibbles,
)
from gptmesh.mesh.regions import Region, shape_of
from gptmesh.model.weights import packing_of, weight_specs

Encoding = Mapping[str, Any]  # A piece's entry in a manifest. Float32 needs none.

_FLOAT = np.dtype("<f4")
_FLOATS = {"float32": _FLOAT, "bfloat16": np.dtype(ml_dtypes.bfloat16), "float16": np.dtype("<f2")}
_UNUSED_BITS = {"bfloat16": 16, "float16": 13}  # Low bits of a float32 that must be zero.


def integer_encodings(config: Config) -> dict[str, Encoding]:
    """For each weight that training rounds to integers: the axes along which its blocks run."""
    encodings: dict[str, Encoding] = {}
    for name, spec in weight_specs(config).items() if config.rounds_weights else ():
        packing = packing_of(config, spec)
        if packing and (kind := INTEGER_TYPES.get(packing.dtype)):
            axes = packing.sides(range(len(spec.shape)))[1]
            blocks = {"length": kind.block, "axis": axes[0], "of": [spec.shape[i] for i in axes]}
            encodings[name] = {"dtype": packing.dtype, "blocks": blocks}
    return encodings


def encode(
    value: np.ndarray, region: Region, integers: Encoding | None
) -> tuple[memoryview, Encoding]:
    """`value` is that `region` of an array, which `integers` may be able to hold."""
    flat = np.ravel(value.astype(_FLOAT, copy=False))
    if integers and flat.size:
        content = _as_integers(flat, INTEGER_TYPES[integers["dtype"]], *_blocks(integers, region))
        if _same_bits(decode(content, region, integers), flat):
            return memoryview(content), integers
    used_bits = int(np.bitwise_or.reduce(flat.view("<u4")))
    for name, count in _UNUSED_BITS.items():
        if not used_bits % 2**count:
            with np.errstate(over="ignore"):
                narrow = flat.astype(_FLOATS[name])
            if _same_bits(narrow, flat):
                return narrow.view(np.uint16).data, {"dtype": name}
    return flat.data, {}


def encoded_size(region: Region, encoding: Encoding) -> int:
    size, dtype = math.prod(shape_of(region)), encoding.get("dtype", "float32")
    if not (kind := INTEGER_TYPES.get(dtype)):
        return size * _FLOATS[dtype].itemsize
    (before, _, after), lengths = _blocks(encoding, region)
    return kind.bytes_for(size) + before * len(lengths) * after * kind.scale_type.itemsize


def decode(content: bytes, region: Region, encoding: Encoding) -> np.ndarray:
    """16-bit numbers stay as they are, until they are assigned to float32."""
    if not (kind := INTEGER_TYPES.get(dtype := encoding.get("dtype", "float32"))):
        return np.frombuffer(content, _FLOATS[dtype]).reshape(shape_of(region))
    shape, lengths = _blocks(encoding, region)
    steps = np.frombuffer(content, np.int8, kind.bytes_for(math.prod(shape)))
    scales = np.frombuffer(content, kind.scale_type, offset=steps.size).astype(np.float32)
    if kind.bits == 4:
        steps = from_nibbles(steps)[: math.prod(shape)]
    scales = np.repeat(scales.reshape(shape[0], -1, shape[2]), lengths, 1)
    return from_integers(steps.reshape(shape), scales).reshape(shape_of(region))


def _as_integers(
    flat: np.ndarray, kind: IntegerType, shape: tuple[int, int, int], lengths: np.ndarray
) -> bytes:
    """Each block's scale comes from the greatest common divisor of its values.

    It cannot come from the block's largest value, which a layout may have put in another slice.
    """
    values, starts = flat.reshape(shape), np.cumsum(lengths) - lengths
    highest, lowest = (x.reduceat(values, starts, 1) for x in (np.maximum, np.minimum))
    _, exponents = np.frexp(np.maximum(highest, -lowest))
    exponents -= 24  # The bits of a float32's significand.
    multiples = np.ldexp(values, np.repeat(-exponents, lengths, 1)).astype(np.int32)
    divisors = np.maximum(np.abs(np.gcd.reduceat(multiples, starts, 1)), 1)
    if kind.bits == 4:
        divisors = _bfloat16_divisors(divisors)
        divisors *= np.where(highest > -lowest, -1, 1)  # There is a -8, but no 8.
    steps = (multiples // np.repeat(divisors, lengths, 1)).astype(np.int8)
    scales = np.ldexp(divisors.astype(_FLOAT), exponents).astype(kind.scale_type)
    return (to_nibbles(steps.ravel()) if kind.bits == 4 else steps).tobytes() + scales.tobytes()


def _bfloat16_divisors(divisors: np.ndarray) -> np.ndarray:
    """Takes out any factor that a block's integers share, if a divisor would need over 8 bits."""
    odd_parts, found = divisors // (divisors & -divisors), divisors
    for factor in (7, 5, 3, 1):  # The smallest that will do, so that the integers stay in range.
        will_do = (odd_parts % factor == 0) & (odd_parts < 256 * factor)
        found = np.where(will_do, divisors // factor, found)
    return found


def _blocks(encoding: Encoding, region: Region) -> tuple[tuple[int, int, int], np.ndarray]:
    """The region's shape with the blocks' axes joined in the middle, and its part of each block."""
    blocks, shape = encoding["blocks"], shape_of(region)
    axes = slice(blocks["axis"], blocks["axis"] + len(blocks["of"]))
    indices = np.arange(math.prod(blocks["of"])).reshape(blocks["of"])[region[axes]]
    _, lengths = np.unique(indices // blocks["length"], return_counts=True)
    return (math.prod(shape[: axes.start]), indices.size, math.prod(shape[axes.stop :])), lengths


def _same_bits(found: np.ndarray, flat: np.ndarray) -> bool:
    return np.array_equal(np.ravel(found.astype(_FLOAT, copy=False)).view("<u4"), flat.view("<u4"))
