"""Validation loss against wall time, for configs on texts: `python -m benchmarks.recipes TEXT...`.

Each run is one whole `gptmesh train` command, and scores all of its validation part four times.
"""

import argparse
import itertools
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import gptmesh

EVALUATIONS = 4


class Run(NamedTuple):
    text: str
    config: str
    seconds: float  # From the command's start to its exit.
    curve: list[tuple[float, float]]  # Seconds, and the validation loss.


def train(text: str, config: str, overrides: Sequence[str]) -> Run:
    steps = gptmesh.load_config(config, overrides).train_steps
    with tempfile.TemporaryDirectory() as folder:
        keys = [f"model_path={folder}", f"eval_every={-(-steps // EVALUATIONS)}", *overrides]
        command = [sys.executable, "-m", "gptmesh", "train", config, "--data", text]
        command += [f"--set={key}" for key in keys]
        start = time.perf_counter()
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        ) as process:
            lines = [(time.perf_counter() - start, line) for line in process.stderr or ()]
        seconds = time.perf_counter() - start
    if process.returncode:
        sys.exit(lines[-1][1])
    found = ((at, re.search(r"validation: loss ([\d.]+)", line)) for at, line in lines)
    return Run(text, config, seconds, [(at, float(match[1])) for at, match in found if match])


def draw(runs: Sequence[Run], path: str) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    texts = list(dict.fromkeys(run.text for run in runs))
    configs = list(dict.fromkeys(run.config for run in runs))
    figure, [panels] = pyplot.subplots(
        1, len(texts), figsize=(4.5 * len(texts), 3.2), squeeze=False, layout="constrained"
    )
    for text, panel in zip(texts, panels, strict=True):
        lines = {}
        for run in (run for run in runs if run.text == text):
            style = f"C{configs.index(run.config)}.-"
            [lines[run.config]] = panel.plot(*zip(*run.curve, strict=True), style, linewidth=1)
        panel.set(title=Path(text).name, xlim=0, ylabel="Validation loss")
        panel.set_xlabel("Seconds since the command began")
        panel.legend(lines.values(), lines)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+", metavar="TEXT")
    parser.add_argument("--configs", nargs="+", default=["shakespeare_char", "modern_char"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[3], help="for each text in turn")
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    parser.add_argument("--chart", metavar="FILE.svg")
    args, runs = parser.parse_args(), []
    for text, n_seeds in zip(args.texts, itertools.cycle(args.seeds)):
        for seed in range(n_seeds):
            for config in args.configs:
                # The configs say "auto", which would make the losses depend on the processor.
                overrides = ["precision=float32", f"seed={seed}", *args.overrides]
                runs.append(run := train(text, config, overrides))
                curve = ", ".join(f"{loss:.4f} at {at:.0f} s" for at, loss in run.curve)
                print(f"{text}, {config}, seed {seed}: {run.seconds:.0f} s; {curve}", flush=True)
    if args.chart:
        draw(runs, args.chart)


if __name__ == "__main__":
    main()
