"""A set of records as one ring of tokens, in which every document ends with end-of-text."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gptmesh.data.example import Tokens
from gptmesh.data.record_set import RecordSet


class Documents(NamedTuple):
    starts: NDArray[np.int64]
    lengths: NDArray[np.int64]  # From the BOS token, if one is stored, to end-of-text.
    n_bos: NDArray[np.int64]  # 1 or 0.
    n_prompt: NDArray[np.int64]

    def after_bos(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Starts and lengths such that the token before each start is a row's first input."""
        return self.starts + self.n_bos, self.lengths - self.n_bos


class TokenStream:
    """Adds end-of-text where the records lack it. The last token is one, and so is position -1."""

    def __init__(self, records: RecordSet, records_are_documents: bool, bos_id: int | None) -> None:
        self._records = records
        self.eos_is_bos = bos_id == records.eos_id
        self.stores_bos = bos_id is not None and not self.eos_is_bos
        self._eos = np.array([records.eos_id], np.int32)
        self._records_are_documents = records_are_documents
        ends_document = records.lengths > 0
        if not records_are_documents:
            ends_document[np.flatnonzero(ends_document)[:-1]] = False
        last_tokens = np.cumsum(records.lengths) - 1
        needs_eos = ends_document & ~np.isin(last_tokens, records.eos_positions)
        self._starts = np.concatenate([[0], np.cumsum(records.lengths + needs_eos)])
        self.length = int(self._starts[-1])
        self.file_edges = self._starts[records.first_records]
        closing_eos_supplied = int(needs_eos[ends_document][-1:].sum())
        self.n_tokens = self.length - closing_eos_supplied

    def documents(self) -> Documents:
        if self._records_are_documents:
            edges = np.unique(self._starts)
            in_records = np.unique(np.cumsum([0, *self._records.lengths]))
        else:
            edges = in_records = np.union1d(self._records.eos_positions + 1, [0, self.length])
        lengths = np.diff(edges)
        unscored = np.minimum(self._records.unscored_from(in_records[:-1]), lengths - 1)
        n_bos = np.minimum(unscored, int(self.stores_bos))
        return Documents(edges[:-1], lengths, n_bos, unscored - n_bos)

    def read(self, start: int, count: int) -> Tokens:
        parts = []
        while count > 0:
            start %= self.length
            record = int(self._starts.searchsorted(start, "right")) - 1
            offset = start - int(self._starts[record])
            part = self._records.read(record)[offset : offset + count]
            parts.append(part if len(part) else self._eos)
            start += len(parts[-1])
            count -= len(parts[-1])
        return parts[0] if len(parts) == 1 else np.concatenate(parts)
