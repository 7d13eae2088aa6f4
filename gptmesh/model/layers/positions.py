"""Token embeddings, and the ways to tell tokens their positions: tables, or RoPE."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from gptmesh.config import Config
from gptmesh.config.value_types import RotaryScaling
from gptmesh.model.layers.base import Layer, Weight
from gptmesh.model.layers.linear import embd
from gptmesh.model.layers.tables import TokenTable
from gptmesh.model.lazy import Tensor, ops
from gptmesh.model.scope import Scope, Tokens


@dataclasses.dataclass(frozen=True)
class Embedding(Layer):
    """Tokens to float32 [batch, sequence, embd]."""

    table: TokenTable
    positions: Layer | None
    scale: float
    dropout: float

    @staticmethod
    def of(config: Config) -> Embedding:
        kind = AxialPositions if config.axial_pos_emb else LearnedPositions
        positions = None if config.rotary_emb else kind.of(config)
        scale = math.sqrt(config.n_embd) if config.scale_embedding else 1.0
        return Embedding("", TokenTable.of(config, "wte"), positions, scale, config.embed_dropout)

    def forward(self, x: Tokens, scope: Scope) -> Tensor:
        y = ops.scale(self.table(x.ids, scope), self.scale)
        if self.positions:
            y += self.positions(x.positions, scope)
        return ops.drop(y, scope.dropout("embedding", self.dropout))


@dataclasses.dataclass(frozen=True)
class LearnedPositions(Layer):
    table: Weight

    @staticmethod
    def of(config: Config) -> LearnedPositions:
        dims = (("embed_sequence", config.n_ctx), *embd(config))
        return LearnedPositions("", Weight.random("wpe", dims, config.init_std))

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        return ops.lookup(self.table.read(scope, x), x)


@dataclasses.dataclass(frozen=True)
class AxialPositions(Layer):
    """Positions lie on a grid, and each is the mean of its row's vector and its column's."""

    rows: Weight
    columns: Weight

    @staticmethod
    def of(config: Config) -> AxialPositions:
        rows, columns = (
            Weight.random(name, (("axial", size), *embd(config)), config.init_std)
            for name, size in zip(
                ("wpe_rows", "wpe_columns"), config.axial_pos_emb or (), strict=True
            )
        )
        return AxialPositions("", rows, columns)

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        rows, columns = self.rows.read(scope, x), self.columns.read(scope, x)
        row, column = ops.divide(x, self.columns.spec.shape[0])
        return ops.scale(ops.lookup(rows, row) + ops.lookup(columns, column), 0.5)


@dataclasses.dataclass(frozen=True)
class Rotary(Layer):
    """RoPE, on the first `width` features of [batch, sequence, heads, features]."""

    width: int
    base: float
    scaling: RotaryScaling | None

    @staticmethod
    def of(config: Config, layer: int) -> Rotary | None:
        if not config.rotary_emb or layer in config.no_rotary_layers:
            return None
        if config.layer_attention[layer] == "local" and config.rotary_base_local:
            return Rotary("", config.rotary_width, config.rotary_base_local, None)
        return Rotary("", config.rotary_width, config.rotary_base, config.rotary_scaling)

    def frequencies(self) -> np.ndarray:
        """Radians a position, for each pair of features."""
        frequencies = self.base ** -(np.arange(0, self.width, 2) / self.width)
        if self.scaling:
            kept = self._share_unstretched(self.scaling, frequencies)
            frequencies = frequencies * (kept + (1 - kept) / self.scaling.factor)
        return frequencies

    def angles(self, positions: Tensor) -> ops.Angles:
        """Made once for all the layers that turn alike."""
        return ops.angles(positions, tuple(self.frequencies()), self._magnitude())

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        return ops.rotate(x, scope.angles[self])

    def _share_unstretched(self, scaling: RotaryScaling, frequencies: np.ndarray) -> np.ndarray:
        """Llama 3 and YaRN keep short waves, stretch long ones, and blend those between."""
        if scaling.original_max_position_embeddings is None:
            return np.zeros_like(frequencies)
        most_turns = scaling.original_max_position_embeddings / (2 * math.pi)
        if scaling.rope_type == "llama3":
            band = scaling.low_freq_factor, scaling.high_freq_factor
            return np.interp(most_turns * frequencies, band, (0, 1))
        # YaRN blends by the pair's number, between those that turn `beta` times in the context.
        first, last = (
            self.width / 2 * math.log(most_turns / beta, self.base)
            for beta in (scaling.beta_fast, scaling.beta_slow)
        )
        if scaling.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, self.width - 1)
        return 1 - np.clip((np.arange(len(frequencies)) - first) / (last - first or 0.001), 0, 1)

    def _magnitude(self) -> float:
        """YaRN sharpens attention, to make up for the keys that a longer context adds."""
        if not self.scaling or self.scaling.rope_type != "yarn":
            return 1.0
        return self.scaling.attention_factor or 1 + 0.1 * math.log(max(self.scaling.factor, 1))
