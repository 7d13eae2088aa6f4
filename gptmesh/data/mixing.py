"""Which data set fills each row of training, worked out without counting the rows before it."""

import bisect
import itertools
from collections.abc import Sequence
from fractions import Fraction

from gptmesh.data.shuffle import EpochOrder

Draw = tuple[int, int]  # A data set's number, and a position in its own sequence of rows.


class Weighted:
    """Spreads each data set's rows evenly among the others', in proportion to its weight."""

    def __init__(self, weights: Sequence[float], batch_size: int) -> None:
        exact = [Fraction(str(weight)) for weight in weights]
        # Each data set takes its share of the rows that those before it have left.
        self._shares = [(w / sum(exact[i:])).as_integer_ratio() for i, w in enumerate(exact[:-1])]
        self._batch_size = batch_size

    def draws(self, step: int) -> list[Draw]:
        return [self._draw(step * self._batch_size + i) for i in range(self._batch_size)]

    def _draw(self, row: int) -> Draw:
        for dataset, (part, whole) in enumerate(self._shares):
            taken = row * part // whole
            if (row + 1) * part // whole > taken:
                return dataset, taken
            row -= taken
        return len(self._shares), row


class Rotation:
    """Gives each data set a whole batch in turn."""

    def __init__(self, n_datasets: int, batch_size: int) -> None:
        self._n_datasets, self._batch_size = n_datasets, batch_size

    def draws(self, step: int) -> list[Draw]:
        turn, dataset = divmod(step, self._n_datasets)
        return [(dataset, turn * self._batch_size + i) for i in range(self._batch_size)]


class FileAfterFile:
    """Goes through each file's rows as they are stored, round and round."""

    def __init__(
        self, file_edges: Sequence[Sequence[int]], batch_size: int, shuffle_seed: int | None
    ) -> None:
        """`file_edges` holds, for each data set, the first row of each file and then the end."""
        files = [
            (dataset, range(start, end))
            for dataset, edges in enumerate(file_edges)
            for start, end in itertools.pairwise(edges)
        ]
        if shuffle_seed is not None:
            order = EpochOrder(len(files), shuffle_seed)
            files = [files[order[i]] for i in range(len(files))]
        self._files, self._batch_size = files, batch_size
        self._starts = list(itertools.accumulate((len(rows) for _, rows in files), initial=0))

    def draws(self, step: int) -> list[Draw]:
        return [self._draw(step * self._batch_size + i) for i in range(self._batch_size)]

    def _draw(self, row: int) -> Draw:
        row %= self._starts[-1]
        file = bisect.bisect_right(self._starts, row) - 1
        dataset, rows = self._files[file]
        return dataset, rows[row - self._starts[file]]
