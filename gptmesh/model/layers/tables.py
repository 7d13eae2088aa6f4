"""The token tables, and what is trained of them beside adapters."""

from __future__ import annotations

import dataclasses

from gptmesh.config import Config
from gptmesh.model.layers.base import Layer, Weight, WeightSpec
from gptmesh.model.layers.linear import embd
from gptmesh.model.lazy import Tensor, ops
from gptmesh.model.scope import Scope


@dataclasses.dataclass(frozen=True)
class TokenTable(Layer):
    """[vocab, embd]. With adapters it is frozen, and a change that starts at zero may be added."""

    weight: Weight
    change: Weight | None = None
    trained_ids: tuple[int, ...] | None = None  # None for all.

    @staticmethod
    def of(config: Config, name: str) -> TokenTable:
        assert config.n_vocab is not None
        dims = (("vocab", config.n_vocab), *embd(config))
        return TokenTable("", Weight.random(name, dims, config.init_std, packable=True))

    def beside_adapters(self, config: Config) -> TokenTable:
        ids = None if config.train_embeddings else config.lora_token_ids
        dims = self.spec.dims if ids is None else (("token_rows", len(ids)), *embd(config))
        change = Weight(f"{self.weight.name}_change", WeightSpec(dims, decays=True))
        return TokenTable("", self.weight, None if ids == () else change, ids)

    @property
    def spec(self) -> WeightSpec:
        return self.weight.spec

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        """The rows of the ids [batch, sequence]."""
        y = ops.lookup(self.weight.read(scope, x), x)
        if not self.change:
            return y
        change = self.change.read(scope, x)
        if self.trained_ids is None:
            return y + ops.lookup(change, x)
        return y + ops.dense(ops.one_hot(x, self.trained_ids), change)

    def read(self, scope: Scope, after: Tensor) -> Tensor:
        return self.read_to_train(scope, after)[0]

    def read_to_train(self, scope: Scope, after: Tensor) -> tuple[Tensor, Tensor]:
        """Its value, and the weight that the gradient of `trained_ids` belongs to."""
        table = self.weight.read(scope, after)
        if not self.change:
            return table, table
        change = self.change.read(scope, after)
        return ops.changed_table(table, change, self.trained_ids), change
