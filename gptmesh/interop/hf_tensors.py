"""Where a family keeps each of our weights. Import and export share this."""

import collections
import dataclasses
import itertools
import math
import re
from typing import Any, NamedTuple

import numpy as np

from gptmesh.config import Config
from gptmesh.errors import InputError
from gptmesh.families.family import Family, Parameter
from gptmesh.model.decoder import decoder_of
from gptmesh.model.layers.base import Shape, Weight
from gptmesh.model.layers.linear import Matrix

_ROLES = {"kernel": "weight", "g": "weight", "bias": "bias", "b": "bias", "taps": "weight"}


class Part(NamedTuple):
    """One of our weights, or one expert's matrix in it, with its heads flattened."""

    weight: str
    shape: Shape
    expert: int | None = None


@dataclasses.dataclass(frozen=True)
class HfTensor:
    """One of their tensors: `parts` side by side on the last axis, within each of `groups`."""

    parts: tuple[Part, ...]
    transposed: bool = False
    groups: int = 1
    is_filter: bool = False  # A convolution's: [channels, 1, taps].

    @property
    def shape(self) -> Shape:
        joined = (*self.parts[0].shape[:-1], sum(part.shape[-1] for part in self.parts))
        if self.is_filter:
            return joined[1], 1, joined[0]
        return joined[::-1] if self.transposed else joined

    def join(self, arrays: list[np.ndarray]) -> np.ndarray:
        rows = self.parts[0].shape[:-1]
        grouped = [array.reshape(*rows, self.groups, -1) for array in arrays]
        joined = np.concatenate(grouped, -1) if len(grouped) > 1 else grouped[0]
        joined = joined.reshape(*rows, -1).T if self.transposed else joined.reshape(*rows, -1)
        return joined[:, None] if self.is_filter else joined

    def take(self, part: Part, tensor: np.ndarray) -> np.ndarray:
        tensor = tensor[:, 0] if self.is_filter else tensor
        joined = tensor.T if self.transposed else tensor
        if len(self.parts) == 1:
            return joined
        splits = list(itertools.accumulate(x.shape[-1] // self.groups for x in self.parts))
        pieces = np.split(joined.reshape(*part.shape[:-1], self.groups, -1), splits, -1)
        return pieces[self.parts.index(part)].reshape(part.shape)


def hf_tensors(family: Family, theirs: Config) -> dict[str, HfTensor]:
    """The tensors of a model as transformers sees it, by name, the token embedding first."""
    order = {layer: index for index, layer in enumerate(family.names)}
    found = collections.defaultdict(list)
    for path, weight in decoder_of(theirs).find(Weight):
        layer, name = _their_name(family, path, theirs.source)
        experts, shape, is_matrix = _flattened(weight)
        for expert in experts:
            entry = order.get(layer), Part(path, shape, expert), is_matrix
            found[name.replace("{expert}", str(expert))].append(entry)

    def tensor(entries: list[Any]) -> HfTensor:
        parts = tuple(part for _, part, _ in sorted(entries))
        by_head = family.joins_by_head and len(parts) > 1 and "/attn/" in parts[0].weight
        return HfTensor(
            parts,
            transposed=entries[0][2] and not family.inputs_first,
            groups=theirs.n_head if by_head else 1,
            is_filter=parts[0].weight.endswith("/taps"),
        )

    return {name: tensor(entries) for name, entries in found.items()}


def is_unused(family: Family, theirs: Config, name: str) -> bool:
    """Whether transformers passes over a stored tensor. A layer may keep keys that it shares."""
    modules = (family.names.get(f"attn/{layer}") for layer in ("k", "v", "k_norm"))
    blocks = (f"{family.prefix}{family.block}.{index}" for index in theirs.kv_sources)
    of_blocks = (f"{block}.{module}." for block, module in itertools.product(blocks, modules))
    return name.startswith((*family.unused, *of_blocks))


def _their_name(family: Family, path: str, source: str) -> tuple[str, str]:
    """The key of a weight in the family's table of names, and the name of its tensor."""
    if path == "head":
        return path, f"{family.head}.weight"
    match = re.fullmatch(rf"(?:h(\d+)/)?(.+?)(?:/({'|'.join(_ROLES)}))?", path)
    assert match
    index, layer, role = match.groups()
    if layer not in family.names:
        raise InputError(
            f'{source}: the family {family.model_type} has no name for "{layer}". Add it to the '
            "family's `names`."
        )
    block = "" if index is None else f"{family.block}.{index}."
    ending = "" if isinstance(family.names[layer], Parameter) else f".{_ROLES.get(role, 'weight')}"
    return layer, f"{family.prefix}{block}{family.names[layer]}{ending}"


def _flattened(weight: Weight) -> tuple[list[int | None], Shape, bool]:
    """A weight's experts, the shape of each, and whether PyTorch has its outputs first."""
    spec, shape = weight.spec, weight.spec.shape
    experts: list[int | None] = [None]
    if shape and spec.dims[0][0] == "experts":
        experts, shape = list(range(shape[0])), shape[1:]
    if weight.name == "taps":
        return experts, (shape[0], math.prod(shape[1:])), True
    if isinstance(weight, Matrix) or spec.output_axes:
        columns = math.prod(shape[-(spec.output_axes or 1) :])
        return experts, (math.prod(shape) // columns, columns), True
    return experts, shape if spec.decays else (spec.size,), False


def value_change(family: Family, ours: Config, theirs: Config, weight: str) -> tuple[float, float]:
    """(factor, offset), such that they store `weight * factor - offset`.

    Where they scale attention scores differently, the factor on the queries makes up for it.
    """
    scaled = ("/q_norm/g",) if ours.qk_norm else ("/q/kernel", "/q/bias")
    factor = 1.0
    if weight.endswith(scaled):
        kind = ours.layer_attention[int(weight.partition("/")[0].removeprefix("h"))]
        factor = ours.score_scale_in(kind) / theirs.score_scale_in(kind)
    return factor, family.gain_offset if weight.endswith("/g") else 0.0
