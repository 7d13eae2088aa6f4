"""Folding LoRA adapters, and trained rows of tokens, into the weights that they stand beside."""

import numpy as np

from gptmesh.config import Config
from gptmesh.model.decoder import decoder_of
from gptmesh.model.layers.linear import Linear
from gptmesh.model.layers.tables import TokenTable
from gptmesh.model.new_rows import TABLES, GrownWeights
from gptmesh.model.weights import Region, Weights, weight_shapes, whole, without_adapters


class _MergedWeights:
    def __init__(self, config: Config, weights: Weights) -> None:
        self.shapes, self._weights = weight_shapes(config), weights
        self._adapters = {
            f"{path}/{linear.kernel.name}": (path, linear.adapter)
            for path, linear in decoder_of(config).find(Linear)
            if linear.adapter
        }
        self._tables = {x.weight.name: x for _, x in decoder_of(config).find(TokenTable)}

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
        path, adapter = self._adapters[name]
        down, up = (self._weights.read(f"{path}/{x.name}") for x in (adapter.down, adapter.up))
        change = np.tensordot(down, up, 1)[region or ...] * np.float32(adapter.scale)
        return np.asarray(value + change)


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
    grown, slack = (
        GrownWeights(base, config.n_vocab, {}),
        1 / 127 if config.rounds_weights else slack,
    )
    for name, shape in weight_shapes(config).items():
        held = grown.shapes.get(name, ())
        if held[1:] != shape[1:] or held < shape:  # The context may have been shortened.
            return name
        if name in TABLES and config.train_embeddings:
            continue
        ours, theirs = (of.read(name, whole(shape)) for of in (weights, grown))
        distance = np.abs(ours - theirs)
        if name in TABLES:
            distance[list(config.lora_token_ids)] = 0
        if distance.max() > slack * np.abs(theirs).max():
            return name
    return None
