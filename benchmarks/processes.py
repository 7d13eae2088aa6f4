"""Two processes on a core each against one on one core: `python -m benchmarks.processes`.

Both take the same batch. The speed is the median of the run's own figures, after three steps.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.contender import SHAPES
from benchmarks.ours import workload
from gptmesh.estimator.run_files.journal import METRICS, read_lines
from gptmesh.mesh.machine import cpus_by_core


def tokens_per_second(config: Path, processes: int, steps: int, overrides: list[str]) -> float:
    cpus = set().union(*cpus_by_core()[:processes])
    with tempfile.TemporaryDirectory() as run:
        keys = [f"model_path={run}", f"train_steps={steps}", "log_every=1", *overrides]
        command = ["launch", f"--processes={processes}", "train", str(config)]
        result = subprocess.run(
            [sys.executable, "-m", "gptmesh", *command, *(f"--set={key}" for key in keys)],
            preexec_fn=lambda: os.sched_setaffinity(0, cpus),
            capture_output=True,
            text=True,
        )
        if result.returncode:
            sys.exit(result.stderr)
        lines = read_lines(os.path.join(run, METRICS))[3:]
    return float(statistics.median(line["tokens_per_second"] for line in lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", default="small", choices=SHAPES)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    args, ratios = parser.parse_args(), []
    if len(cpus_by_core()) < 2:
        sys.exit("This needs two cores, on Linux.")
    with tempfile.TemporaryDirectory() as name:
        workload(SHAPES[args.shape], Path(name))
        for _ in range(args.rounds):
            one, two = (
                tokens_per_second(Path(name, "config.json"), count, args.steps, args.overrides)
                for count in (1, 2)
            )
            ratios.append(two / one)
            print(f"one {one:,.0f} tokens/s, two {two:,.0f}: {two / one:.2f} times", flush=True)
    print(f"Median: {statistics.median(ratios):.2f} times")


if __name__ == "__main__":
    main()
