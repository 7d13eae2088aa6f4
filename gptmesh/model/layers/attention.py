"""Attention: projections, then a mixer that lets each query draw on the keys that it may see."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

from gptmesh.config import Config
from gptmesh.model.layers.base import Layer, StatefulLayer
from gptmesh.model.layers.linear import Linear, embd, output_std
from gptmesh.model.layers.norms import HeadNorm
from gptmesh.model.layers.positions import Rotary
from gptmesh.model.lazy import Tensor, ops
from gptmesh.model.scope import Scope


class Heads(NamedTuple):
    """Each is [batch, sequence, heads, features]."""

    q: Tensor
    k: Tensor
    v: Tensor


@dataclasses.dataclass(frozen=True)
class Mixer(StatefulLayer):
    """The middle of attention: `Heads` to [batch, sequence, heads, features]."""

    n_heads: int
    n_kv_heads: int
    width: int

    @staticmethod
    def sizes_of(config: Config) -> tuple[str, int, int, int]:
        return "", config.n_head, config.kv_heads, config.head_width


@dataclasses.dataclass(frozen=True)
class Attention(Layer):
    """[batch, sequence, embd] to the same, in float32. With fewer heads of k and v, it is GQA."""

    q: Linear
    k: Linear
    v: Linear
    out: Linear
    q_norm: HeadNorm | None
    k_norm: HeadNorm | None
    rotary: Rotary | None
    mixer: Mixer

    @staticmethod
    def of(config: Config, layer: int, mixer: Mixer) -> Attention:
        features = ("features_per_head", config.head_width)
        heads = (("heads", config.n_head), features)
        kv_heads = (("heads", config.kv_heads), features)
        stream, std, bias = embd(config), config.init_std, config.qkv_bias
        # Without the division of scores by sqrt(d), that factor starts out in the queries.
        q_std = std / (1 if config.scale_attention else math.sqrt(config.head_width))
        return Attention(
            "attn",
            q=Linear.of(config, "q", stream, heads, q_std, bias),
            k=Linear.of(config, "k", stream, kv_heads, std, bias),
            v=Linear.of(config, "v", stream, kv_heads, std, bias),
            out=Linear.of(config, "o", heads, stream, output_std(config), config.attn_out_bias),
            q_norm=HeadNorm.of(config, "q_norm", config.n_head) if config.qk_norm else None,
            k_norm=HeadNorm.of(config, "k_norm", config.kv_heads) if config.qk_norm else None,
            rotary=Rotary.of(config, layer),
            mixer=mixer,
        )

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        products = [projection(x, scope) for projection in (self.q, self.k, self.v)]
        q, k, v = (ops.as_heads(*product) for product in products)
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q, scope), self.k_norm(k, scope)
        if self.rotary:
            q, k = self.rotary(q, scope), self.rotary(k, scope)
        mixed = self.mixer(Heads(q, k, v), scope)
        return ops.add_bias(*self.out(ops.from_heads(mixed), scope))
