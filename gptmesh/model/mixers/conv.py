"""The gated short convolution of LFM2: o(post * conv(pre * x)), each a projection of the input."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from gptmesh.config import Config
from gptmesh.model.layers.base import (
    Layer,
    NamedShape,
    StatefulLayer,
    StateSpec,
    Weight,
    WeightSpec,
)
from gptmesh.model.layers.linear import Linear, embd, output_std
from gptmesh.model.lazy import Tensor, ops
from gptmesh.model.scope import Scope, State

Inputs = Mapping[str, Tensor]  # "x", and then any gates: "pre" and "post".


def build(config: Config, layer: int) -> Layer:
    # Each channel is by itself, so a layout may split them as it splits heads.
    stream, channels, bias = embd(config), (("heads", config.n_embd),), config.conv_bias
    pre, post, x = (
        Linear.of(config, name, stream, channels, config.init_std, bias)
        for name in ("in_pre", "in_post", "in_x")
    )
    convolution = Convolution.of(config, "conv", channels, bias=bias and not config.no_bias)
    out = Linear.of(config, "o", channels, stream, output_std(config), bias)
    return GatedConvolution("conv", pre, post, x, convolution, out)


def projected(linear: Linear, x: Tensor, scope: Scope) -> Tensor:
    """With its bias, in the activations' type, and with whole sequences on each device."""
    y, bias = linear(x, scope)
    return ops.whole_sequences(ops.add_bias(y, bias, y.dtype))


@dataclasses.dataclass(frozen=True)
class GatedConvolution(Layer):
    pre: Linear
    post: Linear
    x: Linear
    convolution: Convolution
    out: Linear

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        linears = {"x": self.x, "pre": self.pre, "post": self.post}
        y = self.convolution({name: projected(f, x, scope) for name, f in linears.items()}, scope)
        return ops.add_bias(*self.out(ops.split_sequences(y), scope))


@dataclasses.dataclass(frozen=True)
class Convolution(StatefulLayer):
    """Causal, and of each channel by itself: `Inputs` to [batch, sequence, channels...]."""

    taps: Weight
    bias: Weight | None
    silu: bool

    @staticmethod
    def of(
        config: Config, name: str, channels: NamedShape, bias: bool = False, silu: bool = False
    ) -> Convolution:
        std = (3 * config.conv_kernel) ** -0.5  # That of PyTorch's Conv1d.
        taps = Weight("taps", WeightSpec((("taps", config.conv_kernel), *channels), std=std))
        return Convolution(name, taps, Weight.constant("bias", channels) if bias else None, silu)

    def forward(self, x: Inputs, scope: Scope) -> Tensor:
        weights, trainable = self._weights(x, scope), self.taps.spec.trainable
        return ops.convolve(x, weights, scope.tokens.documents, silu=self.silu, trainable=trainable)

    def init_state(self) -> list[StateSpec]:
        return [StateSpec(self.taps.spec.dims, "float32", cleared_by_step=True)]

    def prefill(self, x: Inputs, state: State, scope: Scope) -> tuple[Tensor, State]:
        return self._go_on(x, state, scope, lengths=scope.tokens.lengths)

    def step(self, x: Inputs, state: State, scope: Scope) -> tuple[Tensor, State]:
        return self._go_on(x, state, scope, positions=scope.tokens.positions)

    def _go_on(
        self, x: Inputs, state: State, scope: Scope, **extent: Tensor
    ) -> tuple[Tensor, State]:
        y, *state = ops.convolve_from(
            state[0], x, self._weights(x, scope), silu=self.silu, **extent
        )
        return y, state

    def _weights(self, x: Inputs, scope: Scope) -> dict[str, Tensor]:
        return {w.name: w.read(scope, x["x"]) for w in (self.taps, self.bias) if w}
