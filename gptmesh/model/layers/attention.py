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
    def sizes_of(config: Config, kind: str = "") -> tuple[str, int, int, int]:
        return "", config.n_head, config.kv_heads, config.head_width_in(kind)


@dataclasses.dataclass(frozen=True)
class Attention(Layer):
    """[batch, sequence, embd] to the same, in float32. With fewer heads of k and v, it is GQA."""

    q: Linear
    k: Linear | None  # This and `v` are None with a `kv_source`.
    v: Linear | None
    out: Linear
    gate: Linear | None
    q_norm: HeadNorm | None
    k_norm: HeadNorm | None
    v_norm: HeadNorm | None
    q_rotary: Rotary | None
    k_rotary: Rotary | None
    mixer: Mixer
    kv_source: int | None  # The block whose keys and values it reuses.
    shares_kv: bool

    @staticmethod
    def of(config: Config, layer: int, mixer: Mixer) -> Attention:
        features = ("features_per_head", mixer.width)
        heads = (("heads", mixer.n_heads), features)
        kv_heads = (("heads", mixer.n_kv_heads), features)
        stream, std, bias = embd(config), config.init_std, config.qkv_bias
        # Without the division of scores by sqrt(d), that factor starts out in the queries.
        q_std = std / (1 if config.scale_attention else math.sqrt(mixer.width))
        gate = None
        if config.attention_gate == "features":
            gate = Linear.of(config, "gate", stream, heads, std, bias)
        elif config.attention_gate == "heads":
            gate = Linear.of(config, "gate", stream, heads[:1], std, False)
        has_kv, normed = layer not in config.kv_sources, config.qk_norm
        rotary, kv_sizes = Rotary.of(config, layer), (mixer.n_kv_heads, mixer.width)
        return Attention(
            "attn",
            q=Linear.of(config, "q", stream, heads, q_std, bias),
            k=Linear.of(config, "k", stream, kv_heads, std, bias) if has_kv else None,
            v=Linear.of(config, "v", stream, kv_heads, std, bias) if has_kv else None,
            out=Linear.of(config, "o", heads, stream, output_std(config), config.attn_out_bias),
            gate=gate,
            q_norm=HeadNorm.of(config, "q_norm", mixer.n_heads, mixer.width) if normed else None,
            k_norm=HeadNorm.of(config, "k_norm", *kv_sizes) if normed and has_kv else None,
            v_norm=HeadNorm.without_gain(config, *kv_sizes) if config.v_norm and has_kv else None,
            q_rotary=rotary and rotary.for_queries(),
            k_rotary=rotary if has_kv else None,
            mixer=mixer,
            kv_source=config.kv_sources.get(layer),
            shares_kv=layer in config.kv_sources.values(),
        )

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        outputs = [projection(x, scope) for projection in (self.q, self.k, self.v) if projection]
        heads = [ops.as_heads(*output) for output in outputs]
        for steps in (self.q_norm, self.k_norm, self.v_norm), (self.q_rotary, self.k_rotary, None):
            heads = [step(y, scope) if step else y for step, y in zip(steps, heads, strict=False)]
        if self.kv_source is not None:
            heads += scope.shared[self.kv_source]
        if self.shares_kv:
            scope.shared[scope.layer] = heads[1:]
        mixed = ops.from_heads(self.mixer(Heads(*heads), scope))
        if self.gate:
            gates, bias = self.gate(x, scope)
            gates = ops.add_bias(gates, bias, gates.dtype)
            mixed = ops.gate(mixed, gates, [], ops.activation("sigmoid"))
        return ops.add_bias(*self.out(mixed, scope))
