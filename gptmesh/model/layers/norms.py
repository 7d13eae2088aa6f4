"""The norms of the residual stream, and of attention's heads."""

from __future__ import annotations

import dataclasses

from gptmesh.config import Config
from gptmesh.model.layers.base import Layer, Weight
from gptmesh.model.layers.custom import CustomLayer
from gptmesh.model.layers.linear import embd
from gptmesh.model.lazy import Tensor, ops, tf
from gptmesh.model.scope import Scope


def norm_of(config: Config, name: str, dtype: str | None = None) -> Layer:
    """Float32 [batch, sequence, embd] to the same in `dtype`, or else in the activations' type."""
    if config.rezero:
        return Cast("", None, dtype)
    if config.norm_type:
        return Cast("", CustomLayer.of(config, name, "norm", config.norm_type), dtype)
    gain = Weight.constant("g", () if config.scalenorm else embd(config), 1.0)
    biased = not (config.rms_norm or config.scalenorm or config.no_bias)
    bias = Weight.constant("b", embd(config)) if biased else None
    return Norm(name, gain, bias, not config.rms_norm, config.norm_epsilon, dtype)


@dataclasses.dataclass(frozen=True)
class Norm(Layer):
    """LayerNorm over the last dimension if it is `centred`, and else RMSNorm."""

    gain: Weight | None
    bias: Weight | None
    centred: bool
    epsilon: float
    dtype: str | None = None

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        gain = self.gain.read(scope, x) if self.gain else ops.ones(x.mesh, x.shape[-1])
        bias = [self.bias.read(scope, x)] if self.bias else []
        dtype = tf.as_dtype(self.dtype or scope.precision)
        return ops.norm(x, gain, bias, centred=self.centred, epsilon=self.epsilon, dtype=dtype)


@dataclasses.dataclass(frozen=True)
class Cast(Layer):
    """The change of type that a norm makes, after a plug-in's norm or in place of any."""

    norm: Layer | None = None
    dtype: str | None = None

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        y = self.norm(x, scope) if self.norm else ops.alias(x)
        return ops.cast(y, tf.as_dtype(self.dtype or scope.precision))


@dataclasses.dataclass(frozen=True)
class HeadNorm(Layer):
    """RMSNorm of [batch, sequence, heads, features]: by head, or all as one."""

    norm: Norm
    n_heads: int
    width: int
    across_heads: bool

    @staticmethod
    def of(config: Config, name: str, n_heads: int, width: int) -> HeadNorm:
        across = config.qk_norm_across_heads
        dim = ("heads", n_heads * width) if across else ("whole_features", width)
        norm = Norm("", Weight.constant("g", (dim,), 1.0), None, False, config.norm_epsilon)
        return HeadNorm(name, norm, n_heads, width, across)

    @staticmethod
    def without_gain(config: Config, n_heads: int, width: int) -> HeadNorm:
        return HeadNorm("", Norm("", None, None, False, config.norm_epsilon), n_heads, width, False)

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        if not self.across_heads:
            return self.norm(x, scope)
        return ops.split_heads(self.norm(ops.join_heads(x), scope), x.shape[-1])
