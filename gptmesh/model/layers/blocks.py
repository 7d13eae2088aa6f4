"""A transformer block: branches that each read the residual stream and add to it."""

from __future__ import annotations

import dataclasses
import importlib

from gptmesh.config import Config
from gptmesh.config.plugins import registered
from gptmesh.model.layers.attention import Attention
from gptmesh.model.layers.base import Layer, Weight, WeightSpec
from gptmesh.model.layers.block_embeddings import EmbeddingGate
from gptmesh.model.layers.mlps import Experts, mlp_of
from gptmesh.model.layers.norms import Cast, norm_of
from gptmesh.model.layers.softmax import CustomMixer, SoftmaxMixer
from gptmesh.model.lazy import Tensor, ops
from gptmesh.model.scope import Scope


def _attention_of(config: Config, index: int) -> Layer:
    kind = config.layer_attention[index]
    if kind in ("global", "local"):
        return Attention.of(config, index, SoftmaxMixer.of(config, index))
    if kind in registered("attention"):
        return Attention.of(config, index, CustomMixer.of(config, kind))
    return importlib.import_module(f"gptmesh.model.mixers.{kind}").build(config, index)


@dataclasses.dataclass(frozen=True)
class Block(Layer):
    """Float32 [batch, sequence, embd] to the same."""

    branches: tuple[Layer, ...]
    scale: Weight | None  # Of the whole stream, at the end.

    @staticmethod
    def of(config: Config, index: int) -> Block:
        branches: list[Layer] = []
        mlp_scale = 0.5 if config.macaron else 1.0
        if config.macaron:
            branches.append(
                Branch.of(config, "norm_0", mlp_of(config, "mlp_macaron", index), mlp_scale)
            )
        if config.layer_attention[index] != "none":
            branches.append(Branch.of(config, "norm_1", _attention_of(config, index)))
        mlp = Experts.of(config) if index in config.moe_layers else mlp_of(config, "mlp", index)
        branches.append(Branch.of(config, "norm_2", mlp, mlp_scale))
        if config.parallel_block:
            branches = [Parallel("", tuple(branches))]
        if config.per_layer_embd:
            output_norm = norm_of(config, "norm_3_out", "float32")
            branches.append(Branch("", Cast(""), EmbeddingGate.of(config), output_norm))
        scale = Weight("scale", WeightSpec((), mean=1.0, trainable=False))
        name = "h0" if config.share_parameters else f"h{index}"
        return Block(name, tuple(branches), scale if config.block_scales else None)

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        for branch in self.branches:
            x += branch(x, scope)
        return ops.amplify(x, self.scale.read(scope, x), trainable=False) if self.scale else x


@dataclasses.dataclass(frozen=True)
class Branch(Layer):
    """What attention or an MLP, with its norms, adds to the stream."""

    norm: Layer
    body: Layer
    output_norm: Layer | None
    gain: Weight | None = None  # ReZero's.
    scale: float = 1.0
    dropout: float = 0.0

    @staticmethod
    def of(config: Config, norm_name: str, body: Layer, scale: float = 1.0) -> Branch:
        before, after = config.norm_placement != "output", config.norm_placement != "input"
        return Branch(
            "",
            norm=norm_of(config, norm_name) if before else Cast(""),
            body=body,
            output_norm=norm_of(config, f"{norm_name}_out", "float32") if after else None,
            gain=Weight.constant(f"{body.name}/gain", ()) if config.rezero else None,
            scale=scale * config.residual_multiplier,
            dropout=config.res_dropout,
        )

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        y = self.body(self.norm(x, scope), scope)
        if self.output_norm:
            y = self.output_norm(y, scope)
        if self.gain:
            y = ops.amplify(y, self.gain.read(scope, x))
        return ops.drop(y, scope.dropout(f"{self.body.name}/output", self.dropout), self.scale)


@dataclasses.dataclass(frozen=True)
class Parallel(Layer):
    """Branches that all read the same input."""

    branches: tuple[Layer, ...]

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        first, *others = (branch(x, scope) for branch in self.branches)
        return sum(others, first)
