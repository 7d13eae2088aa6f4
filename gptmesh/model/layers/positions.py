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
        scale *= config.embedding_multiplier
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
    is_long: bool = False  # LongRoPE takes its long factors.
    grows: bool = False  # The result is scaled up at far positions, as Ministral 3's queries are.

    @staticmethod
    def of(config: Config, layer: int) -> Rotary | None:
        if not config.rotary_emb or layer in config.no_rotary_layers:
            return None
        kind = config.layer_attention[layer]
        width = int(config.head_width_in(kind) * config.rotary_fraction)
        if kind == "local" and config.rotary_base_local:
            return Rotary("", width, config.rotary_base_local, None)
        return Rotary("", width, config.rotary_base, config.rotary_scaling, config.uses_long_rope)

    def for_queries(self) -> Rotary:
        grows = bool(self.scaling and self.scaling.llama_4_scaling_beta)
        return dataclasses.replace(self, grows=grows)

    def frequencies(self) -> np.ndarray:
        """Radians a position, for each pair of features."""
        frequencies = self.base ** -(np.arange(0, self.width, 2) / self.width)
        if (scaling := self.scaling) is None:
            return frequencies
        if scaling.rope_type == "longrope":
            return frequencies / (scaling.long_factor if self.is_long else scaling.short_factor)
        # Proportional RoPE leaves the slowest pairs unturned.
        frequencies[int(scaling.partial_rotary_factor * self.width // 2) :] = 0
        kept = self._share_unstretched(scaling, frequencies)
        return np.asarray(frequencies * (kept + (1 - kept) / scaling.factor))

    def angles(self, positions: Tensor) -> ops.Angles:
        """Made once for all the layers that turn alike."""
        growth = None
        if self.grows and (scaling := self.scaling):
            growth = scaling.llama_4_scaling_beta, scaling.original_max_position_embeddings
        return ops.angles(positions, tuple(self.frequencies()), self.magnitude(), growth)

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

    def magnitude(self) -> float:
        """YaRN and LongRoPE sharpen attention, to make up for the keys of a longer context."""
        if not (scaling := self.scaling) or scaling.rope_type not in ("yarn", "longrope"):
            return 1.0
        if scaling.attention_factor:
            return scaling.attention_factor
        stretch = math.log(max(scaling.factor, 1))
        if scaling.rope_type == "longrope":
            assert scaling.original_max_position_embeddings
            return math.sqrt(1 + stretch / math.log(scaling.original_max_position_embeddings))
        if scaling.mscale and scaling.mscale_all_dim:
            weights = scaling.mscale, scaling.mscale_all_dim
            return (1 + 0.1 * weights[0] * stretch) / (1 + 0.1 * weights[1] * stretch)
        return 1 + 0.1 * stretch
