"""What a model's weights are called, and how any store of them is read. Needs no TensorFlow."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from gptmesh.config import Config

Shape = tuple[int, ...]
Region = tuple[slice, ...]


class Weights(Protocol):
    """Whole, unpadded float32 arrays by name: a checkpoint, a hub model, fresh random values."""

    @property
    def shapes(self) -> Mapping[str, Shape]: ...

    def read(self, name: str, region: Region | None = None) -> np.ndarray:
        """One array, or the part of it under `region`: a slice with both bounds per axis."""


def weight_shapes(config: Config) -> dict[str, Shape]:
    """Every weight of the model, adapters aside. A kernel has its input's axes first."""
    assert config.n_vocab is not None
    width, heads = (config.n_embd,), (config.n_head, config.n_embd // config.n_head)
    hidden = (4 * config.n_embd,)
    shapes: dict[str, Shape] = {"wte": (config.n_vocab, *width), "wpe": (config.n_ctx, *width)}

    def norm(name: str) -> None:
        shapes[f"{name}/g"] = shapes[f"{name}/b"] = width

    def dense(name: str, inputs: Shape, outputs: Shape, bias: bool = True) -> None:
        shapes[f"{name}/kernel"] = inputs + outputs
        if bias:
            shapes[f"{name}/bias"] = outputs

    for index in range(config.n_layer):
        norm(f"h{index}/norm_1")
        for part in "qkv":
            dense(f"h{index}/attn/{part}", width, heads, config.qkv_bias)
        dense(f"h{index}/attn/o", heads, width)
        norm(f"h{index}/norm_2")
        dense(f"h{index}/mlp/c_fc", width, hidden)
        dense(f"h{index}/mlp/c_proj", hidden, width)
    norm("ln_f")
    if config.no_weight_tie:
        shapes["head"] = shapes["wte"]
    return shapes
