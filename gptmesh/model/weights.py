"""What a model's weights are called, and how any store of them is read. Needs no TensorFlow."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Protocol

import numpy as np

from gptmesh.config import Config

Shape = tuple[int, ...]
Region = tuple[slice, ...]
NamedShape = tuple[tuple[str, int], ...]


class Weights(Protocol):
    """Whole, unpadded float32 arrays by name: a checkpoint, a hub model, fresh random values."""

    @property
    def shapes(self) -> Mapping[str, Shape]: ...

    def read(self, name: str, region: Region | None = None) -> np.ndarray:
        """One array, or the part of it under `region`: a slice with both bounds per axis."""


@dataclasses.dataclass(frozen=True)
class WeightSpec:
    """A weight's named dimensions, and the normal distribution that it starts from."""

    dims: NamedShape
    mean: float = 0.0
    std: float = 0.0
    decays: bool = False
    trainable: bool = True

    @property
    def shape(self) -> Shape:
        return tuple(size for _, size in self.dims)


def weight_specs(config: Config) -> dict[str, WeightSpec]:
    """Every weight of the model. A kernel has its input's dimensions first."""
    assert config.n_vocab is not None
    embd = (("embd", config.n_embd),)
    heads = (("heads", config.n_head), ("features_per_head", config.n_embd // config.n_head))
    hidden = (("intermediate_expanded", 4 * config.n_embd),)
    rank = (("lora_rank", config.lora_rank),)
    std_out = config.init_std if config.init_std_out is None else config.init_std_out
    if config.scale_by_depth:
        std_out /= math.sqrt(config.n_layer)
    specs: dict[str, WeightSpec] = {}

    def add(name: str, dims: NamedShape, mean: float = 0.0, std: float | None = None) -> None:
        is_matrix = std is not None
        specs[name] = WeightSpec(dims, mean, std or 0.0, is_matrix, trainable=not config.lora_rank)

    def norm(name: str) -> None:
        add(f"{name}/g", embd, mean=1.0)
        add(f"{name}/b", embd)

    def dense(name: str, ins: NamedShape, outs: NamedShape, std: float, bias: bool = True) -> None:
        fan_in_scale = 1 / math.sqrt(math.prod(size for _, size in ins))
        add(f"{name}/kernel", ins + outs, std=std * (fan_in_scale if config.scale_by_in else 1))
        if bias:
            add(f"{name}/bias", outs)
        if config.lora_rank:
            specs[f"{name}/lora_a"] = WeightSpec(ins + rank, std=fan_in_scale, decays=True)
            specs[f"{name}/lora_b"] = WeightSpec(rank + outs, decays=True)

    # Without the division of scores by sqrt(d), that factor starts out in the queries.
    std_q = config.init_std / (1 if config.scale_attention else math.sqrt(heads[1][1]))
    add("wte", (("vocab", config.n_vocab), *embd), std=config.init_std)
    add("wpe", (("embed_sequence", config.n_ctx), *embd), std=config.init_std)
    for index in range(config.n_layer):
        norm(f"h{index}/norm_1")
        for part, std in (("q", std_q), ("k", config.init_std), ("v", config.init_std)):
            dense(f"h{index}/attn/{part}", embd, heads, std, config.qkv_bias)
        dense(f"h{index}/attn/o", heads, embd, std_out)
        norm(f"h{index}/norm_2")
        dense(f"h{index}/mlp/c_fc", embd, hidden, config.init_std)
        dense(f"h{index}/mlp/c_proj", hidden, embd, std_out)
    norm("ln_f")
    if config.no_weight_tie:
        specs["head"] = specs["wte"]
    return specs


def weight_shapes(config: Config) -> dict[str, Shape]:
    """The shape of every weight, adapters aside."""
    return {name: spec.shape for name, spec in weight_specs(config).items() if "/lora_" not in name}


def count_parameters(config: Config, trainable_only: bool = False) -> int:
    specs = weight_specs(config).values()
    return sum(math.prod(spec.shape) for spec in specs if spec.trainable or not trainable_only)


def whole(shape: Shape) -> Region:
    return tuple(slice(0, size) for size in shape)
