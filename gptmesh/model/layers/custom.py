"""A plug-in's MLP or norm: a TensorFlow function of each token, and the weights that it takes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from gptmesh.config import Config
from gptmesh.config.plugins import registered
from gptmesh.errors import InputError
from gptmesh.model.layers.base import Layer, Weight, WeightSpec
from gptmesh.model.lazy import Tensor, ops
from gptmesh.model.scope import Scope


class Parameter(NamedTuple):
    """A plug-in's weight: its shape, and the normal distribution that it starts from."""

    shape: Sequence[int]
    mean: float = 0.0
    std: float = 0.0


class TokenFunction(NamedTuple):
    """What a plug-in registers."""

    function: Callable[..., Any]
    weights: Callable[[Config], Mapping[str, Parameter]]


@dataclasses.dataclass(frozen=True)
class CustomLayer(Layer):
    """[batch, sequence, embd] to the same, in float32. No layout splits its weights."""

    weights: tuple[Weight, ...]
    function: Callable[..., Any]

    @staticmethod
    def of(config: Config, name: str, kind: str, chosen: str) -> CustomLayer:
        function, declare = registered(kind)[chosen]
        declared, where = declare(config), f'The plug-in\'s {kind} "{chosen}"'
        if not isinstance(declared, Mapping):
            raise InputError(f"{where}: `weights` should return a dict of gptmesh.Parameter.")
        weights = tuple(_weight(key, value, where) for key, value in declared.items())
        return CustomLayer(name, weights, function)

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        values = {weight.name: weight.read(scope, x) for weight in self.weights}
        return ops.custom_layer(self.function, x, values)


def _weight(name: str, parameter: Parameter, where: str) -> Weight:
    is_sound = (
        isinstance(name, str)
        and name.isidentifier()
        and isinstance(parameter, Parameter)
        and isinstance(parameter.shape, Sequence)
        and all(type(size) is int and size > 0 for size in parameter.shape)
        and (parameter.shape or not parameter.std)
    )
    if not is_sound:
        raise InputError(
            f"{where} has the weight {name!r}: {parameter!r}. Name it like a Python argument, and "
            "give a gptmesh.Parameter whose shape is a list of sizes (one at least, with a std)."
        )
    dims = tuple((f"{name}_axis_{axis}", size) for axis, size in enumerate(parameter.shape))
    is_matrix = len(dims) > 1
    spec = WeightSpec(dims, parameter.mean, parameter.std, is_matrix, output_axes=int(is_matrix))
    return Weight(name, spec)
