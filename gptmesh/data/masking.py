"""Masked-token training (Devlin et al., 2019): which tokens of a row are hidden, and how."""

import numpy as np

from gptmesh.config import Config
from gptmesh.data.records import Tokens, unmark
from gptmesh.data.shuffle import mix, uniform
from gptmesh.errors import InputError

# Mixed into the seed, like the data sets' numbers, and so distinct from those.
_TRAINING, _VALIDATION = -2, -3
_CHOICE, _TREATMENT, _REPLACEMENT = range(3)


class Masking:
    """`n_data_ids` is the size of the data's vocabulary. The model's must hold `n_vocab` ids."""

    def __init__(self, config: Config, n_data_ids: int) -> None:
        self._config = config
        self._mask_id = n_data_ids if config.mlm_mask_id is None else config.mlm_mask_id
        reserved = {"mlm_mask_id": self._mask_id}
        if config.mlm_cls_token_id is not None:
            reserved["mlm_cls_token_id"] = config.mlm_cls_token_id
        self.n_vocab = max(n_data_ids - 1, *reserved.values()) + 1
        for key, token in reserved.items():
            if config.n_vocab is not None and token >= config.n_vocab:
                raise InputError(
                    f'{config.source}: "{key}" is {token}, outside the vocabulary of '
                    f'{config.n_vocab}. Set it to an id that the text never holds, or "n_vocab" '
                    f"to {self.n_vocab}."
                )
        if config.mlm_cls_token_id == self._mask_id:
            raise InputError(
                f'{config.source}: "mlm_cls_token_id" is {self._mask_id}, which is the mask\'s id. '
                'Change it, or "mlm_mask_id".'
            )
        self._ignored = np.unique([*config.mlm_mask_ignore_ids, *reserved.values()])
        self._n_replacements = n_data_ids - int((self._ignored < n_data_ids).sum())

    def apply(self, marked: Tokens, step: int | None, rows: range) -> tuple[Tokens, Tokens]:
        """The inputs and labels for these rows of a step or, with no step, of validation."""
        config = self._config
        # Validation has no seed, so that different runs are scored on the same masks.
        of_batch = mix(0, _VALIDATION) if step is None else mix(mix(config.seed, _TRAINING), step)
        if config.mlm_cls_token_id is not None:
            marked = np.insert(marked[:, :-1], 0, config.mlm_cls_token_id, axis=1)
        choice, treatment, replacement = (
            uniform([mix(mix(of_batch, row), purpose) for row in rows], marked.shape[1])
            for purpose in (_CHOICE, _TREATMENT, _REPLACEMENT)
        )
        chosen = (choice < config.mlm_mask_prob) & (marked >= 0) & ~np.isin(marked, self._ignored)
        changed = chosen & (treatment >= config.mlm_same_token_prob)
        swapped = changed & (treatment < config.mlm_same_token_prob + config.mlm_random_token_prob)
        tokens = unmark(marked)
        tokens[changed] = self._mask_id
        tokens[swapped] = self._nth_id_not_ignored(replacement[swapped] * self._n_replacements)
        return tokens, np.where(chosen, marked, np.int32(-1))

    def _nth_id_not_ignored(self, indices: np.ndarray) -> np.ndarray:
        others_below = self._ignored - np.arange(len(self._ignored))
        whole = indices.astype(np.int64)
        return whole + others_below.searchsorted(whole, "right")
