"""Training against the matrix product of the same moment: `python -m benchmarks.paired SHAPE...`.

On a shared machine, the best product that is ever seen comes from its quietest instant, and a
training step lasts too long to be so lucky. Here steps and products take turns for equal times.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import SupportsFloat

import numpy as np

from benchmarks import machine, ours
from benchmarks.contender import FINE_TUNES, SHAPES, Clock, Shape

_TURN_SECONDS = 1.5
_SETTLING_SECONDS = 0.3  # A library's threads spin for a while after its last call.


class _Turns(Clock):
    def __init__(self, shape: Shape, product: machine.Work, turns: int) -> None:
        super().__init__()
        self._flops = shape.tokens_per_step * shape.training_flops_per_token
        self._product, self._turns = product, turns
        self._since, self._steps = 0.0, 0
        self.shares: list[float] = []

    def step(self, loss: SupportsFloat = 0.0) -> bool:
        self._steps += 1
        seconds = time.perf_counter() - self._since
        if self._since and seconds < _TURN_SECONDS:
            return True
        if self._since:  # The first step is warm-up.
            self.shares.append(self._steps * self._flops / seconds / self._product_rate(seconds))
        time.sleep(_SETTLING_SECONDS)
        self._since, self._steps = time.perf_counter(), 0
        return len(self.shares) < self._turns

    def _product_rate(self, seconds: float) -> float:
        start, count = time.perf_counter(), 0
        while (spent := time.perf_counter() - start) < seconds:
            self._product()
            count += 1
        return 2 * machine.PRODUCT_SIZE**3 * count / spent


def main() -> None:
    shapes = SHAPES | FINE_TUNES
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="+", choices=shapes)
    parser.add_argument("--library", default="PyTorch", choices=machine.PRODUCTS)
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    matrix = np.random.default_rng(0).standard_normal((machine.PRODUCT_SIZE,) * 2, np.float32)
    product = machine.PRODUCTS[args.library](matrix)
    product()
    for name in args.shapes:
        clock = _Turns(shapes[name], product, args.turns)
        with tempfile.TemporaryDirectory() as folder:
            ours.workload(shapes[name], Path(folder))
            ours.train(shapes[name], Path(folder), clock)
        low, middle, high = (f(clock.shares) for f in (min, statistics.median, max))
        print(f"{name}: {middle:.0%} of {args.library}'s product ({low:.0%} to {high:.0%})")


if __name__ == "__main__":
    main()
