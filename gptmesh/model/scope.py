"""What a layer is given besides its input: its weights' values, and the pass that it is part of."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from gptmesh.model.lazy import Tensor, ops

# (name, the weight as it is stored, an activation to wait for) gives the weight to compute with.
Fetch = Callable[[str, Tensor, Tensor], Tensor]
State = Sequence[Tensor]  # One layer's.
StateKey = tuple[int, str]  # The block's number and the layer's path, since blocks may share names.


class Tokens(NamedTuple):
    """The tokens that a pass reads. In a decoding step, the sequence is of one."""

    ids: Tensor = None  # [batch, sequence]
    positions: Tensor = None  # [batch, sequence]: they count from 0 again in each packed example.
    indices: Tensor = None  # [sequence]: where each lies in its row. None in a decoding step.
    # [batch, sequence]: a token may depend only on those with its own number, which never falls
    # along a row. None if each row is one document, as always in decoding.
    documents: Tensor = None
    lengths: Tensor = None  # [batch], in a prefill alone: how many tokens come before the padding.


@dataclasses.dataclass(frozen=True)
class Scope:
    """`scope / "attn"` is that of the layer whose weights' names go on with "attn/"."""

    weights: Mapping[str, Tensor]
    precision: str  # The type of the activations.
    fetch: Fetch | None = None
    recomputes: bool = False  # Blocks keep only their input, and run again in the backward pass.
    tokens: Tokens = Tokens()  # noqa: RUF009 (It is immutable.)
    states: dict[StateKey, State] | None = None  # In decoding. Each layer replaces its own.
    angles: Mapping[Any, Any] = dataclasses.field(default_factory=dict)  # Of each kind of RoPE.
    noise: Any = None  # Without it, there is no dropout.
    balance: Tensor = None  # In training, the weight of a sequence's load-balancing loss.
    layer: int = 0
    prefix: str = ""

    def __truediv__(self, name: str) -> "Scope":
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}/") if name else self

    @property
    def stored_weights(self) -> list[Tensor]:
        return [x for name, x in self.weights.items() if name.startswith(self.prefix)]

    def weight(self, name: str, after: Tensor) -> Tensor:
        """A weight that is not needed until `after` exists."""
        stored = self.weights[self.prefix + name]
        return self.fetch(self.prefix + name, stored, after) if self.fetch else stored

    def dropout(self, name: str, rate: float) -> "ops.Dropout":
        # With the layer's number, since blocks that share weights share their names too.
        return ops.Dropout(self.noise, f"{self.layer}/{self.prefix}{name}", rate)
