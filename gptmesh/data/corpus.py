"""The batches of a run: its data sets, cut into rows, mixed and padded."""

import hashlib
import itertools
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from gptmesh.config import Config, DatasetRef
from gptmesh.data.datasets import Dataset, find_dataset
from gptmesh.data.example import Tokens, unmark
from gptmesh.data.manifest import RecordFile
from gptmesh.data.masking import Masking
from gptmesh.data.mixing import FileAfterFile, Rotation, Weighted
from gptmesh.data.record_index import Caches
from gptmesh.data.record_set import RecordSet
from gptmesh.data.rows import Rows, StoredRows, rows_for_mode
from gptmesh.data.shuffle import mix
from gptmesh.data.tokenizer import Tokenizer
from gptmesh.data.vocabulary import Vocabulary
from gptmesh.errors import InputError
from gptmesh.waiting import waiting

_log = logging.getLogger(__name__)


class Batch(NamedTuple):
    tokens: Tokens  # [rows, n_ctx]
    # [rows, n_ctx]: the next token or, in masked-token training, the original of a chosen one.
    # It is -1 where none is scored.
    labels: Tokens


class _OpenPart(NamedTuple):
    dataset: Dataset
    ref: DatasetRef
    records: RecordSet
    rows: Rows


@waiting("Opening and indexing the records")
def open_corpus(config: Config, caches: Caches, eval_only: bool = False) -> "Corpus":
    """Opens and checks `config.datasets`. Seek indexes are kept in the folders of `caches`."""
    if not config.datasets:
        raise InputError('there is no data. Give text with --data, or set "datasets".')
    datasets = [
        find_dataset(ref.name, config.config_dir, need_train=not eval_only)
        for ref in config.datasets
    ]
    vocabulary = Vocabulary(datasets, config.n_vocab, config.eos_id)
    refs = _as_stored(config.datasets) if config.reads_in_order else config.datasets

    def open_part(number: int, files: Sequence[RecordFile]) -> _OpenPart:
        dataset, ref, seed = datasets[number], refs[number], mix(config.seed, number)
        if not files:
            raise InputError(f'{dataset.origin}: has no training records. Give it a "path".')
        records = RecordSet(files, vocabulary.n_vocab, vocabulary.eos_id, caches)
        rows = rows_for_mode(records, ref.mode, ref.stitch, dataset.packed, config.n_ctx, seed)
        return _OpenPart(dataset, ref, records, rows)

    train = []
    if not eval_only:
        train = [open_part(number, dataset.train_files) for number, dataset in enumerate(datasets)]
        _require_one_batch(train, config)
    validation: dict[str, Rows] = {}
    for number, dataset in enumerate(datasets):
        if dataset.eval_files:
            part = open_part(number, dataset.eval_files)
            if part.records.n_tokens == 0:
                raise InputError(
                    f'{dataset.origin}: "eval_path" holds 0 tokens. Fill it, or leave it out.'
                )
            names = (f"{dataset.name}_{i}" if i > 1 else dataset.name for i in itertools.count(1))
            validation[next(name for name in names if name not in validation)] = part.rows
    return Corpus(config, vocabulary, train, validation)


class Corpus:
    """Made by `open_corpus`."""

    def __init__(
        self,
        config: Config,
        vocabulary: Vocabulary,
        train: Sequence[_OpenPart],
        validation: dict[str, Rows],
    ) -> None:
        self._vocabulary, self._validation, self._n_ctx = vocabulary, validation, config.n_ctx
        self._batch_size = config.train_batch_size
        self._mixture, self._train = _training_order(config, train)
        self._masking = Masking(config, vocabulary.n_data_ids) if config.mlm_training else None
        self.n_vocab = max(vocabulary.n_vocab, self._masking.n_vocab if self._masking else 0)
        self.eos_id = vocabulary.eos_id
        self.eval_sets = list(validation)
        self.n_train_tokens = sum(part.records.n_tokens for part in train)
        content = json.dumps([self.eos_id, [part.records.checksums for part in train]])
        self.fingerprint = hashlib.sha256(content.encode()).hexdigest()[:32]
        # GPT-Neo's padding id may lie outside the vocabulary, where it has no embedding.
        padding = self.n_vocab if config.padding_id is None else config.padding_id
        self._padding = padding if padding < self.n_vocab else self.eos_id

    @property
    def tokenizer(self) -> Tokenizer | None:
        """Loaded on first use. None if the data names no tokenizer."""
        return self._vocabulary.tokenizer

    def train_batch(self, step: int, rows: range | None = None) -> Batch:
        """The batch of a step, counted from 0, or only those rows of it.

        It depends on the seed and the data alone.
        """
        if not self._train:
            raise RuntimeError("a corpus opened with eval_only has no training batches")
        step, rows = int(step), range(self._batch_size) if rows is None else rows
        draws = self._mixture.draws(step)
        wanted = (draws[row] for row in rows)
        keys = self._masking.training_keys(step, rows) if self._masking else []
        return self._batch([self._train[dataset](row) for dataset, row in wanted], keys)

    def eval_batches(self, name: str, batch_size: int) -> Iterator[Batch]:
        """Scores each validation token once. The last batch may have fewer rows."""
        rows, numbers = self._validation[name].eval_rows(), range(0)
        while batch := list(itertools.islice(rows, batch_size)):
            numbers = range(numbers.stop, numbers.stop + len(batch))
            keys = self._masking.validation_keys(numbers) if self._masking else []
            yield self._batch(batch, keys)

    def _batch(self, rows: Sequence[Tokens], masking_keys: Sequence[int]) -> Batch:
        marked = np.full((len(rows), self._n_ctx + 1), ~self._padding, np.int32)
        for padded, row in zip(marked, rows, strict=True):
            padded[: len(row)] = row
        if self._masking:  # A row's first token belongs to the row before it.
            return Batch(*self._masking.apply(marked[:, 1:], masking_keys))
        return Batch(unmark(marked[:, :-1]), np.maximum(marked[:, 1:], -1))


def _as_stored(refs: Sequence[DatasetRef]) -> tuple[DatasetRef, ...]:
    plain = tuple(
        DatasetRef(ref.name, mode=ref.mode if ref.mode == "chunks" else None) for ref in refs
    )
    if plain != tuple(refs):
        _log.info(
            '"input_fn" is "sequential_input", so the stitch, mode and weight in "datasets" '
            "have no effect."
        )
    return plain


def _training_order(
    config: Config, parts: Sequence[_OpenPart]
) -> tuple[FileAfterFile | Rotation | Weighted, list[Callable[[int], Tokens]]]:
    """What draws each row of a batch, and for each data set what reads a drawn row."""
    batch_size = config.train_batch_size
    if config.reads_in_order:
        stored = [cast(StoredRows, part.rows) for part in parts]
        seed = config.seed if config.shuffle_input_filenames else None
        order = FileAfterFile([rows.file_edges for rows in stored], batch_size, seed)
        return order, [rows.stored_row for rows in stored]
    readers: list[Callable[[int], Tokens]] = [part.rows.train_row for part in parts]
    if config.dataset_mixing == "rotation":
        return Rotation(len(parts), batch_size), readers
    return Weighted([part.ref.weight for part in parts], batch_size), readers


def _require_one_batch(parts: Sequence[_OpenPart], config: Config) -> None:
    batch_size = config.train_batch_size
    take_turns = config.dataset_mixing == "rotation" and not config.reads_in_order
    for part in parts:
        shares_batches = not take_turns and part.rows.n_rows > 0
        n_rows = sum(p.rows.n_rows for p in parts) if shares_batches else part.rows.n_rows
        if n_rows < batch_size:
            raise InputError(
                f"{part.dataset.origin}: its {part.records.n_tokens:,} training tokens fill "
                f"{part.rows.n_rows:,} rows of {config.n_ctx:,}, and one batch takes "
                f'{batch_size:,} rows. Add text, or lower "n_ctx" or "train_batch_size".'
            )
