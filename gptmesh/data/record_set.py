"""The records of several files, as one sequence that can be read in any order."""

import functools
from collections.abc import Sequence

import numpy as np

from gptmesh.data.example import Tokens, unmark
from gptmesh.data.manifest import RecordFile
from gptmesh.data.record_index import Caches, RecordIndex, load_indexes
from gptmesh.data.records import read_record
from gptmesh.data.text_files import open_input
from gptmesh.errors import InputError

_CACHED_TOKENS = 1 << 24
_CACHED_RECORDS = 1 << 16


class RecordSet:
    def __init__(
        self, files: Sequence[RecordFile], n_vocab: int, eos_id: int, caches: Caches
    ) -> None:
        self.n_vocab, self.eos_id = n_vocab, eos_id
        self._paths = [file.path for file in files]
        indexes = load_indexes(files, eos_id, caches)
        for file, index in zip(files, indexes, strict=True):
            self._check(file, index)
        self._offsets = [index.offsets for index in indexes]
        self.first_records = np.cumsum([0, *map(len, self._offsets)])
        self.checksums = [index.sha256 for index in indexes]
        self.lengths = np.concatenate([index.lengths for index in indexes])
        self.n_tokens = int(self.lengths.sum())
        file_starts = np.cumsum([0, *(index.lengths.sum() for index in indexes[:-1])])
        self.eos_positions = np.concatenate(
            [index.eos_positions + start for index, start in zip(indexes, file_starts, strict=True)]
        )
        self.longest = int(self.lengths.max(initial=0))
        # A cutter leaves a shorter record at the end of a file, and nowhere else.
        self.evenly_cut = all((index.lengths[:-1] == self.longest).all() for index in indexes)
        capacity = min(_CACHED_RECORDS, 1 + _CACHED_TOKENS // max(1, self.longest))
        self.read = functools.lru_cache(capacity)(self._read)

    def _check(self, file: RecordFile, index: RecordIndex) -> None:
        if file.sha256 not in (None, index.sha256):
            raise InputError(
                f"{file.path}: is cut off, or has changed since it was prepared. "
                "Restore the file, or prepare the data again."
            )
        self._require_known(index.largest_id, file.path)

    def _read(self, record: int) -> Tokens:
        file_number = int(self.first_records.searchsorted(record, "right")) - 1
        path, number = self._paths[file_number], record - int(self.first_records[file_number])
        with open_input(path) as file:
            file.seek(int(self._offsets[file_number][number]))
            tokens, _ = read_record(file, path, number)
        if len(tokens) != self.lengths[record]:
            raise InputError(f"{path}: has changed since it was indexed. Restore the file.")
        self._require_known(int(unmark(tokens).max(initial=-1)), path)
        return tokens

    def _require_known(self, token: int, path: str) -> None:
        if token >= self.n_vocab:
            raise InputError(
                f"{path}: holds the token id {token}, outside the vocabulary of {self.n_vocab}. "
                'Set "n_vocab" to the size of the tokenizer that wrote these records.'
            )
