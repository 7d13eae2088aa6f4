"""A set of records as one ring of tokens, in which every document ends with end-of-text."""

import numpy as np
from numpy.typing import NDArray

from gptmesh.data.example import Tokens
from gptmesh.data.record_set import RecordSet


class TokenStream:
    """End-of-text is supplied where the records lack it: always last, and so also before 0."""

    def __init__(self, records: RecordSet, records_are_documents: bool) -> None:
        self._records = records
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

    def documents(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Where each document starts, and its length with the end-of-text that closes it."""
        if self._records_are_documents:
            edges = np.unique(self._starts)
        else:
            edges = np.union1d(self._records.eos_positions + 1, [0, self.length])
        return edges[:-1], np.diff(edges)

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
