"""Training against the matrix product of the same moment: `python -m benchmarks.paired SHAPE...`.

On a shared machine, the best product that is ever seen comes from its quietest instant, and a
training step lasts too long to be so lucky. Here steps and products take turns for equal times.
Several precisions take turns too, each in its own process, and are set against the first.
"""

import argparse
import ctypes
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import SupportsFloat

import numpy as np

from benchmarks import jobs, machine, mkl, ours
from benchmarks.contender import FINE_TUNES, LEAST_STEPS, PRECISIONS, SHAPES, Clock, Shape

_TURN_SECONDS = 1.5
_SETTLING_SECONDS = 0.3  # A library's threads spin for a while after its last call.


class _Turns(Clock):
    """Reports each turn's steps and seconds, and waits for the next. The first is one step."""

    def __init__(self, pipe: Connection) -> None:
        super().__init__()
        self._pipe, self._since, self._steps = pipe, 0.0, 0

    def step(self, loss: SupportsFloat = 0.0) -> bool:
        self._steps += 1
        seconds = time.perf_counter() - self._since
        if self._since and (seconds < _TURN_SECONDS or self._steps < LEAST_STEPS):
            return True
        self._pipe.send((self._steps, seconds))
        goes_on = bool(self._pipe.recv())
        self._since, self._steps = time.perf_counter(), 0
        return goes_on


def _train(shape: Shape, folder: Path, precision: str, pipe: Connection) -> None:
    pipe.send(ours.train(shape, folder, _Turns(pipe), precision))


def _product_rate(product: machine.Work, seconds: float) -> float:
    start, count = time.perf_counter(), 0
    while (spent := time.perf_counter() - start) < seconds:
        product()
        count += 1
    return 2 * machine.PRODUCT_SIZE**3 * count / spent


def measure(
    shape: Shape, folder: Path, precisions: Sequence[str], product: machine.Work, turns: int
) -> tuple[dict[str, list[float]], list[float]]:
    """In each turn: each precision's tokens a second, and the product's FLOP/s."""
    context, pipes = multiprocessing.get_context("spawn"), {}
    ours.workload(shape, folder)
    for name in precisions:
        pipes[name], its_end = context.Pipe()
        context.Process(target=_train, args=(shape, folder, name, its_end), daemon=True).start()
        its_end.close()
        pipes[name].recv()
    speeds: dict[str, list[float]] = {name: [] for name in pipes}
    rates = []
    for _ in range(turns):
        for name, pipe in pipes.items():
            time.sleep(_SETTLING_SECONDS)
            pipe.send(True)
            steps, seconds = pipe.recv()
            speeds[name].append(steps * shape.tokens_per_step / seconds)
        time.sleep(_SETTLING_SECONDS)
        rates.append(_product_rate(product, seconds))
    named = {}
    for name, pipe in pipes.items():
        pipe.send(False)
        chosen = pipe.recv()
        named[name if chosen == name else f"{name} ({chosen})"] = speeds[name]
    return named, rates


def _best_library() -> str:
    with tempfile.TemporaryDirectory() as folder:
        results = [jobs.run([jobs.Job("product", x)], Path(folder))[0] for x in machine.PRODUCTS]
    rates = {x.job.contender: x.figures["flops_per_second"] for x in results if not x.error}
    print(f"GFLOP/s: {', '.join(f'{name} {rate / 1e9:.0f}' for name, rate in rates.items())}")
    return max(rates, key=rates.__getitem__)


def _spread(values: Sequence[float] | np.ndarray, form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def main() -> None:
    shapes = SHAPES | FINE_TUNES
    parser = argparse.ArgumentParser(prog="python -m benchmarks.paired", description=__doc__)
    parser.add_argument("shapes", nargs="+", choices=shapes)
    parser.add_argument("--precision", nargs="+", default=["float32"], choices=PRECISIONS)
    parser.add_argument("--library", choices=machine.PRODUCTS, help="default: the fastest here")
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    if args.turns < 1 or len(set(args.precision)) < len(args.precision):
        parser.error("give a turn or more, and each precision once")
    print(machine.describe())
    if answer := mkl.library():
        ctypes.CDLL(str(answer), ctypes.RTLD_GLOBAL)
    library = args.library or _best_library()
    matrix = np.random.default_rng(0).standard_normal((machine.PRODUCT_SIZE,) * 2, np.float32)
    product = machine.PRODUCTS[library](matrix)
    product()
    for shape in (shapes[name] for name in args.shapes):
        with tempfile.TemporaryDirectory() as folder:
            try:
                speeds, rates = measure(shape, Path(folder), args.precision, product, args.turns)
            except EOFError:
                sys.exit(f"{shape.name}: a trainer's process has ended early.")
        peaks, first = np.divide(rates, shape.training_flops_per_token), next(iter(speeds))
        print(f"{shape.name}: {library} multiplies {_spread(np.divide(rates, 1e9), '.0f')} GFLOP/s")
        for name, own in speeds.items():
            line = f"  {name}: {_spread(own, ',.0f')} tokens/s"
            line += f", {_spread(own / peaks, '.0%')} of that product"
            if name != first:
                line += f", {_spread(np.divide(own, speeds[first]), '.2f')} times {first}"
            print(line, flush=True)


if __name__ == "__main__":
    main()
