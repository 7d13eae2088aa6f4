"""Which data set fills each row of training, worked out without counting the rows before it."""

from collections.abc import Sequence
from fractions import Fraction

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
