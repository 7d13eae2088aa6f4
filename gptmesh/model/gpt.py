"""The GPT-2 / GPT-Neo decoder."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

from gptmesh.config import Config
from gptmesh.mesh import ops
from gptmesh.mesh.dimensions import rename
from gptmesh.mesh.random import Dropout, Noise
from gptmesh.mesh.recompute import recompute
from gptmesh.mesh.shim import mtf, tf
from gptmesh.model.activations import ACTIVATIONS
from gptmesh.model.adapters import adapter_scale

# Mixes values by position: (layer, q, k, v) to [batch, sequence, heads, features].
Attend = Callable[["Layer", mtf.Tensor, mtf.Tensor, mtf.Tensor], mtf.Tensor]


def block(x: mtf.Tensor, layer: "Layer") -> mtf.Tensor:
    x = layer.add(x, layer.attention(layer.norm(x, "norm_1")))
    return layer.add(x, layer.mlp(layer.norm(x, "norm_2")))


@dataclasses.dataclass(frozen=True)
class GPT:
    """The model, with its weights by name. Dropout is on only if it is given `noise`."""

    config: Config
    weights: Mapping[str, mtf.Tensor]
    noise: Noise | None = None

    def hidden(self, tokens: mtf.Tensor, positions: mtf.Tensor, attend: Attend) -> mtf.Tensor:
        """Ids and positions [batch, sequence] give the last states [batch, sequence, embd]."""
        x = ops.lookup(self.weights["wte"], tokens) + ops.lookup(self.weights["wpe"], positions)
        x = ops.drop(x, Dropout(self.noise, "embedding", self.config.embed_dropout))
        for index in range(self.config.n_layer):
            layer = Layer(self, index, attend)
            run = functools.partial(block, layer=layer)
            x = recompute(run, x, layer.weights) if self.config.recompute_grad else run(x)
        return self.norm(x, "ln_f")

    @property
    def head(self) -> mtf.Tensor:
        """The table [vocab, embd] that turns last states into logits."""
        return self.weights["head" if self.config.no_weight_tie else "wte"]

    def norm(self, x: mtf.Tensor, name: str) -> mtf.Tensor:
        gain, bias = self.weights[f"{name}/g"], self.weights[f"{name}/b"]
        return ops.layer_norm(x, gain, bias, tf.as_dtype(self.config.precision))

    def product(self, x: mtf.Tensor, name: str) -> mtf.Tensor:
        """x times a kernel. Its bias is added by the element-wise operation that follows."""
        if not self.config.lora_rank:
            return ops.dense(x, self.weights[f"{name}/kernel"])
        down = ops.dense(x, self.weights[f"{name}/lora_a"]) * adapter_scale(self.config)
        frozen = ops.dense(x, self.weights[f"{name}/kernel"], trainable=False)
        return frozen + ops.dense(down, self.weights[f"{name}/lora_b"])


class Branch(NamedTuple):
    """What attention or the MLP adds to the stream: the last product, and that layer's name."""

    product: mtf.Tensor
    name: str


@dataclasses.dataclass(frozen=True)
class Layer:
    """The parts of one block."""

    model: GPT
    index: int
    attend: Attend

    def attention(self, x: mtf.Tensor) -> Branch:
        q, k, v = (
            ops.split_heads(self.model.product(x, name), self.model.weights.get(f"{name}/bias"))
            for name in map(self._name, ("attn/q", "attn/k", "attn/v"))
        )
        mixed = self.attend(self, q, k, v)
        return self._branch(rename(mixed, mixed.shape[-1].name, "features_per_head"), "attn/o")

    def mlp(self, x: mtf.Tensor) -> Branch:
        name, activation = self._name("mlp/c_fc"), self.model.config.activation_function
        product, bias = self.model.product(x, name), self.model.weights[f"{name}/bias"]
        return self._branch(ops.activate(product, bias, ACTIVATIONS[activation]), "mlp/c_proj")

    def norm(self, x: mtf.Tensor, name: str) -> mtf.Tensor:
        return self.model.norm(x, self._name(name))

    def add(self, x: mtf.Tensor, branch: Branch) -> mtf.Tensor:
        dropout = Dropout(self.model.noise, branch.name, self.model.config.res_dropout)
        return ops.add_branch(x, branch.product, self.model.weights[f"{branch.name}/bias"], dropout)

    @property
    def window(self) -> int | None:
        return attention_windows(self.model.config)[self.index]

    @property
    def score_scale(self) -> float:
        config = self.model.config
        return (config.n_embd // config.n_head) ** -0.5 if config.scale_attention else 1.0

    @property
    def attention_dropout(self) -> Dropout:
        return Dropout(self.model.noise, self._name("attn"), self.model.config.attn_dropout)

    @property
    def weights(self) -> list[mtf.Tensor]:
        return [x for name, x in self.model.weights.items() if name.startswith(self._name(""))]

    def _name(self, part: str) -> str:
        return f"h{self.index}/{part}"

    def _branch(self, x: mtf.Tensor, part: str) -> Branch:
        return Branch(self.model.product(x, self._name(part)), self._name(part))


def attention_windows(config: Config) -> list[int | None]:
    """How many tokens each layer sees; None for all."""
    radius = config.local_attention_radius
    return [radius if kind == "local" else None for kind in config.layer_attention]


def attend_to_sequence(places: mtf.Tensor) -> Attend:
    """Attention among all the tokens at hand, which `places` [sequence] numbers."""

    def attend(layer: Layer, q: mtf.Tensor, k: mtf.Tensor, v: mtf.Tensor) -> mtf.Tensor:
        dropout, scale = layer.attention_dropout, layer.score_scale
        return ops.attention(q, k, v, places, window=layer.window, scale=scale, dropout=dropout)

    return attend
