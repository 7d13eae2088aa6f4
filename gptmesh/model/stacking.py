"""Two runs' adapters as one, where the second was trained on the first's merged weights."""

import numpy as np

from gptmesh.config import Config
from gptmesh.model.adapters import merge_adapters
from gptmesh.model.new_rows import TABLES, GrownWeights, read_rows
from gptmesh.model.weights import Region, Weights, weight_specs


def stack_adapters(
    lower: Config, lower_weights: Weights, upper: Config, upper_weights: Weights
) -> tuple[Config, Weights]:
    """Adapters of the two ranks' sum on the lower one's base, that compute what the upper does."""
    targets = lower.lora_targets and upper.lora_targets
    config = upper.replace(
        init_from=lower.init_from,
        lora_rank=lower.lora_rank + upper.lora_rank,
        lora_alpha=None,
        lora_targets=targets and sorted({*(lower.lora_targets or ()), *targets}),
        lora_token_ids=[*lower.lora_token_ids, *upper.lora_token_ids],
        train_embeddings=lower.train_embeddings or upper.train_embeddings,
        weight_dtype=lower.weight_dtype if lower.rounds_weights else upper.weight_dtype,
    )
    return config, _StackedWeights(config, [(lower, lower_weights), (upper, upper_weights)])


class _StackedWeights:
    def __init__(self, config: Config, runs: list[tuple[Config, Weights]]) -> None:
        assert config.n_vocab is not None
        self.shapes = {name: spec.shape for name, spec in weight_specs(config).items()}
        self._config, self._runs = config, runs
        self._base = GrownWeights(runs[0][1], config.n_vocab, {})
        self._final = merge_adapters(*runs[1])[1]

    def read(self, name: str, region: Region | None = None) -> np.ndarray:
        if name.endswith(("/lora_a", "/lora_b")):
            return self._joined(name)[region or ...]
        if name in TABLES or (table := name.removesuffix("_change")) not in TABLES:
            return self._base.read(name, region)
        if self._config.train_embeddings:
            return np.asarray(self._final.read(table, region) - self._base.read(table, region))
        ids = self._config.lora_token_ids
        change = read_rows(self._final, table, ids) - read_rows(self._base, table, ids)
        return np.asarray(change[region or ...])

    def _joined(self, name: str) -> np.ndarray:
        """Each run's scale goes into its B."""
        is_b, parts = name.endswith("b"), []
        axis = 0 if is_b else -1
        for config, weights in self._runs:
            shape = list(self.shapes[name])
            shape[axis] = rank = config.lora_rank
            part = weights.read(name) if name in weights.shapes else np.zeros(shape, np.float32)
            parts.append(part * np.float32((config.lora_alpha or rank) / rank if is_b else 1))
        return np.concatenate(parts, axis)
