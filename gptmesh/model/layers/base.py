"""What every layer is: a node of a tree whose leaves are weights."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from gptmesh.model.lazy import Tensor
from gptmesh.model.scope import Scope, State

Shape = tuple[int, ...]
NamedShape = tuple[tuple[str, int], ...]
# A dimension of state with an entry for each position. The decoding engine chooses its size.
CACHED = ("cached_positions", 1)
L = TypeVar("L", bound="Layer")


@dataclasses.dataclass(frozen=True)
class Layer:
    """Its sublayers are its fields, in the order in which their weights are stored.

    The names on the way down to a weight, joined by slashes, are its name in a checkpoint. An empty
    name adds nothing to that path.
    """

    name: str

    def __call__(self, x: Any, scope: Scope) -> Any:
        return self.forward(x, scope / self.name)

    def forward(self, x: Any, scope: Scope) -> Any:
        raise NotImplementedError

    def children(self) -> Iterator[Layer]:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            items = value if isinstance(value, tuple) else (value,)
            yield from (item for item in items if isinstance(item, Layer))

    def find(self, kind: type[L], above: str = "") -> Iterator[tuple[str, L]]:
        """Each layer of a kind in this tree, with its path."""
        path = "/".join(filter(None, (above, self.name)))
        if isinstance(self, kind):
            yield path, self
        for child in self.children():
            yield from child.find(kind, path)

    def map(self: L, change: Callable[[Any], Any]) -> L:
        """The tree with each layer changed, from the leaves up."""

        def mapped(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(mapped, value))
            return value.map(change) if isinstance(value, Layer) else value

        values = {f.name: mapped(getattr(self, f.name)) for f in dataclasses.fields(self)}
        return change(type(self)(**values))


class StateSpec(NamedTuple):
    """One tensor of a layer's state. It has a first dimension, `batch`, before these."""

    dims: NamedShape
    dtype: str | None = None  # The activations' type, if None.
    cleared_by_step: bool = False  # `step` reads it as zeros at position 0, which spares a pass.


@dataclasses.dataclass(frozen=True)
class StatefulLayer(Layer):
    """A layer that looks at earlier tokens. In decoding it remembers them in a state of its own.

    `forward` reads whole rows, and must keep `scope.tokens.documents` apart. `prefill` and `step`
    go on from a state, and give the same output with the new state.
    """

    def __call__(self, x: Any, scope: Scope) -> Any:
        scope = scope / self.name
        if scope.states is None:
            return self.forward(x, scope)
        key = scope.layer, scope.prefix.rstrip("/")
        read = self.step if scope.tokens.lengths is None else self.prefill
        y, scope.states[key] = read(x, scope.states[key], scope)
        return y

    def init_state(self) -> list[StateSpec]:
        """Its state's tensors. Before a row's first token, those without `CACHED` are zeros."""
        raise NotImplementedError

    def prefill(self, x: Any, state: State, scope: Scope) -> tuple[Any, State]:
        """Reads `scope.tokens.lengths` more tokens of each row. Padding may follow them."""
        raise NotImplementedError

    def step(self, x: Any, state: State, scope: Scope) -> tuple[Any, State]:
        """Reads one more token of each row, at the row's own position."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class WeightSpec:
    """A weight's named dimensions, and the normal distribution that it starts from."""

    dims: NamedShape
    mean: float = 0.0
    std: float = 0.0
    decays: bool = False
    trainable: bool = True
    # Above 0 for a block's matrix: how many of its last axes are outputs. The axes before them are
    # inputs, but for a first one named `experts`, which stacks several matrices.
    output_axes: int = 0
    packable: bool = False  # `weight_dtype` applies to it, when it is not being trained.

    @property
    def shape(self) -> Shape:
        return tuple(size for _, size in self.dims)

    @property
    def is_only_multiplied(self) -> bool:
        """Whether it is a block's matrix that is always rounded to `precision` before its use."""
        return self.output_axes > 0 and self.packable

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True)
class Weight(Layer):
    spec: WeightSpec

    @staticmethod
    def constant(name: str, dims: NamedShape, value: float = 0.0) -> Weight:
        """A gain or a bias, which does not decay."""
        return Weight(name, WeightSpec(dims, mean=value))

    @staticmethod
    def random(name: str, dims: NamedShape, std: float, **options: Any) -> Weight:
        return Weight(name, WeightSpec(dims, std=std, decays=True, **options))

    def read(self, scope: Scope, after: Tensor) -> Tensor:
        """Its value. Where weights are fetched layer by layer, that waits until `after` exists."""
        return scope.weight(self.name, after)
