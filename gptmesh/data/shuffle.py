"""Random orders and numbers that can be entered anywhere, the same with any NumPy or Python."""

import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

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
