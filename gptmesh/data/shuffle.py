"""Random numbers, shuffles and mixtures of data sets, which can be entered at any position.

They are the same with any NumPy or Python.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import TypeVar

import numpy as np

# From a row of training to a data set's number, and a position in its own sequence of rows.
Mixture = Callable[[int], tuple[int, int]]

_MASK = (1 << 64) - 1
_ROUNDS = 3

_Integers = TypeVar("_Integers", int, np.ndarray)


def mix(key: _Integers, value: _Integers) -> _Integers:
    """A 64-bit hash of two integers, or of two uint64 arrays, by SplitMix64's finalizer."""
    x = (key + (value + 1) * 0x9E3779B97F4A7C15) & _MASK
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _MASK
    return x ^ x >> 31


def uniform(keys: Sequence[int], count: int) -> np.ndarray:
    """[keys, count] numbers from 0 up to 1. Each row depends on its key alone."""
    bits = mix(np.array(keys, np.uint64)[:, None], np.arange(count, dtype=np.uint64))
    return (bits >> 11) * 2.0**-53


class EpochOrder:
    """An endless sequence in which each epoch holds `range(size)` once, in a new order.

    The order is a Feistel network on a rectangle just large enough for `size`, so that it takes no
    memory and no time to reach any position.
    """

    def __init__(self, size: int, seed: int) -> None:
        self._size, self._seed = size, seed
        self._width = math.isqrt(size) + 1
        self._height = size // self._width + 1

    def __getitem__(self, position: int) -> int:
        epoch, item = divmod(position, self._size)
        key = mix(self._seed, epoch)
        while True:  # A result outside the range is sent through again.
            row, column = divmod(item, self._width)
            for round_number in range(_ROUNDS):
                row = (row + mix(key + 2 * round_number, column)) % self._height
                column = (column + mix(key + 2 * round_number + 1, row)) % self._width
            item = row * self._width + column
            if item < self._size:
                return item


def by_weight(weights: Sequence[float]) -> Mixture:
    """Spreads each data set's rows evenly among the others', in proportion to its weight."""
    exact = [Fraction(str(weight)) for weight in weights]
    # Each data set takes its share of the rows that those before it have left.
    shares = [(weight / sum(exact[i:])).as_integer_ratio() for i, weight in enumerate(exact[:-1])]

    def draw(row: int) -> tuple[int, int]:
        for dataset, (part, whole) in enumerate(shares):
            taken = row * part // whole
            if (row + 1) * part // whole > taken:
                return dataset, taken
            row -= taken
        return len(shares), row

    return draw


def in_rotation(n_datasets: int, batch_size: int) -> Mixture:
    """Gives each data set a whole batch in turn."""

    def draw(row: int) -> tuple[int, int]:
        turn, dataset = divmod(row // batch_size, n_datasets)
        return dataset, turn * batch_size + row % batch_size

    return draw


def file_after_file(file_edges: Sequence[Sequence[int]], shuffle_seed: int | None) -> Mixture:
    """`file_edges` holds, for each data set, the first row of each file and then the end."""
    files = [
        (dataset, range(start, end))
        for dataset, edges in enumerate(file_edges)
        for start, end in itertools.pairwise(edges)
    ]
    if shuffle_seed is not None:
        order = EpochOrder(len(files), shuffle_seed)
        files = [files[order[i]] for i in range(len(files))]
    starts = list(itertools.accumulate((len(rows) for _, rows in files), initial=0))

    def draw(row: int) -> tuple[int, int]:
        row %= starts[-1]
        file = bisect.bisect_right(starts, row) - 1
        dataset, rows = files[file]
        return dataset, rows[row - starts[file]]

    return draw
