"""Prints a table of gptmesh beside its peers. Run it with nothing else on the machine."""

import argparse
import contextlib
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import avx2, inputs, jobs, machine, ours, pretrained, results_file, table
from benchmarks.contender import (
    DECODE_BATCHES,
    FINE_TUNES,
    PEER_PRECISIONS,
    PRECISIONS,
    SHAPES,
    SMOLLM,
    WEIGHT_DTYPES,
    Shape,
)
from benchmarks.jobs import Job, Result
from benchmarks.schedule import TASKS, schedule

_NAMED_SHAPES = SHAPES | FINE_TUNES


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.json and (Path(args.json).exists() or not Path(args.json).parent.is_dir()):
        parser.error(f"{args.json}: choose a new file, in a folder that exists")
    if args.earlier:
        try:
            results, description = results_file.read(args.earlier)
        except ValueError as error:
            parser.error(str(error))
        if args.json:
            results_file.write(args.json, results, description)
    else:
        planned = list(
            schedule(
                args.tasks,
                args.shapes,
                args.contenders,
                args.turns,
                args.weight_dtypes,
                args.batches,
                args.models,
                args.precisions,
                args.peer_precisions,
            )
        )
        if not planned:
            parser.error(
                "nothing to run: give a turn or more, and contenders that have these tasks"
            )
        results, description = _measure(planned, args)
    print(table.render(results, args.tasks, description))
    problems = table.problems(results)
    for problem in problems:
        print(f"error: {problem}", file=sys.stderr)
    return 1 if problems else 0


def _measure(planned: Sequence[Job], args: argparse.Namespace) -> tuple[list[Result], str]:
    description = machine.describe()
    if args.avx2:
        os.environ.update(avx2.environment())
        description += f" {avx2.NOTE}"
    results: list[Result] = []
    for result, seconds in _run_all(planned, args.inputs, args.time_limit):
        results.append(result)
        print(
            f"[{len(results)}/{len(planned)}, {seconds:.0f} s] {_progress(result)}", file=sys.stderr
        )
        if args.json:
            results_file.write(args.json, results, description)
    return results, description


def _run_all(
    planned: Sequence[Job], kept: str | None, time_limit: float
) -> Iterator[tuple[Result, float]]:
    for model in {job.model for job in planned if job.batch or (job.shape and job.shape.init_from)}:
        pretrained.download(model)
    too_slow = set()
    with contextlib.ExitStack() as stack:
        root = kept or stack.enter_context(tempfile.TemporaryDirectory(prefix="gptmesh-benchmark-"))
        for together in _by_process(planned):
            start, job = time.perf_counter(), together[0]
            folder = Path(root, job.shape.name if job.shape else Path(job.model).name).resolve()
            folder.mkdir(parents=True, exist_ok=True)
            if job.shape and not inputs.are_written(folder):
                ours.write_inputs(job.shape, folder)
            if (trainer := (job.contender, job.shape, job.precision)) in too_slow:
                continue
            # Without instructions for it, one step in bfloat16 can take an hour.
            is_limited = job.precision == "bfloat16" and job.contender != jobs.OURS
            for result in jobs.run(together, folder, time_limit if is_limited else None):
                if _is_too_slow(result):
                    too_slow.add(trainer)
                yield result, time.perf_counter() - start


def _is_too_slow(result: Result) -> bool:
    """A cold turn without a step may have gone into compiling, which the next finds cached."""
    job, figures = result.job, result.figures
    warms_cache = job.contender == "torch.compile" and job.cold and job.task != "startup"
    return "time_limit" in figures and bool(figures["losses"] or not warms_cache)


def _by_process(planned: Sequence[Job]) -> Iterator[list[Job]]:
    """A decoder loads its weights once for all the cases of a turn."""
    for _, alike in itertools.groupby(planned, lambda x: (x.contender, x.model, x.weight_dtype)):
        together: list[Job] = []
        for job in alike:
            if together and (job in together or not (job.batch and together[0].batch)):
                yield together
                together = []
            together.append(job)
        yield together


def _progress(result: Result) -> str:
    figures = [
        f"{name} {value:.4g}"
        for name, value in result.figures.items()
        if isinstance(value, int | float)
    ]
    job = result.job
    held = job.weight_dtype if job.batch else job.shape and job.precision
    case = f"{job.case}, {held}" if held else job.case
    outcome = result.error or ", ".join(figures) or "not on PATH"
    return f"{job.task}, {case}, {job.contender}: {outcome}"


def _shape(text: str) -> Shape:
    if text in _NAMED_SHAPES:
        return _NAMED_SHAPES[text]
    sizes = [int(size) if size.isdecimal() else 0 for size in text.split("x")]
    if len(sizes) != 6 or not all(sizes) or sizes[2] % sizes[1]:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not {', '.join(_NAMED_SHAPES)}, or six sizes such as "
            "8x8x512x512x16384x4 whose heads divide the width"
        )
    n_layer, n_head, n_embd, n_ctx, n_vocab, batch = sizes
    return Shape(text, n_layer, n_head, n_embd, n_ctx, n_vocab, batch)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    names = jobs.CONTENDERS
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS, help="default: all")
    parser.add_argument(
        "--shapes",
        nargs="+",
        type=_shape,
        default=list(_NAMED_SHAPES.values()),
        metavar="SHAPE",
        help=f"{', '.join(_NAMED_SHAPES)} (default: all), or "
        "LAYERSxHEADSxWIDTHxCONTEXTxVOCABxBATCH",
    )
    parser.add_argument(
        "--contenders", nargs="+", choices=names, default=names, help="default: all"
    )
    parser.add_argument("--turns", type=int, default=3, help="runs of each contender (default: 3)")
    parser.add_argument("--json", metavar="FILE", help="write the raw results there as they come")
    parser.add_argument(
        "--from",
        dest="earlier",
        nargs="+",
        metavar="FILE",
        help="run nothing: make one table of these --json files",
    )
    parser.add_argument(
        "--inputs",
        metavar="FOLDER",
        help="keep weights, batches and GGUF files there for later runs",
    )
    parser.add_argument(
        "--precisions",
        nargs="+",
        choices=PRECISIONS,
        default=["float32", "auto"],
        help="that gptmesh trains in (default: float32 auto)",
    )
    parser.add_argument(
        "--peer-precisions",
        nargs="+",
        choices=PEER_PRECISIONS,
        default=PEER_PRECISIONS,
        help="that the peers train in (default: both)",
    )
    parser.add_argument(
        "--time-limit",
        type=float,
        default=180,
        metavar="SECONDS",
        help="for a peer's first step in bfloat16, and again for the rest of its turn; one that "
        "reaches it takes no more turns, unless it was filling its cache (default: 180)",
    )
    parser.add_argument(
        "--models",
        nargs="+",
        type=lambda name: os.path.abspath(name) if os.path.isdir(name) else name,
        default=[SMOLLM],
        metavar="NAME",
        help=f"folders, or names on the Hugging Face hub, to decode (default: {SMOLLM})",
    )
    parser.add_argument(
        "--weight-dtypes",
        nargs="+",
        choices=WEIGHT_DTYPES,
        default=WEIGHT_DTYPES,
        help="to decode with (default: all)",
    )
    parser.add_argument(
        "--batches",
        nargs="+",
        type=int,
        choices=DECODE_BATCHES,
        default=DECODE_BATCHES,
        help="to decode (default: both)",
    )
    parser.add_argument("--avx2", action="store_true", help="hold the libraries to AVX2")
    return parser


if __name__ == "__main__":
    sys.exit(main())
