"""The tensors of a GGUF file: their names, shapes and types, and their bytes a band at a time."""

import collections
import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from gptmesh.config import Config
from gptmesh.errors import InputError
from gptmesh.families.family import Family
from gptmesh.families.llama_cpp import NAMES, Gguf
from gptmesh.interop.hf_export import tensor_maker
from gptmesh.interop.hf_tensors import hf_tensors
from gptmesh.interop.safetensors_files import narrowed
from gptmesh.kernels.rounding import to_integers, to_nibbles
from gptmesh.model.layers.base import Shape
from gptmesh.model.weights import Weights

TYPES = {
    "float32": Type.F32,
    "bfloat16": Type.BF16,
    "float16": Type.F16,
    "q8_0": Type.Q8_0,
    "q4_0": Type.Q4_0,
}
_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"
_FOR_EVERY_BLOCK = "per_layer_model_proj.weight"  # Its rounding would reach them all.
# Matrices that llama.cpp reads only as float32, or where rounding would choose other experts.
_EXACT = tuple(f"{x}.weight" for x in ("position_embd", "ffn_gate_inp", "conv", "conv1d"))
_EXPERT = re.compile(r"(?<=_exps)\.\d+")


class GgufTensor(NamedTuple):
    shape: Shape
    bands: Callable[[], Iterable[np.ndarray]]  # Its rows in order, a bounded number at a time.

    @staticmethod
    def of(values: np.ndarray) -> "GgufTensor":
        return GgufTensor(values.shape, lambda: [values])


def gguf_tensors(
    config: Config, weights: Weights, family: Family, support: Gguf, theirs: Config
) -> dict[str, GgufTensor]:
    """`theirs` is the model as llama.cpp computes it. Nothing is read until it is asked for."""
    layout = dataclasses.replace(
        family,
        names=NAMES | dict(support.names),
        prefix="",
        block="blk",
        head="output",
        inputs_first=False,
        joins_by_head=support.joins_by_head,
        gain_offset=0.0,
    )
    tensors, make = hf_tensors(layout, theirs), tensor_maker(config, weights, layout, theirs)
    # A convolution's is [channels, taps] here.
    shapes = {name: x.shape[::2] if x.is_filter else x.shape for name, x in tensors.items()}

    def bands(names: list[str]) -> Iterator[np.ndarray]:
        for name in names:
            for band in make(name):
                values = band.reshape(-1, *shapes[name][1:])
                yield support.change(theirs, re.sub(r"^blk\.\d+\.", "", name), values)

    stacks = collections.defaultdict(list)  # All of a layer's experts lie in one tensor.
    for name in tensors:
        stacks[_EXPERT.sub("", name)].append(name)
    found = {}
    for name, names in stacks.items():
        experts = () if name in tensors else (len(names),)
        shape = *experts, *shapes[names[0]]
        found[name] = GgufTensor(shape, functools.partial(bands, names))
    if support.needs_head:
        found.setdefault(_HEAD, found[_EMBEDDING])
    return found


def dtype_of(name: str, shape: Shape, dtype: str) -> str:
    """Vectors stay exact, what embeds tokens keeps 8 bits, and a row must be whole blocks."""
    if len(shape) == 1 or name.endswith(_EXACT):
        return "float32"
    if dtype == "q4_0" and (name in (_HEAD, _FOR_EVERY_BLOCK) or name.endswith(_EMBEDDING)):
        dtype = "q8_0"
    return "float16" if shape[-1] % gguf.GGML_QUANT_SIZES[TYPES[dtype]][0] else dtype


def encoded(name: str, values: np.ndarray, dtype: str) -> np.ndarray:
    """A row-major array with the bytes that the file holds."""
    if dtype == "q4_0":
        return _as_q4_0(name, values)
    if dtype == "q8_0":
        return gguf.quantize(np.ascontiguousarray(values), Type.Q8_0)
    return narrowed(name, values, dtype)


def _as_q4_0(name: str, matrix: np.ndarray) -> np.ndarray:
    """Its blocks are those of `weight_dtype` int4, whose search is closer than llama.cpp's rule."""
    values, scales = to_integers(matrix, "int4", np.dtype(np.float16))
    if not np.isfinite(scales).all():
        raise InputError(
            f'"{name}" holds {np.abs(matrix).max():.3g}, which is too large for q4_0. '
            "Export it as bfloat16 or float32."
        )
    parts = scales.astype("<f2")[..., None], to_nibbles(values + 8)
    return np.concatenate([x.view(np.uint8) for x in parts], -1).reshape(len(matrix), -1)
