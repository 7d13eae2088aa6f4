"""The ways to cut a data set into rows of at most `n_ctx + 1` tokens: a class for each mode.

Each has `n_rows`, which the data fills before it must repeat; `train_row`, from an endless
sequence; and `eval_rows`, in which each token is a target once. Where rows lie side by side in the
files, `stored_row` reads one, and `file_edges` has each file's first and then `n_rows`.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gptmesh.config import DatasetRef
from gptmesh.data.datasets import Dataset
from gptmesh.data.record_index import RecordSet
from gptmesh.data.records import Integers, Tokens, unmark
from gptmesh.data.shuffle import EpochOrder, mix

ExampleRow = list[Tokens]  # An example of n tokens takes n - 1 positions: its last is a target.

_OFFSETS = -1  # Mixed into the seed, so that windows' offsets are independent of the shuffle.


class Documents(NamedTuple):
    starts: Integers
    lengths: Integers  # From the BOS token, if one is stored, to end-of-text.
    n_bos: Integers  # 1 or 0.
    n_prompt: Integers

    def after_bos(self) -> tuple[Integers, Integers]:
        """Starts and lengths such that the token before each start is a row's first input."""
        return self.starts + self.n_bos, self.lengths - self.n_bos


class TokenStream:
    """Records as one ring of tokens, with end-of-text added where a document lacks it."""

    def __init__(self, records: RecordSet, records_are_documents: bool, bos_id: int | None) -> None:
        self._records, self._records_are_documents = records, records_are_documents
        self.eos_is_bos = bos_id == records.eos_id
        self.stores_bos = bos_id is not None and not self.eos_is_bos
        self._eos = np.array([records.eos_id], np.int32)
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

    def covering_rows(self, n_ctx: int, start: int, count: int | None = None) -> Iterator[Tokens]:
        """Rows whose targets are `count` tokens from `start` on, or all the rest."""
        end = self.n_tokens if count is None else min(start + count, self.n_tokens)
        for first_target in range(start, end, n_ctx):
            yield self.read(first_target - 1, min(n_ctx, end - first_target) + 1)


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
        return self._stream.covering_rows(self._n_ctx, int(self._stream.stores_bos))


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
        return self._stream.covering_rows(self._n_ctx, int(self._stream.stores_bos))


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
            yield from self._stream.covering_rows(self._n_ctx, start, length)


class Stored(NamedTuple):
    """Examples as they lie in the records."""

    lengths: Integers
    n_prompt: Integers
    read: Callable[[int], Tokens]

    @classmethod
    def one_a_record(cls, records: RecordSet) -> "Stored":
        starts = np.cumsum(records.lengths) - records.lengths
        return cls(records.lengths.astype(np.int64), records.unscored_from(starts), records.read)

    @classmethod
    def in_stream(cls, stream: TokenStream) -> "Stored":
        """Prepared data before version 3 has prompts and completions joined like documents."""
        documents = stream.documents()
        starts, lengths = documents.after_bos()

        def read(number: int) -> Tokens:
            tokens = stream.read(int(starts[number]) - 1, int(lengths[number]) + 1)
            return np.concatenate([~unmark(tokens[:1]), tokens[1:]])

        return cls(lengths + 1, documents.n_prompt + 1, read)


class Examples:
    """A group of `group_size` examples shares a prompt and a row.

    What is too long for a row loses its end. If that would leave no trained token, it first loses
    the start of its prompt, but for the very first token. A pair that is then equal is left out.
    """

    def __init__(self, stored: Stored, group_size: int, n_ctx: int) -> None:
        self._read, self._group_size, self._n_ctx = stored.read, group_size, n_ctx
        whole = stored.lengths.reshape(-1, group_size)
        n_prompt = stored.n_prompt.reshape(whole.shape).min(axis=1)
        share = n_ctx // group_size + 1  # The tokens that each example of a group can count on.
        kept_prompt = np.maximum(share - (whole.max(axis=1) - n_prompt), share // 2)
        hides_answer = ((whole - 1).sum(axis=1) > n_ctx) & (n_prompt >= share)
        self._prompt_cuts = np.where(hides_answer, n_prompt - kept_prompt, 0)
        lengths = whole - self._prompt_cuts[:, None]
        others = (lengths - 1).sum(axis=1, keepdims=True) - (lengths - 1)
        self._lengths = np.minimum(lengths, np.maximum(share, n_ctx + 1 - others))
        sizes, self.cuts = (self._lengths - 1).sum(axis=1), (whole - self._lengths).sum(axis=1)
        self._longest = int((sizes + self.cuts).max(initial=0))
        cut_pairs = np.flatnonzero(self.cuts).tolist() if group_size == 2 else []
        equal = [
            group for group in cut_pairs if len({x.tobytes() for x in self._group(group)}) == 1
        ]
        self._kept, self.n_made_equal = np.delete(np.arange(len(sizes)), equal), len(equal)
        self.sizes: Integers = sizes[self._kept]

    def note_on_cuts(self) -> str | None:
        if not self.cuts.any():
            return None
        equal = f", and {self.n_made_equal:,} pairs that differ only there are left out"
        return (
            f"{np.count_nonzero(self.cuts):,} of {len(self.cuts):,} examples are longer than a row "
            f"of {self._n_ctx:,}, so {self.cuts.sum():,} tokens are cut"
            f'{equal * bool(self.n_made_equal)}. An "n_ctx" of {self._longest:,} keeps all.'
        )

    def read(self, groups: Sequence[int]) -> ExampleRow:
        return [tokens for group in groups for tokens in self._group(int(self._kept[group]))]

    def _group(self, group: int) -> ExampleRow:
        first, cut = group * self._group_size, slice(1, 1 + self._prompt_cuts[group])
        lengths = enumerate(self._lengths[group].tolist(), first)
        return [np.delete(self._read(number), cut)[:length] for number, length in lengths]


class ExampleRows:
    """Whole conversations, completions or preferences. An epoch has each once.

    The rows are planned once, from the sizes alone. Each epoch shuffles them, and shuffles the
    examples of each size among themselves. Empty rows round it up to a multiple of `batch_size`.
    """

    def __init__(
        self, examples: Examples, n_ctx: int, seed: int, batch_size: int, pack: bool, in_order: bool
    ) -> None:
        self.examples, self._seed, sizes = examples, seed, examples.sizes
        self._by_size = np.argsort(sizes, kind="stable")
        self._counts = np.bincount(sizes)
        self._first_of_size = np.cumsum(self._counts) - self._counts
        # An example's rank is its index in `_by_size`. Row r holds ranks[edges[r] : edges[r + 1]].
        if pack and not in_order:
            self._ranks, self._edges = _pack_tightly(self._counts, n_ctx)
        else:
            self._ranks = np.argsort(self._by_size)
            self._edges = _pack_in_order(sizes, n_ctx) if pack else np.arange(len(sizes) + 1)
        self._n_filled = len(self._edges) - 1
        self.n_rows = self._n_filled + -self._n_filled % batch_size
        self._order = EpochOrder(self.n_rows, seed)
        self.file_edges = [0, self.n_rows]
        self.filled_share = float(sizes.sum() / (self.n_rows * n_ctx))

    def stored_row(self, row: int) -> ExampleRow:
        return self.examples.read(self._by_size[self._ranks_in(row)].tolist())

    def train_row(self, position: int) -> ExampleRow:
        epoch, groups = position // self.n_rows, []
        for rank in self._ranks_in(self._order[position]).tolist():
            size = int(self.examples.sizes[self._by_size[rank]])
            first, count = int(self._first_of_size[size]), int(self._counts[size])
            order = EpochOrder(count, mix(self._seed, size))
            groups.append(int(self._by_size[first + order[epoch * count + rank - first]]))
        return self.examples.read(groups)

    def eval_rows(self) -> Iterator[ExampleRow]:
        """Shuffled, so that a limit on the batches does not favour long examples."""
        order = EpochOrder(self._n_filled, 0)
        return (self.stored_row(order[row]) for row in range(self._n_filled))

    def _ranks_in(self, row: int) -> Integers:
        return self._ranks[slice(*self._edges[row : row + 2]) if row < self._n_filled else slice(0)]


Rows = Packed | Chunks | Stitched | Slices | ExampleRows


def rows_for_mode(
    records: RecordSet, dataset: Dataset, ref: DatasetRef, n_ctx: int, seed: int
) -> Rows:
    mode, packed = ref.mode, dataset.is_one_stream()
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


def _pack_in_order(sizes: Integers, n_ctx: int) -> Integers:
    edges, room = [], 0
    for number, size in enumerate(sizes.tolist()):
        if size > room:
            edges.append(number)
            room = n_ctx
        room -= size
    return np.array([*edges, len(sizes)])


def _pack_tightly(counts: Integers, n_ctx: int) -> tuple[Integers, Integers]:
    """From the number of examples of each size: the ranks row after row, and the rows' edges.

    A row takes the longest example that is left, and others that fill it best. Its pattern of
    sizes is then repeated while they last, so the work hardly grows with the number of examples.
    """
    left, next_rank = counts.copy(), np.cumsum(counts) - counts
    ranks, n_in_rows = [], [0]
    while left.any():
        longest = int(np.flatnonzero(left)[-1])
        others = left.copy()
        others[longest] -= 1
        sizes, uses = np.unique([longest, *_best_fill(others, n_ctx - longest)], return_counts=True)
        n_rows = int((left[sizes] // uses).min())
        columns = [
            next_rank[size] + np.arange(n_rows * use).reshape(n_rows, use)
            for size, use in zip(sizes, uses, strict=True)
        ]
        ranks.append(np.hstack(columns).ravel())
        n_in_rows += [int(uses.sum())] * n_rows
        left[sizes] -= n_rows * uses
        next_rank[sizes] += n_rows * uses
    return np.concatenate(ranks), np.cumsum(n_in_rows)


def _best_fill(counts: Integers, room: int) -> list[int]:
    """The sizes whose sum comes nearest to `room`: subset sum, with a bit for each sum."""
    reachable, within_room, tried = 1, (2 << room) - 1, []
    for size in np.flatnonzero(counts[: room + 1])[::-1].tolist():
        for _ in range(min(int(counts[size]), room // size)):
            tried.append((size, reachable))
            reachable |= reachable << size & within_room
        if reachable >> room:
            break
    total, chosen = reachable.bit_length() - 1, []
    for size, without_it in reversed(tried):
        if not without_it >> total & 1:
            chosen.append(size)
            total -= size
    return chosen
