"""What a layer is given besides its input: its weights' values, and the pass that it is part of."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from gptmesh.model.lazy import Tensor, ops

# (name, the weight as it is stored, an activation to wait for) gives the weight to compute with.
Fetch = Callable[[str, Tensor, Tensor], Tensor]
# (a layer, the stream, the names of its weights) runs `mesh/layer_loop.py` over their stacks.
Repeat = Callable[[Any, Tensor, Sequence[str]], Tensor]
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
    # [batch, sequence]: the highest number in `documents` that may attend to each token, where
    # documents share their beginnings as a tree in depth-first order. None if that is its own.
    last_readers: Tensor = None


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
    # The keys and values that later blocks reuse, by the number of the block that made them.
    shared: dict[int, Sequence[Tensor]] = dataclasses.field(default_factory=dict)
    block_embedding: Tensor = None  # With `per_layer_embd`, the tokens' own for this block.
    noise: Any = None  # Without it, there is no dropout.
    balance: Tensor = None  # In training, the weight of a sequence's load-balancing loss.
    repeat: Repeat | None = None  # Without it, every block is built by itself.
    chunks: Sequence[range] = ()  # In a pipeline: the numbers of the first stage's blocks.
    layer: int = 0
    twins: tuple[tuple[int, str], ...] = ()  # In a loop: the number and name of each pass's block.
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
        paths = [f"{self.layer}/{self.prefix}"]
        if self.twins:
            paths = [f"{n}/{block}/{self.prefix.partition('/')[2]}" for n, block in self.twins]
        return ops.Dropout(self.noise, [path + name for path in paths], rate)
