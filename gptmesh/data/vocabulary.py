"""The one vocabulary that a run's data sets and its config must agree on."""

import functools
from collections.abc import Sequence

from gptmesh.data.datasets import Dataset
from gptmesh.errors import InputError
from gptmesh.tokenizer.loading import load_tokenizer
from gptmesh.tokenizer.tokenizer import Tokenizer


class Vocabulary:
    """Loads a tokenizer only if it must, since records can be trained on without one."""

    def __init__(
        self, datasets: Sequence[Dataset], n_vocab: int | None, eos_id: int | None
    ) -> None:
        """`n_vocab` and `eos_id` are the config's. The data's own come first."""
        self._named = [dataset for dataset in datasets if dataset.tokenizer]
        self._origin = datasets[0].origin
        stated_n_vocab, stated_eos_id = _stated(datasets, "n_vocab"), _stated(datasets, "eos_id")
        self._stated_n_vocab = stated_n_vocab
        self._given_eos_id = eos_id if stated_eos_id is None else stated_eos_id
        self._require_one_tokenizer()
        self.n_vocab = self._settle("n_vocab", stated_n_vocab or n_vocab)
        self.eos_id = self._settle("eos_id", self._given_eos_id)
        if n_vocab is not None and n_vocab < self.n_vocab:
            raise InputError(
                f'{self._origin}: has a vocabulary of {self.n_vocab}, but the config\'s "n_vocab" '
                f"is {n_vocab}. Raise it, or leave it out."
            )
        if eos_id not in (None, self.eos_id):
            raise InputError(
                f'{self._origin}: ends texts with id {self.eos_id}, but the config\'s "eos_id" is '
                f"{eos_id}. Leave it out, or prepare the data with the model's tokenizer."
            )
        if self.eos_id >= self.n_vocab:
            raise InputError(
                f'{self._origin}: "eos_id" is {self.eos_id}, outside the vocabulary of '
                f'{self.n_vocab}. Correct it, or "n_vocab".'
            )

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        return self._load(self._named[0]) if self._named else None

    @property
    def n_data_ids(self) -> int:
        """`n_vocab`, without the unused ids that a larger `n_vocab` in the config adds."""
        if self._stated_n_vocab is None and self.tokenizer:
            return min(self.tokenizer.n_vocab, self.n_vocab)
        return self.n_vocab

    def _load(self, dataset: Dataset) -> Tokenizer:
        tokenizer = load_tokenizer(str(dataset.tokenizer), self._given_eos_id)
        if dataset.tokenizer_fingerprint not in (None, tokenizer.fingerprint):
            raise InputError(
                f"{dataset.tokenizer}: is not the tokenizer that the data was prepared with. "
                "Restore it, or prepare the data again."
            )
        return tokenizer

    def _require_one_tokenizer(self) -> None:
        for other in self._named[1:]:
            first = self._named[0]
            if other.tokenizer == first.tokenizer or self.tokenizer is None:
                continue
            if not self._load(other).agrees_with(self.tokenizer):
                raise _different_tokenizers(first, other, "their ids stand for other text")

    def _settle(self, key: str, given: int | None) -> int:
        if given is not None:
            return given
        if self.tokenizer is None:
            raise InputError(f'{self._origin}: has neither "{key}" nor "tokenizer_path". Add one.')
        return int(getattr(self.tokenizer, key))


def _stated(datasets: Sequence[Dataset], key: str) -> int | None:
    stating = {getattr(d, key): d for d in datasets if getattr(d, key) is not None}
    if len(stating) > 1:
        (a, first), (b, second), *_ = stating.items()
        raise _different_tokenizers(first, second, f'"{key}" is {a} and {b}')
    return next(iter(stating), None)


def _different_tokenizers(first: Dataset, second: Dataset, sign: str) -> InputError:
    return InputError(
        f"{first.origin} and {second.origin} have different tokenizers ({sign}). "
        "Prepare both with the same one."
    )
