"""Prints a table of gptmesh beside its peers. Run it with nothing else on the machine."""

import argparse
import dataclasses
import importlib
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import inputs, jobs, machine, table
from benchmarks.contender import SHAPES, Shape
from benchmarks.jobs import Job, Result
from benchmarks.schedule import TASKS, schedule
from gptmesh import storage


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    planned = list(schedule(args.tasks, args.shapes, args.contenders, args.turns))
    if not planned:
        parser.error("nothing to run: give a turn or more, and contenders that have these tasks")
    if args.json and (Path(args.json).exists() or not Path(args.json).parent.is_dir()):
        parser.error(f"{args.json}: choose a new file, in a folder that exists")
    description = machine.describe()
    results: list[Result] = []
    for result in _run_all(planned):
        results.append(result)
        print(f"[{len(results)}/{len(planned)}] {_progress(result)}", file=sys.stderr)
        if args.json:
            raw = [dataclasses.asdict(result) for result in results]
            storage.write_json(args.json, {"machine": description, "results": raw})
    print(table.render(results, args.tasks, description))
    problems = table.problems(results)
    for problem in problems:
        print(f"error: {problem}", file=sys.stderr)
    return 1 if problems else 0


def _run_all(planned: Sequence[Job]) -> Iterator[Result]:
    with tempfile.TemporaryDirectory(prefix="gptmesh-benchmark-") as root:
        for job in planned:
            folder = Path(root, job.shape.name if job.shape else job.task)
            if not folder.exists():
                folder.mkdir()
                if job.shape:
                    _write_inputs(job.shape, folder)
            yield jobs.run(job, folder)


def _write_inputs(shape: Shape, folder: Path) -> None:
    ours = importlib.import_module(jobs.TRAINERS[jobs.OURS])
    config = ours.workload(shape, folder)
    inputs.write(folder, ours.initial_weights(config), ours.batches(config, inputs.STORED_BATCHES))


def _progress(result: Result) -> str:
    figures = [
        f"{name} {value:.4g}" for name, value in result.figures.items() if type(value) is not list
    ]
    job = result.job
    return f"{job.task}, {job.case}, {job.contender}: {result.error or ', '.join(figures)}"


def _shape(text: str) -> Shape:
    if text in SHAPES:
        return SHAPES[text]
    sizes = [int(size) if size.isdecimal() else 0 for size in text.split("x")]
    if len(sizes) != 6 or not all(sizes) or sizes[2] % sizes[1]:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not {', '.join(SHAPES)}, or six sizes such as 8x8x512x512x16384x4 "
            "whose heads divide the width"
        )
    return Shape(text, *sizes)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    names = list(jobs.TRAINERS | jobs.DECODERS)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS, help="default: all")
    parser.add_argument(
        "--shapes",
        nargs="+",
        type=_shape,
        default=list(SHAPES.values()),
        metavar="SHAPE",
        help=f"{', '.join(SHAPES)} (default: all three), or LAYERSxHEADSxWIDTHxCONTEXTxVOCABxBATCH",
    )
    parser.add_argument(
        "--contenders", nargs="+", choices=names, default=names, help="default: all"
    )
    parser.add_argument("--turns", type=int, default=3, help="runs of each contender (default: 3)")
    parser.add_argument("--json", metavar="FILE", help="write the raw results there as they come")
    return parser


if __name__ == "__main__":
    sys.exit(main())
