"""The mixers whose state is a KV cache: softmax attention, and a plug-in's attention."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from gptmesh.config import Config
from gptmesh.config.plugins import registered
from gptmesh.model.layers.attention import Heads, Mixer
from gptmesh.model.layers.base import CACHED, StateSpec, Weight
from gptmesh.model.lazy import Tensor, ops
from gptmesh.model.scope import Scope, State


@dataclasses.dataclass(frozen=True)
class CachingMixer(Mixer):
    """Its state is each position's key and value."""

    scale: float
    causal: bool

    def attend(self, heads: Heads, key_indices: Tensor, scope: Scope) -> Tensor:
        """`key_indices` numbers the keys if they come from the cache, and else is None."""
        raise NotImplementedError

    def forward(self, x: Heads, scope: Scope) -> Tensor:
        return self.attend(x, None, scope)

    def init_state(self) -> list[StateSpec]:
        return [StateSpec((("heads", self.n_kv_heads), CACHED, ("whole_features", self.width)))] * 2

    def prefill(self, x: Heads, state: State, scope: Scope) -> tuple[Tensor, State]:
        k, v, key_indices, *cache = ops.extend_cache(x.k, x.v, state, scope.tokens.indices)
        return self.attend(Heads(x.q, k, v), key_indices, scope), cache


@dataclasses.dataclass(frozen=True)
class SoftmaxMixer(CachingMixer):
    """The usual attention, computed by blocks as in FlashAttention."""

    learned: tuple[Weight, ...]  # Keys and values that every query sees, or nothing.
    dropout: float
    window: int | None  # How many tokens a query sees; None for all.
    soft_cap: float | None
    cache_owner: int | None  # The block whose cache it reads, if it has none of its own.

    @staticmethod
    def of(config: Config, layer: int) -> "SoftmaxMixer":
        kind = config.layer_attention[layer]
        dims = (
            ("heads", config.kv_heads),
            ("memory_keys", config.num_mem_kv),
            ("whole_features", config.head_width_in(kind)),
        )
        names, std = ("mem_k", "mem_v") if config.num_mem_kv else (), 1 / math.sqrt(config.n_embd)
        return SoftmaxMixer(
            *Mixer.sizes_of(config, kind),
            scale=config.score_scale_in(kind),
            causal=not config.mlm_training,
            learned=tuple(Weight.random(name, dims, std) for name in names),
            dropout=config.attn_dropout,
            window=config.local_attention_radius if kind == "local" else None,
            soft_cap=config.attention_soft_cap,
            cache_owner=config.kv_sources.get(layer),
        )

    def __call__(self, x: Heads, scope: Scope) -> Tensor:
        if self.cache_owner is not None and scope.states is not None:
            # It writes the owner's newest entries once more. A prefill drops that cache, so nothing
            # needs this block there, and it is not run.
            states = scope.states if scope.tokens.lengths is None else dict(scope.states)
            prefix = f"h{self.cache_owner}/{scope.prefix.partition('/')[2]}"
            scope = dataclasses.replace(scope, layer=self.cache_owner, prefix=prefix, states=states)
        return super().__call__(x, scope)

    def init_state(self) -> list[StateSpec]:
        return super().init_state() if self.cache_owner is None else []

    def attend(self, heads: Heads, key_indices: Tensor, scope: Scope) -> Tensor:
        attended = ops.attention(
            *heads,
            scope.tokens.indices,
            documents=scope.tokens.documents,
            last_readers=scope.tokens.last_readers,
            window=self.window,
            causal=self.causal,
            scale=self.scale,
            soft_cap=self.soft_cap,
            dropout=scope.dropout("weights", self.dropout),
            key_indices=key_indices,
        )
        return self._with_learned_keys(attended, heads.q, scope)

    def step(self, x: Heads, state: State, scope: Scope) -> tuple[Tensor, State]:
        positions = scope.tokens.positions
        attended, cache = ops.cached_attention(
            x, state, positions, self.window, self.scale, soft_cap=self.soft_cap
        )
        return self._with_learned_keys(attended, x.q, scope), cache

    def _with_learned_keys(self, attended: "ops.Attended", q: Tensor, scope: Scope) -> Tensor:
        if not self.learned:
            return attended.mixed
        k, v = (weight.read(scope, q) for weight in self.learned)
        dropout = scope.dropout("memory", self.dropout)
        return ops.attend_to_learned_keys(attended, q, k, v, self.scale, dropout)


@dataclasses.dataclass(frozen=True)
class CustomMixer(CachingMixer):
    """A plug-in's function of queries, keys and values."""

    function: Callable[..., Any]

    @staticmethod
    def of(config: Config, kind: str) -> "CustomMixer":
        function, causal = registered("attention")[kind], not config.mlm_training
        return CustomMixer(*Mixer.sizes_of(config), config.score_scale, causal, function)

    def attend(self, heads: Heads, key_indices: Tensor, scope: Scope) -> Tensor:
        indices = scope.tokens.indices
        masks = indices, key_indices or indices, scope.tokens.documents
        return ops.custom_attention(self.function, heads, masks, self.causal, self.scale)

    def step(self, x: Heads, state: State, scope: Scope) -> tuple[Tensor, State]:
        positions = scope.tokens.positions
        return ops.cached_custom_attention(self.function, x, state, positions, self.scale)
