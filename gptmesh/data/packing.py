"""Rows of whole examples: conversations, prompts with completions, or both sides of preferences."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gptmesh.data.example import Tokens, unmark
from gptmesh.data.record_set import RecordSet
from gptmesh.data.shuffle import EpochOrder, mix
from gptmesh.data.token_stream import TokenStream

Integers = NDArray[np.int64]
ExampleRow = list[Tokens]  # An example of n tokens takes n - 1 positions: its last is a target.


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
    """An epoch has each example once.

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
