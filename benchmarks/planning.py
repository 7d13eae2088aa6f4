"""`gptmesh plan` against measurements: `python -m benchmarks.planning [SHAPE...]`.

Each layout that the planner ranks for this machine trains in a process of its own. They take turns
step by step, so that a change in the machine's speed reaches all alike.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks import machine, ours
from benchmarks.contender import Clock, Shape
from gptmesh.plan import hardware, search
from gptmesh.plan.estimate import Estimate

SHAPES = {
    "wide": Shape("wide", 4, 16, 1024, 64, 4096, 4),  # Mostly weights and slots.
    "long": Shape("long", 12, 4, 128, 512, 256, 16),  # Mostly activations.
    "vocabulary": Shape("vocabulary", 2, 8, 512, 128, 50257, 4),  # Mostly the loss.
}


class _Turns(Clock):
    """After each step, reports its time and the peak so far, and waits for its next turn."""

    def __init__(self, pipe: Connection) -> None:
        super().__init__()
        self._pipe, self._since = pipe, time.perf_counter()

    def step(self, loss: Any = None) -> bool:
        self._pipe.send((time.perf_counter() - self._since, machine.peak_memory_bytes()))
        goes_on = self._pipe.recv()
        self._since = time.perf_counter()
        return bool(goes_on)


def _train(shape: Shape, folder: Path, keys: dict[str, Any], pipe: Connection) -> None:
    ours.train(shape, folder, _Turns(pipe), **keys)


def measure(
    shape: Shape, folder: Path, layouts: list[dict[str, Any]], steps: int
) -> list[tuple[float, int]]:
    """Each layout's median seconds a step after the first, and its peak memory."""
    context = multiprocessing.get_context("spawn")
    pipes, processes = [], []
    for keys in layouts:
        pipe, its_end = context.Pipe()
        process = context.Process(target=_train, args=(shape, folder, keys, its_end), daemon=True)
        process.start()
        its_end.close()
        pipes.append(pipe)
        processes.append(process)
    reports: list[list[tuple[float, int]]] = [[pipe.recv()] for pipe in pipes]
    for _ in range(steps):
        for pipe, own in zip(pipes, reports, strict=True):
            pipe.send(True)
            own.append(pipe.recv())
    for pipe, process in zip(pipes, processes, strict=True):
        pipe.send(False)
        process.join()
    return [(statistics.median(s for s, _ in own[1:]), own[-1][1]) for own in reports]


def _row(name: str, estimate: Estimate, seconds: float, peak: int, fastest: float) -> str:
    config, runtime = estimate.config, estimate.hardware.runtime
    cells = (
        name,
        f"`{config.mesh_shape}`",
        f"{estimate.peak / hardware.GIB:.2f}",
        f"{peak / hardware.GIB:.2f}",
        f"{estimate.peak / peak - 1:+.0%}",
        f"{(estimate.peak - runtime) / (peak - runtime) - 1:+.0%}",
        f"{estimate.seconds:.2f}",
        f"{seconds:.2f}",
        f"{seconds / fastest:.2f}",
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=", ".join(SHAPES))
    parser.add_argument("--steps", type=int, default=5, help="timed steps for each layout")
    args = parser.parse_args()
    if unknown := set(args.shapes) - SHAPES.keys():
        parser.error(f"{min(unknown)} is none of {', '.join(SHAPES)}")
    print(
        "| Shape | Mesh, in the plan's order | Planned GiB | Peak GiB | Error | Error without the "
        "runtime | Projected s | Step s | ÷ fastest |\n|---|---|" + "--:|" * 7
    )
    for name in args.shapes or SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            config = ours.workload(SHAPES[name], Path(folder))
            ranked = search.best_layouts(config, hardware.this_machine(), None)
            layouts = [search.changes(config, estimate.config) for estimate in ranked]
            measured = measure(SHAPES[name], Path(folder), layouts, args.steps)
        for estimate, (seconds, peak) in zip(ranked, measured, strict=True):
            print(_row(name, estimate, seconds, peak, min(measured)[0]), flush=True)
    print(f"\n{machine.describe()}")


if __name__ == "__main__":
    main()
