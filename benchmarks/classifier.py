"""The `chat` config as a classifier: SmolLM2-135M-Instruct, tuned on 150 short examples.

It is scored on 60 other sentences, by the share of its answers that are exactly the label.
"""

import argparse
import itertools
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import labelled, machine
from benchmarks.contender import SMOLLM

N_TRAIN, N_HELD_OUT = 150, 60
# Each task's sentences, and its system prompt. Neither prompt names the labels.
TASKS = {
    "tickets": (labelled.TICKETS, "Route the ticket."),
    "headlines": (labelled.HEADLINES, None),
}


def write_task(folder: Path, task: str) -> None:
    """Writes train.jsonl and held-out.jsonl, which has as many rows of each label."""
    texts, system = TASKS[task]
    rng, by_label = random.Random(0), []
    for label, text in texts.items():
        sentences = re.split(r"(?<=[.?]) ", " ".join(text.split()))
        by_label.append([(sentence, label) for sentence in rng.sample(sentences, len(sentences))])
    pairs = list(itertools.chain(*zip(*by_label, strict=True)))
    parts = {"held-out": pairs[:N_HELD_OUT], "train": pairs[N_HELD_OUT:][:N_TRAIN]}
    for name, part in parts.items():
        lines = []
        for sentence, label in rng.sample(part, len(part)):
            turns = {"system": system, "user": sentence, "assistant": label}
            messages = [{"role": role, "content": x} for role, x in turns.items() if x]
            lines.append(json.dumps({"messages": messages}) + "\n")
        (folder / f"{name}.jsonl").write_text("".join(lines), "utf-8")


def _gptmesh(folder: Path, *words: str) -> str:
    command = [sys.executable, "-m", "gptmesh", *words]
    return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=True).stdout


def measure(folder: Path, task: str, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Trains in `folder`, and scores the last checkpoint."""
    write_task(folder, task)
    settings = [f"--set={x}" for x in (f"init_from={SMOLLM}", *overrides)]
    start = time.perf_counter()
    _gptmesh(folder, "train", "chat", "--data", "train.jsonl", *settings)
    seconds = time.perf_counter() - start
    scoring = "eval", "./runs/chat", "--data", "held-out.jsonl", "--json"
    return {
        "steps": json.loads((folder / "runs/chat/config.json").read_text())["train_steps"],
        "seconds": seconds,
        "token_accuracy": json.loads(_gptmesh(folder, *scoring))["accuracy"],
        "exact_match": json.loads(_gptmesh(folder, *scoring, "--generate"))["exact_match"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.classifier", description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0], help="(default: 0)")
    parser.add_argument(
        "--set",
        dest="overrides",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="for train",
    )
    args = parser.parse_args()
    lines = ["| Task | Seed | Steps | Seconds | Token accuracy | Exact match |", "|---" * 6 + "|"]
    for task, seed in itertools.product(args.tasks, args.seeds):
        with tempfile.TemporaryDirectory(prefix="gptmesh-benchmark-") as folder:
            found = measure(Path(folder), task, [f"seed={seed}", *args.overrides])
        row = "| {steps} | {seconds:.0f} | {token_accuracy:.0%} | {exact_match:.0%} |"
        lines.append(f"| {task} | {seed} {row.format(**found)}")
    print(machine.describe(), "", *lines, sep="\n")


if __name__ == "__main__":
    main()
