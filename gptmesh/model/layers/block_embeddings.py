"""Gemma 4's per-layer embeddings: each block is told again which token it is working on."""

from __future__ import annotations

import dataclasses
import math

from gptmesh.config import Config
from gptmesh.model.layers.base import Layer, Weight
from gptmesh.model.layers.linear import Linear, embd, output_std
from gptmesh.model.layers.norms import Norm
from gptmesh.model.lazy import Tensor, ops, tf
from gptmesh.model.scope import Scope

BLOCKS_TABLE = "wte_layers"


@dataclasses.dataclass(frozen=True)
class BlockEmbeddings(Layer):
    """The embedded tokens [batch, sequence, embd] to a [batch, sequence, width] for each block.

    Each is the token's row of a table plus a projection of its main embedding.
    """

    table: Weight
    projection: Linear
    norm: Norm

    @staticmethod
    def of(config: Config) -> BlockEmbeddings:
        assert config.n_vocab is not None
        blocks, width, std = config.n_layer, config.per_layer_embd, config.init_std
        rows = ("vocab", config.n_vocab), ("blocks", blocks * width)
        outputs = ("blocks", blocks), ("block_embd", width)
        # Gemma divides the projection by √n_embd, which a norm notices only in its epsilon.
        gain, epsilon = Weight.constant("g", outputs[1:], 1.0), config.norm_epsilon * config.n_embd
        return BlockEmbeddings(
            "",
            Weight.random(BLOCKS_TABLE, rows, std, packable=True),
            Linear.of(config, "ple_in", embd(config), outputs, std, False),
            Norm("ple_norm", gain, None, False, epsilon, "float32"),
        )

    def forward(self, x: Tensor, scope: Scope) -> list[Tensor]:
        projected, _ = self.projection(ops.cast(ops.alias(x), tf.as_dtype(scope.precision)), scope)
        width = projected.shape[-1]
        rows = ops.split_heads(ops.lookup(self.table.read(scope, x), scope.tokens.ids), width)
        both = self.norm(projected, scope) + ops.scale(rows, math.sqrt(width.size))
        return ops.unstack(ops.cast(ops.scale(both, math.sqrt(0.5)), projected.dtype))


@dataclasses.dataclass(frozen=True)
class EmbeddingGate(Layer):
    """out(activation(gate(x)) * the block's embedding): [batch, sequence, embd] to the same."""

    gate: Linear
    out: Linear
    activation: str

    @staticmethod
    def of(config: Config) -> EmbeddingGate:
        stream, hidden = embd(config), (("block_embd", config.per_layer_embd),)
        return EmbeddingGate(
            "ple",
            Linear.of(config, "ple_gate", stream, hidden, config.init_std, False),
            Linear.of(config, "ple_out", hidden, stream, output_std(config), False),
            config.meaning("activation_function"),
        )

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        gates, _ = self.gate(x, scope)
        hidden = ops.gate(scope.block_embedding, gates, [], ops.activation(self.activation))
        return ops.add_bias(*self.out(hidden, scope))
