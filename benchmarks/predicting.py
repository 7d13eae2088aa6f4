"""Times `gptmesh predict` as a whole command, on work where continuous batching matters.

    python -m benchmarks.predicting [--against CHECKOUT]

CHECKOUT is another version of gptmesh, which takes turns with this. Both must give the same tokens.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.contender import SMOLLM

ROUNDS = 3
_COUNTRIES = ("France", "Spain", "Italy", "Japan", "Egypt", "Peru", "Kenya", "Norway", "Greece")


def questions(count: int) -> list[str]:
    """One in eight, at random, asks for an answer about ten times as long as the others."""
    rng = random.Random(0)
    long = set(rng.sample(range(count), count // 8))
    return [
        f"{number}. Write a long story about {rng.choice(_COUNTRIES)}."
        if number in long
        else f"{number}. What is the capital of {rng.choice(_COUNTRIES)}?"
        for number in range(count)
    ]


CASES = {
    "start-up": (["Hello"], ["--max-tokens", "1"]),
    "mixed lengths": (questions(256), ["--chat", "--max-tokens", "80", "--temperature", "0"]),
    "eight samples": ([topics["types"][:4000]] * 8, ["--max-tokens", "16"]),
}


def predict(checkout: Path, arguments: list[str]) -> tuple[float, list[list[int]]]:
    command = [sys.executable, "-m", "gptmesh", "predict", SMOLLM, "--json", *arguments]
    start = time.perf_counter()
    lines = subprocess.run(command, cwd=checkout, capture_output=True, check=True).stdout
    return time.perf_counter() - start, [json.loads(x)["tokens"] for x in lines.splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    checkouts = list(filter(None, [Path(__file__).parents[1], parser.parse_args().against]))
    for name, (prompts, flags) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "prompts.jsonl")
            path.write_text("".join(json.dumps({"prompt": x}) + "\n" for x in prompts))
            arguments = [*flags, "--prompt-file", str(path)]
            rounds = [[predict(x, arguments) for x in checkouts] for _ in range(ROUNDS)]
        tokens = rounds[0][0][1]
        lengths = sorted(map(len, tokens))
        print(f"{name}: answers of {statistics.median(lengths):g} tokens, and up to {lengths[-1]}")
        for checkout, runs in zip(checkouts, zip(*rounds, strict=True), strict=True):
            seconds = statistics.median(seconds for seconds, _ in runs)
            same = all(found == tokens for _, found in runs)
            print(f"  {checkout}: {seconds:.1f} s, {'the same' if same else 'OTHER'} tokens")


if __name__ == "__main__":
    main()
