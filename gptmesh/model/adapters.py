"""Low-rank adapters (LoRA): their scale, and folding them into the kernels."""

import numpy as np

from gptmesh.config import Config
from gptmesh.model.weights import Region, Weights, weight_shapes


def adapter_scale(config: Config) -> float:
    return (config.lora_alpha or config.lora_rank) / config.lora_rank


class _MergedWeights:
    def __init__(self, config: Config, weights: Weights) -> None:
        self.shapes = weight_shapes(config)
        self._weights, self._scale = weights, np.float32(adapter_scale(config))

    def read(self, name: str, region: Region | None = None) -> np.ndarray:
        value = self._weights.read(name, region)
        layer, _, kind = name.rpartition("/")
        if kind != "kernel":
            return value
        down, up = (self._weights.read(f"{layer}/lora_{part}") for part in "ab")
        return np.asarray(value + np.tensordot(down, up, 1)[region or ...] * self._scale)


def merge_adapters(config: Config, weights: Weights) -> tuple[Config, Weights]:
    """A model without adapters that computes the same."""
    if not config.lora_rank:
        return config, weights
    return config.replace(lora_rank=0, lora_alpha=None), _MergedWeights(config, weights)
