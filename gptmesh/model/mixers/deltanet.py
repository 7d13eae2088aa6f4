"""Gated DeltaNet, as in Qwen3.5: short convolutions of q, k and v, then the gated delta rule."""

from __future__ import annotations

import dataclasses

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
from gptmesh.model.mixers.conv import Convolution, projected
from gptmesh.model.scope import Scope, State


def build(config: Config, layer: int) -> Layer:
    sizes, stream = config.deltanet_sizes, embd(config)
    heads, features = ("heads", sizes.heads), ("whole_features", sizes.width)
    keys = ("heads", sizes.key_heads), ("whole_features", sizes.key_width)
    values = heads, features
    outputs: dict[str, NamedShape] = {"q": keys, "k": keys, "v": values, "z": values}
    outputs |= {"a": (heads,), "b": (heads,)}
    # Heads start with memories from a few tokens to several hundred, about as in Mamba 2.
    rule = DeltaRule(
        "",
        a_log=Weight("a_log", WeightSpec((heads,), mean=1.5, std=0.8)),
        dt_bias=Weight("dt_bias", WeightSpec((heads,), mean=-4.6, std=1.3)),
        # ReZero keeps a weight named "gain" beside these.
        gain=Weight.constant("norm_gain" if config.rezero else "gain", (features,), 1.0),
        matrices=(heads, ("key_features", sizes.key_width), features),
        epsilon=config.norm_epsilon,
    )
    return DeltaNet(
        "deltanet",
        tuple(
            Linear.of(config, f"in_{name}", stream, dims, config.init_std, False)
            for name, dims in outputs.items()
        ),
        tuple(Convolution.of(config, f"conv_{name}", outputs[name], silu=True) for name in "qkv"),
        rule,
        Linear.of(config, "o", values, stream, output_std(config), False),
    )


@dataclasses.dataclass(frozen=True)
class DeltaNet(Layer):
    projections: tuple[Linear, ...]  # In the order of `ops.DeltaHeads`.
    convolutions: tuple[Convolution, ...]  # Of the first three.
    rule: DeltaRule
    out: Linear

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        parts = [projected(linear, x, scope) for linear in self.projections]
        for index, convolution in enumerate(self.convolutions):
            parts[index] = convolution({"x": parts[index]}, scope)
        y = self.rule(ops.DeltaHeads(*parts), scope)
        return ops.add_bias(*self.out(ops.split_sequences(y), scope))


@dataclasses.dataclass(frozen=True)
class DeltaRule(StatefulLayer):
    """`ops.DeltaHeads` to [batch, sequence, heads, features]."""

    a_log: Weight
    dt_bias: Weight
    gain: Weight
    matrices: NamedShape
    epsilon: float

    def forward(self, x: ops.DeltaHeads, scope: Scope) -> Tensor:
        given = x, self._weights(x, scope), scope.tokens.documents
        return ops.delta_rule(*given, epsilon=self.epsilon, trainable=self.gain.spec.trainable)

    def init_state(self) -> list[StateSpec]:
        return [StateSpec(self.matrices, "float32", cleared_by_step=True)]

    def prefill(self, x: ops.DeltaHeads, state: State, scope: Scope) -> tuple[Tensor, State]:
        return self._go_on(x, state, scope, lengths=scope.tokens.lengths)

    def step(self, x: ops.DeltaHeads, state: State, scope: Scope) -> tuple[Tensor, State]:
        return self._go_on(x, state, scope, positions=scope.tokens.positions)

    def _go_on(
        self, x: ops.DeltaHeads, state: State, scope: Scope, **extent: Tensor
    ) -> tuple[Tensor, State]:
        weights = self._weights(x, scope)
        y, *state = ops.delta_rule_from(state[0], x, weights, epsilon=self.epsilon, **extent)
        return y, state

    def _weights(self, x: ops.DeltaHeads, scope: Scope) -> ops.DeltaWeights:
        return ops.DeltaWeights(
            *(w.read(scope, x.a) for w in (self.a_log, self.dt_bias, self.gain))
        )
