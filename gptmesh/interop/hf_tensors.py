"""Where a family keeps each of our weights. Import and export share this."""

import collections
import dataclasses
import itertools
import math
import re
from typing import NamedTuple

import numpy as np

from gptmesh.config import Config
from gptmesh.errors import InputError
from gptmesh.families.family import Family
from gptmesh.model.decoder import decoder_of
from gptmesh.model.layers.base import Shape, Weight
from gptmesh.model.layers.linear import Matrix

_ROLES = {"kernel": "weight", "g": "weight", "bias": "bias", "b": "bias"}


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

    @property
    def shape(self) -> Shape:
        joined = (*self.parts[0].shape[:-1], sum(part.shape[-1] for part in self.parts))
        return joined[::-1] if self.transposed else joined

    def join(self, arrays: list[np.ndarray]) -> np.ndarray:
        rows = self.parts[0].shape[:-1]
        grouped = [array.reshape(*rows, self.groups, -1) for array in arrays]
        joined = np.concatenate(grouped, -1) if len(grouped) > 1 else grouped[0]
        return joined.reshape(*rows, -1).T if self.transposed else joined.reshape(*rows, -1)

    def take(self, part: Part, tensor: np.ndarray) -> np.ndarray:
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
    return {
        name: HfTensor(
            tuple(part for _, part, _ in sorted(entries)),
            transposed=entries[0][2] and not family.inputs_first,
            groups=theirs.n_head if family.joins_by_head and len(entries) > 1 else 1,
        )
        for name, entries in found.items()
    }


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
    return layer, f"{family.prefix}{block}{family.names[layer]}.{_ROLES.get(role, 'weight')}"


def _flattened(weight: Weight) -> tuple[list[int | None], Shape, bool]:
    """A weight's experts, the shape of each, and whether tokens are multiplied by it."""
    spec, shape = weight.spec, weight.spec.shape
    experts: list[int | None] = [None]
    if shape and spec.dims[0][0] == "experts":
        experts, shape = list(range(shape[0])), shape[1:]
    if isinstance(weight, Matrix) or spec.output_axes:
        columns = math.prod(shape[-(spec.output_axes or 1) :])
        return experts, (math.prod(shape) // columns, columns), True
    return experts, shape if spec.decays else (spec.size,), False


def value_change(family: Family, ours: Config, theirs: Config, weight: str) -> tuple[float, float]:
    """(factor, offset), such that they store `weight * factor - offset`.

    Where they scale attention scores differently, the factor on the queries makes up for it.
    """
    scaled = ("/q_norm/g",) if ours.qk_norm else ("/q/kernel", "/q/bias")
    factor = ours.score_scale / theirs.score_scale if weight.endswith(scaled) else 1.0
    return factor, family.gain_offset if weight.endswith("/g") else 0.0
