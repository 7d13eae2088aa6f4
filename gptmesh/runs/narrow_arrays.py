"""Lossless storage of float32 arrays in the narrowest type that holds them."""

import math
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from gptmesh.config import Config
from gptmesh.kernels.rounding import INTEGER_TYPES
from gptmesh.mesh.regions import Region
from gptmesh.model.weights import weight_specs

Encoding = Mapping[str, Any]  # A piece's entry in a manifest. Float32 needs none.

_FLOAT = np.dtype("<f4")
_FLOATS = {"float32": _FLOAT, "bfloat16": np.dtype(ml_dtypes.bfloat16), "float16": np.dtype("<f2")}
_UNUSED_BITS = {"bfloat16": 16, "float16": 13}  # Low bits of a float32 that must be zero.


def int8_encodings(config: Config) -> dict[str, Encoding]:
    """For each weight that training rounds to int8: the axes along which its blocks run."""
    if config.weight_dtype != "int8":
        return {}
    encodings: dict[str, Encoding] = {}
    for name, spec in weight_specs(config).items():
        if spec.packable and not spec.trainable:
            axes = range(len(spec.shape))
            axes = axes[: -spec.output_axes] if spec.output_axes else axes[1:]
            length = INTEGER_TYPES["int8"].block
            blocks = {"length": length, "axis": axes[0], "of": [spec.shape[i] for i in axes]}
            encodings[name] = {"dtype": "int8", "blocks": blocks}
    return encodings


def encode(value: np.ndarray, region: Region, int8: Encoding | None) -> tuple[memoryview, Encoding]:
    """`value` is that `region` of an array, which `int8` may be able to hold."""
    flat = np.ravel(value.astype(_FLOAT, copy=False))
    if int8 and flat.size:
        content = _as_int8(flat, *_blocks(int8, region))
        if _same_bits(decode(content, region, int8), flat):
            return memoryview(content), int8
    used_bits = int(np.bitwise_or.reduce(flat.view("<u4")))
    for name, count in _UNUSED_BITS.items():
        if not used_bits % 2**count:
            with np.errstate(over="ignore"):
                narrow = flat.astype(_FLOATS[name])
            if _same_bits(narrow, flat):
                return narrow.view(np.uint16).data, {"dtype": name}
    return flat.data, {}


def encoded_size(region: Region, encoding: Encoding) -> int:
    size, dtype = math.prod(_shape(region)), encoding.get("dtype", "float32")
    if dtype != "int8":
        return size * _FLOATS[dtype].itemsize
    (before, _, after), lengths = _blocks(encoding, region)
    return size + before * len(lengths) * after * _FLOAT.itemsize


def decode(content: bytes, region: Region, encoding: Encoding) -> np.ndarray:
    """16-bit numbers stay as they are, until they are assigned to float32."""
    if (dtype := encoding.get("dtype", "float32")) != "int8":
        return np.frombuffer(content, _FLOATS[dtype]).reshape(_shape(region))
    shape, lengths = _blocks(encoding, region)
    steps = np.frombuffer(content, np.int8, math.prod(shape)).reshape(shape)
    scales = np.frombuffer(content, _FLOAT, offset=steps.size).reshape(shape[0], -1, shape[2])
    values = np.repeat(scales, lengths, 1)
    values *= steps
    return values.reshape(_shape(region))


def _as_int8(flat: np.ndarray, shape: tuple[int, int, int], lengths: np.ndarray) -> bytes:
    """Each block's scale is the greatest common divisor of its values.

    It cannot come from the block's largest value, which a layout may have put in another slice.
    """
    values, starts = flat.reshape(shape), np.cumsum(lengths) - lengths
    _, exponents = np.frexp(np.maximum.reduceat(np.abs(values), starts, 1))
    exponents -= 24  # The bits of a float32's significand.
    multiples = np.ldexp(values, np.repeat(-exponents, lengths, 1)).astype(np.int32)
    divisors = np.maximum(np.abs(np.gcd.reduceat(multiples, starts, 1)), 1)
    steps = multiples // np.repeat(divisors, lengths, 1)
    scales = np.ldexp(divisors.astype(_FLOAT), exponents)
    return steps.astype(np.int8).tobytes() + scales.tobytes()


def _blocks(encoding: Encoding, region: Region) -> tuple[tuple[int, int, int], np.ndarray]:
    """The region's shape with the blocks' axes joined in the middle, and its part of each block."""
    blocks, shape = encoding["blocks"], _shape(region)
    axes = slice(blocks["axis"], blocks["axis"] + len(blocks["of"]))
    indices = np.arange(math.prod(blocks["of"])).reshape(blocks["of"])[region[axes]]
    _, lengths = np.unique(indices // blocks["length"], return_counts=True)
    return (math.prod(shape[: axes.start]), indices.size, math.prod(shape[axes.stop :])), lengths


def _shape(region: Region) -> list[int]:
    return [part.stop - part.start for part in region]


def _same_bits(found: np.ndarray, flat: np.ndarray) -> bool:
    return np.array_equal(np.ravel(found.astype(_FLOAT, copy=False)).view("<u4"), flat.view("<u4"))
