"""The ways to cut a data set into rows of at most `n_ctx + 1` tokens: one class for each mode."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from gptmesh.config import DatasetRef
from gptmesh.data.datasets import Dataset
from gptmesh.data.example import Tokens
from gptmesh.data.record_set import RecordSet
from gptmesh.data.shuffle import EpochOrder, mix
from gptmesh.data.token_stream import TokenStream

_OFFSETS = -1  # Mixed into the seed, so that windows' offsets are independent of the shuffle.


class Rows(Protocol):
    n_rows: int  # How many training rows the data fills before it must repeat.

    def train_row(self, position: int) -> Tokens:
        """That row of the endless training sequence."""

    def eval_rows(self) -> Iterator[Tokens]:
        """Rows in which each token is a target once."""


class StoredRows(Rows, Protocol):
    """Rows that lie side by side in the files: those of no mode, and of `chunks`."""

    file_edges: list[int]  # The first row of each file, and then `n_rows`.

    def stored_row(self, row: int) -> Tokens: ...


def rows_for_mode(
    records: RecordSet, dataset: Dataset, ref: DatasetRef, n_ctx: int, seed: int
) -> Rows:
    mode, packed = ref.mode, dataset.packed
    # Nothing in GPT-Neo's files says whether they hold chunks or documents, but their lengths do.
    mostly_full = (records.lengths == records.longest).sum() > max(1, len(records.lengths) / 2)
    chunked = records.evenly_cut and (mostly_full or records.longest == n_ctx + 1)
    fits_context = chunked and not packed and (records.longest - 1) % n_ctx == 0
    if mode == "chunks" or (mode is None and fits_context):
        return Chunks(records, n_ctx, seed)
    stitched = mode in ("documents_fixed", "documents_random")
    stream = TokenStream(records, not packed and (stitched or not chunked), dataset.bos_id)
    if stitched:
        return Stitched(stream, n_ctx, seed, ref.stitch, mode == "documents_random")
    if mode == "slices":
        return Slices(stream, n_ctx, seed)
    return Packed(stream, n_ctx, seed)


class Packed:
    """Windows side by side on the stream. Each epoch starts them at another offset."""

    def __init__(self, stream: TokenStream, n_ctx: int, seed: int) -> None:
        self._stream, self._n_ctx, self._seed = stream, n_ctx, mix(seed, _OFFSETS)
        self.n_rows = max(0, stream.n_tokens - 1) // n_ctx
        self._order = EpochOrder(self.n_rows, seed)
        self.file_edges = np.minimum(-(-stream.file_edges // n_ctx), self.n_rows).tolist()

    def stored_row(self, row: int) -> Tokens:
        return self._stream.read(row * self._n_ctx, self._n_ctx + 1)

    def train_row(self, position: int) -> Tokens:
        origin = mix(self._seed, position // self.n_rows)
        return self._stream.read(origin + self._order[position] * self._n_ctx, self._n_ctx + 1)

    def eval_rows(self) -> Iterator[Tokens]:
        return _consecutive_rows(self._stream, self._n_ctx)


class Chunks:
    """Ready-cut records. A longer one gives several rows; its first token is only an input."""

    def __init__(self, records: RecordSet, n_ctx: int, seed: int) -> None:
        self._records, self._n_ctx = records, n_ctx
        rows_per_record = -(-np.maximum(records.lengths - 1, 0) // n_ctx)
        self._first_rows = np.concatenate([[0], np.cumsum(rows_per_record)])
        self.n_rows = int(self._first_rows[-1])
        self._order = EpochOrder(self.n_rows, seed)
        self.file_edges = self._first_rows[records.first_records].tolist()

    def train_row(self, position: int) -> Tokens:
        return self.stored_row(self._order[position])

    def eval_rows(self) -> Iterator[Tokens]:
        return map(self.stored_row, range(self.n_rows))

    def stored_row(self, row: int) -> Tokens:
        record = int(self._first_rows.searchsorted(row, "right")) - 1
        start = (row - int(self._first_rows[record])) * self._n_ctx
        return self._records.read(record)[start : start + self._n_ctx + 1]


class Stitched:
    """Joins `stitch` documents and takes one window, from their start or from anywhere."""

    def __init__(
        self, stream: TokenStream, n_ctx: int, seed: int, stitch: int | None, anywhere: bool
    ) -> None:
        self._stream, self._n_ctx, self._anywhere = stream, n_ctx, anywhere
        self._seed = mix(seed, _OFFSETS)
        self._starts, self._lengths, *_ = stream.documents()
        n_documents = len(self._starts)
        # By default, as many documents of average length as fill a row.
        self._stitch = stitch or 1 + n_ctx * n_documents // max(1, stream.length)
        self._order = EpochOrder(n_documents, seed)
        self.n_rows = max(n_documents // self._stitch, (stream.n_tokens - 1) // n_ctx)

    def train_row(self, position: int) -> Tokens:
        documents = [self._order[position * self._stitch + i] for i in range(self._stitch)]
        starts, lengths = self._starts[documents].tolist(), self._lengths[documents].tolist()
        if self._stream.eos_is_bos:  # Then it is stored only as the end of the document before.
            starts[0], lengths[0] = starts[0] - 1, lengths[0] + 1
        wanted = self._n_ctx + 1
        spare = max(0, sum(lengths) - wanted)
        skip = mix(self._seed, position) % (spare + 1) if self._anywhere else 0
        parts = []
        for start, length in zip(starts, lengths, strict=True):
            if (count := min(length - skip, wanted)) > 0:
                parts.append(self._stream.read(start + skip, count))
                wanted -= count
            skip = max(0, skip - length)
        return np.concatenate(parts)

    def eval_rows(self) -> Iterator[Tokens]:
        return _consecutive_rows(self._stream, self._n_ctx)


class Slices:
    """One document a row. A longer one gives a slice, as often an epoch as it fills a row."""

    def __init__(self, stream: TokenStream, n_ctx: int, seed: int) -> None:
        self._stream, self._n_ctx, self._seed = stream, n_ctx, mix(seed, _OFFSETS)
        self._starts, self._lengths = stream.documents().after_bos()
        self._first_rows = np.concatenate([[0], np.cumsum(-(-self._lengths // n_ctx))])
        self.n_rows = int(self._first_rows[-1])
        self._order = EpochOrder(self.n_rows, seed)

    def train_row(self, position: int) -> Tokens:
        row = self._order[position]
        document = int(self._first_rows.searchsorted(row, "right")) - 1
        first_row, end_row = self._first_rows[document : document + 2].tolist()
        start, length = int(self._starts[document]), int(self._lengths[document])
        # Each of a document's rows draws a token from its own share of the document.
        drawn = (row - first_row) * length + mix(self._seed, position) % length
        token = start + drawn // (end_row - first_row)
        # Centre the slice on that token as far as the document allows, so that the document's
        # first and last tokens are trained on as often as the others.
        count = min(length, self._n_ctx)
        first_target = min(max(token - count // 2, start), start + length - count)
        return self._stream.read(first_target - 1, count + 1)

    def eval_rows(self) -> Iterator[Tokens]:
        for start, length in zip(self._starts.tolist(), self._lengths.tolist(), strict=True):
            end = min(start + length, self._stream.n_tokens)
            yield from _covering_rows(self._stream, start, end, self._n_ctx)


def _consecutive_rows(stream: TokenStream, n_ctx: int) -> Iterator[Tokens]:
    return _covering_rows(stream, int(stream.stores_bos), stream.n_tokens, n_ctx)


def _covering_rows(stream: TokenStream, start: int, end: int, n_ctx: int) -> Iterator[Tokens]:
    for first_target in range(start, end, n_ctx):
        yield stream.read(first_target - 1, min(n_ctx, end - first_target) + 1)
