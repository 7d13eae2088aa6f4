"""A model's weights by name, and how any store of them is read. Needs no TensorFlow."""

import functools
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Protocol

import numpy as np

from gptmesh.config import ADAPTER_KEYS, KEYS, Config
from gptmesh.mesh.narrow import Packing
from gptmesh.mesh.regions import Region, in_bands
from gptmesh.model.decoder import decoder_of
from gptmesh.model.layers.base import Shape, WeightSpec


class Weights(Protocol):
    """Whole, unpadded float32 arrays by name: a checkpoint, a hub model, fresh random values."""

    @property
    def shapes(self) -> Mapping[str, Shape]: ...

    def read(self, name: str, region: Region | None = None) -> np.ndarray:
        """One array, or the part of it under `region`: a slice with both bounds per axis."""


class LazyWeights:
    """`load` gives a weight's elements in our order, in any shape and floating type."""

    def __init__(self, shapes: Mapping[str, Shape], load: Callable[[str], np.ndarray]) -> None:
        self.shapes = shapes
        # The devices of a mesh ask for one weight's slices in a row.
        self._load = functools.lru_cache(maxsize=1)(load)

    def read(self, name: str, region: Region | None = None) -> np.ndarray:
        values = self._load(name).reshape(self.shapes[name])
        # Keep the stored memory order, since packing would transpose a matrix back.
        return np.array(values[region or ...], np.float32)


def weight_specs(config: Config) -> Mapping[str, WeightSpec]:
    """Every weight of the model."""
    return decoder_of(config).weight_specs


def packing_of(config: Config, spec: WeightSpec, frozen: bool = False) -> Packing | None:
    """How `weight_dtype` holds a weight, if it applies. In a `frozen` model nothing is trained."""
    if not spec.packable or (spec.trainable and not frozen):
        return None
    dtype, stacked = config.weight_dtype, spec.dims[0][0] == "experts"
    if stacked and config.rounds_weights and not config.round_experts:
        dtype = "auto"
    if not spec.output_axes and dtype == "int4":  # A token table loses too much at 4 bits.
        dtype = "int8"
    return Packing(dtype, spec.output_axes or 1, spec.output_axes > 0, stacked)


def weight_shapes(config: Config) -> dict[str, Shape]:
    """The shape of every weight, adapters aside."""
    return {name: spec.shape for name, spec in weight_specs(without_adapters(config)).items()}


def without_adapters(config: Config) -> Config:
    off = {key: KEYS[key].default for key in (*ADAPTER_KEYS, "lora_dropout")}
    return config.replace(**off) if config.lora_rank else config


def count_parameters(config: Config, trainable_only: bool = False) -> int:
    specs = weight_specs(config).values()
    return sum(spec.size for spec in specs if spec.trainable or not trainable_only)


def read_in_bands(
    weights: Weights, shapes: Mapping[str, Shape]
) -> Iterator[tuple[str, Region, np.ndarray]]:
    """Those weights, a bounded piece at a time, in the order of their elements."""
    for name, shape in shapes.items():
        for band in in_bands(whole(shape)):
            yield name, band, weights.read(name, band)


def checksum(weights: Weights, shapes: Mapping[str, Shape]) -> int:
    total = 0
    for _, _, values in read_in_bands(weights, shapes):
        total = zlib.crc32(np.ravel(values.astype("<f4", copy=False)).data, total)
    return total


def whole(shape: Shape) -> Region:
    return tuple(slice(0, size) for size in shape)
