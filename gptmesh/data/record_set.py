"""The records of several files, as one sequence that can be read in any order."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gptmesh.data.example import Tokens, unmark
from gptmesh.data.manifest import RecordFile
from gptmesh.data.record_index import Caches, RecordIndex, load_indexes
from gptmesh.data.records import read_record
from gptmesh.data.token_files import TokenFile
from gptmesh.errors import InputError
from gptmesh.text_files import open_input

_CACHED_TOKENS = 1 << 24
_CACHED_RECORDS = 1 << 16


class RecordSet:
    def __init__(
        self, files: Sequence[RecordFile], n_vocab: int, eos_id: int, caches: Caches
    ) -> None:
        self.n_vocab, self.eos_id = n_vocab, eos_id
        self._files = files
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
        edges = np.concatenate(
            [index.unscored_edges + at for index, at in zip(indexes, file_starts, strict=True)]
        )
        # A marked run that continues in the next record has no edge at the boundary.
        edges, counts = np.unique(edges, return_counts=True)
        self._unscored_edges = edges[counts == 1]
        self.longest = int(self.lengths.max(initial=0))
        # If a stream was cut into records, only each file's last record is shorter.
        self.evenly_cut = all((index.lengths[:-1] == self.longest).all() for index in indexes)
        capacity = min(_CACHED_RECORDS, 1 + _CACHED_TOKENS // max(1, self.longest))
        self.read = functools.lru_cache(capacity)(self._read)

    def unscored_from(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """The number of consecutive marked tokens from each of these positions on."""
        following = self._unscored_edges.searchsorted(positions, "right")
        return np.where(following % 2, np.append(self._unscored_edges, 0)[following] - positions, 0)

    @property
    def has_unscored(self) -> bool:
        return len(self._unscored_edges) > 0

    def _check(self, file: RecordFile, index: RecordIndex) -> None:
        if file.sha256 not in (None, index.sha256):
            raise InputError(
                f"{file.path}: is cut off, or has changed since it was prepared. "
                "Restore the file, or prepare the data again."
            )
        self._require_known(index.largest_id, file)

    def _read(self, record: int) -> Tokens:
        file_number = int(self.first_records.searchsorted(record, "right")) - 1
        file, number = self._files[file_number], record - int(self.first_records[file_number])
        with open_input(file.path) as stream:
            stream.seek(int(self._offsets[file_number][number]))
            if isinstance(file, TokenFile):
                tokens = file.read(stream, int(self.lengths[record])).astype(np.int32)
            else:
                tokens, _ = read_record(stream, file.path, number)
        if len(tokens) != self.lengths[record]:
            raise InputError(f"{file.path}: has changed since it was indexed. Restore the file.")
        self._require_known(int(unmark(tokens).max(initial=-1)), file)
        return tokens

    def _require_known(self, token: int, file: RecordFile) -> None:
        if token >= self.n_vocab:
            read_as = f"read as {file.format}, " if isinstance(file, TokenFile) else ""
            raise InputError(
                f"{file.path}: {read_as}holds the token id {token}, outside the vocabulary of "
                f'{self.n_vocab}. Set "n_vocab" to the size of the tokenizer that wrote it.'
            )
