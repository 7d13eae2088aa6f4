"""LoRA adapters and trained rows of tokens: merging them into their base, and stacking them."""

import functools
from collections.abc import Container

import numpy as np

from gptmesh.config import Config
from gptmesh.kernels.rounding import INT4_ERROR
from gptmesh.mesh.regions import in_bands
from gptmesh.model.decoder import decoder_of
from gptmesh.model.layers.linear import Linear
from gptmesh.model.layers.tables import TokenTable
from gptmesh.model.new_rows import ALL_TABLES, TABLES, GrownWeights, read_rows
from gptmesh.model.weights import (
    LazyWeights,
    Region,
    Weights,
    packing_of,
    weight_shapes,
    weight_specs,
    whole,
    without_adapters,
)

_INT4_TIES = 0.01  # The share of values that another machine may round the other way.


class _MergedWeights:
    def __init__(self, config: Config, weights: Weights) -> None:
        self.shapes, self._weights = weight_shapes(config), weights
        self._adapters = {
            f"{path}/{linear.kernel.name}": (path, linear.adapter)
            for path, linear in decoder_of(config).find(Linear)
            if linear.adapter
        }
        self._tables = {x.weight.name: x for _, x in decoder_of(config).find(TokenTable)}
        self._change = functools.lru_cache(maxsize=1)(self._change_of)  # A matrix is read in bands.

    def read(self, name: str, region: Region | None = None) -> np.ndarray:
        value = self._weights.read(name, region)
        if (table := self._tables.get(name)) and table.change:
            if table.trained_ids is None:
                return np.asarray(value + self._weights.read(table.change.name, region))
            rows, columns = region or whole(value.shape)
            change = self._weights.read(table.change.name)[:, columns]
            for token, row in zip(table.trained_ids, change, strict=True):
                if rows.start <= token < rows.stop:
                    value[token - rows.start] += row
        if name not in self._adapters:
            return value
        return np.asarray(value + self._change(name)[region or ...])

    def _change_of(self, name: str) -> np.ndarray:
        path, adapter = self._adapters[name]
        down, up = (self._weights.read(f"{path}/{x.name}") for x in (adapter.down, adapter.up))
        change = np.tensordot(down, up, 1)
        change *= np.float32(adapter.scale)
        return change


def merge_adapters(config: Config, weights: Weights) -> tuple[Config, Weights]:
    """A model without adapters that computes the same."""
    if not config.lora_rank:
        return config, weights
    return without_adapters(config), _MergedWeights(config, weights)


def other_base_weight(
    config: Config, weights: Weights, base: Weights, slack: float = 0.0
) -> str | None:
    """The first frozen weight that is not that of `base`, apart from the rows that are trained.

    `slack` is the share of a weight's largest element by which they may differ, unless rounded.
    """
    assert config.n_vocab is not None
    grown = GrownWeights(base, config.n_vocab, {})
    slack, specs = 1 / 127 if config.rounds_weights else slack, weight_specs(config)
    for name, shape in weight_shapes(config).items():
        held = grown.shapes.get(name, ())
        if held[1:] != shape[1:] or held < shape:  # The context may have been shortened.
            return name
        if name in TABLES and config.train_embeddings:
            continue
        distance = largest = 0.0
        for region in in_bands(whole(shape)) if name in ALL_TABLES else [whole(shape)]:
            ours, theirs = (of.read(name, region) for of in (weights, grown))
            apart = np.abs(ours - theirs)
            if name in TABLES:
                apart[np.isin(np.r_[region[0]], config.lora_token_ids)] = 0
            distance, largest = (
                np.maximum(distance, apart.max()),
                max(largest, np.abs(theirs).max()),
            )
        packing = packing_of(config, specs[name])
        if distance <= slack * largest:
            continue
        if not packing or packing.dtype != "int4" or distance > INT4_ERROR * largest:
            return name
        # Other weights could hide within int4's error, so theirs must round to ours.
        rounded = packing.read_rounded(theirs.__getitem__, whole(shape), shape)
        if np.mean(ours != rounded) > _INT4_TIES:
            return name
    return None


def stack_adapters(
    lower: Config, lower_weights: Weights, upper: Config, upper_weights: Weights
) -> tuple[Config, Weights]:
    """Two runs' adapters as one, where the upper was trained on the lower's merged weights."""
    targets = lower.lora_targets and upper.lora_targets
    config = upper.replace(
        init_from=lower.init_from,
        lora_rank=lower.lora_rank + upper.lora_rank,
        lora_alpha=None,
        lora_targets=targets and sorted({*(lower.lora_targets or ()), *targets}),
        lora_token_ids=[*lower.lora_token_ids, *upper.lora_token_ids],
        train_embeddings=lower.train_embeddings or upper.train_embeddings,
        weight_dtype=lower.weight_dtype if lower.rounds_weights else upper.weight_dtype,
        round_experts=lower.round_experts if lower.rounds_weights else upper.round_experts,
    )
    assert config.n_vocab is not None
    shapes = {name: spec.shape for name, spec in weight_specs(config).items()}
    base = GrownWeights(lower_weights, config.n_vocab, {})
    final = merge_adapters(upper, upper_weights)[1]

    def share(name: str, axis: int, run: Config, weights: Weights) -> np.ndarray:
        """One run's part of A or B, whose rank is at `axis`. Its scale goes into its B."""
        shape = list(shapes[name])
        shape[axis] = rank = run.lora_rank
        part = weights.read(name) if name in weights.shapes else np.zeros(shape, np.float32)
        return part * np.float32((run.lora_alpha or rank) / rank if name.endswith("b") else 1)

    def load(name: str) -> np.ndarray:
        if name.endswith(("/lora_a", "/lora_b")):
            axis = 0 if name.endswith("b") else -1
            runs = (lower, lower_weights), (upper, upper_weights)
            return np.concatenate([share(name, axis, *run) for run in runs], axis)
        table = name.removesuffix("_change")
        if config.train_embeddings:
            return np.asarray(final.read(table) - base.read(table))
        ids = config.lora_token_ids
        return np.asarray(read_rows(final, table, ids) - read_rows(base, table, ids))

    return config, OverBase(LazyWeights(shapes, load), base, weight_shapes(config))


class OverBase:
    """The frozen weights are read from the base by region, and the others from `trained`."""

    def __init__(self, trained: Weights, base: Weights, frozen: Container[str]) -> None:
        self.shapes, self._trained, self._base, self._frozen = trained.shapes, trained, base, frozen

    def read(self, name: str, region: Region | None = None) -> np.ndarray:
        return (self._base if name in self._frozen else self._trained).read(name, region)
