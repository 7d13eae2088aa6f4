"""Attention: [batch, sequence, embd] to the same, in float32."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Protocol

from gptmesh.config import Config
from gptmesh.mesh import ops
from gptmesh.mesh.dimensions import rename
from gptmesh.mesh.shim import mtf
from gptmesh.model.norms import rms_norm
from gptmesh.model.scope import Scope


class Heads(NamedTuple):
    """Each is [batch, sequence, heads, features]."""

    q: mtf.Tensor
    k: mtf.Tensor
    v: mtf.Tensor


class Keys(Protocol):
    """What queries can attend to: the sequence at hand or, in sampling, a cache."""

    def softmax(self, heads: Heads, scope: Scope) -> ops.Attended: ...

    def linear(self, heads: Heads, scope: Scope) -> mtf.Tensor: ...


def window(config: Config, layer: int) -> int | None:
    """How many tokens a layer sees; None for all."""
    return config.local_attention_radius if config.layer_attention[layer] == "local" else None


def score_scale(config: Config) -> float:
    return config.head_width**-0.5 if config.scale_attention else 1.0


@dataclasses.dataclass(frozen=True)
class OwnSequence:
    places: mtf.Tensor  # Numbers the sequence.
    documents: mtf.Tensor | None

    @classmethod
    def of(cls, tokens: mtf.Tensor, places: mtf.Tensor, config: Config) -> "OwnSequence":
        if config.mask_documents and config.eos_id is not None:
            return cls(places, ops.number_documents(tokens, config.eos_id))
        return cls(places, None)

    def softmax(self, heads: Heads, scope: Scope) -> ops.Attended:
        config = scope.config
        return ops.attention(
            *heads,
            self.places,
            documents=self.documents,
            window=window(config, scope.layer),
            causal=not config.mlm_training,
            scale=score_scale(config),
            dropout=scope.dropout("weights", config.attn_dropout),
        )

    def linear(self, heads: Heads, scope: Scope) -> mtf.Tensor:
        return ops.linear_attention(*heads)


def _softmax(heads: Heads, keys: Keys, scope: Scope) -> mtf.Tensor:
    config, attended = scope.config, keys.softmax(heads, scope)
    if not config.num_mem_kv:
        return attended.mixed
    k, v = (scope.weight(name, heads.q) for name in ("mem_k", "mem_v"))
    dropout = scope.dropout("memory", config.attn_dropout)
    return ops.attend_to_memory(attended, heads.q, k, v, score_scale(config), dropout)


def _linear(heads: Heads, keys: Keys, scope: Scope) -> mtf.Tensor:
    return keys.linear(heads, scope)


# Each gives [batch, sequence, heads, features].
MIXERS: dict[str, Callable[[Heads, Keys, Scope], mtf.Tensor]] = {
    "global": _softmax,
    "local": _softmax,
    "linear": _linear,
}


def attention(
    x: mtf.Tensor, scope: Scope, kind: str, keys: Keys, angles: ops.Angles | None
) -> mtf.Tensor:
    products = [scope.product(x, name) for name in "qkv"]
    q, k, v = (ops.as_heads(*product) for product in products)
    if scope.config.qk_norm:
        q, k = rms_norm(q, scope / "q_norm"), rms_norm(k, scope / "k_norm")
    if angles:
        q, k = ops.rotate(q, angles), ops.rotate(k, angles)
    mixed = MIXERS[kind](Heads(q, k, v), keys, scope)
    mixed = rename(mixed, mixed.shape[-1].name, "features_per_head")
    return ops.add_bias(*scope.product(mixed, "o"))
