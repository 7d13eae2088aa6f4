"""Times `gptmesh prepare` on conversations, as a whole command, and how its cost grows.

    python -m benchmarks.conversations TEXT [--against CHECKOUT]

The messages are cut from TEXT. CHECKOUT is another version of gptmesh, which takes turns with this.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 3
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
INST = (
    "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
# The conversations of a file, the turns of each, a message's characters, and whether under INST.
CASES = {
    "start-up": (1, 2, 40, False),
    "short": (100_000, 2, 40, False),
    "medium": (30_000, 4, 250, False),
    "long": (4_000, 16, 600, False),
    "4,000 turns": (1, 4_000, 100, True),
    "40,000 turns": (1, 40_000, 100, True),
    "messages of 1 MB": (1, 2, 10**6, False),
    "messages of 10 MB": (1, 2, 10**7, False),
}


def write_conversations(path: Path, text: str, count: int, turns: int, characters: int) -> None:
    rng, text = random.Random(0), text * (1 + 2 * characters // len(text))
    with path.open("w") as file:
        for _ in range(count):
            starts = (rng.randrange(len(text) - characters) for _ in range(turns))
            messages = [
                {"role": ("user", "assistant")[i % 2], "content": text[x : x + characters].strip()}
                for i, x in enumerate(starts)
            ]
            file.write(json.dumps({"messages": messages}) + "\n")


def prepare(checkout: Path, arguments: list[str]) -> tuple[float, float, int]:
    """Its seconds, the peak MiB of its largest process, and its tokens."""
    with tempfile.TemporaryDirectory() as output:
        command = [sys.executable, "-m", "gptmesh", "prepare", *arguments, "--output", output]
        start = time.perf_counter()
        process = subprocess.Popen(
            command, cwd=checkout, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            raise SystemExit(f"In {checkout}, this failed: {' '.join(command)}")
        manifest = json.loads(Path(output, "dataset.json").read_text())
    return seconds, usage.ru_maxrss / 1024, manifest["train"]["n_tokens"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", metavar="TEXT", type=Path)
    parser.add_argument("--against", metavar="CHECKOUT", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        data, template = Path(scratch, "rows.jsonl"), Path(scratch, "inst.jinja")
        template.write_text(INST)
        for name, (count, turns, characters, under_inst) in CASES.items():
            write_conversations(data, args.text.read_text("utf-8"), count, turns, characters)
            arguments = [str(data), "--tokenizer", TOKENIZER]
            arguments += ["--chat-template", str(template)] * under_inst
            checkouts = [
                Path(__file__).parents[1],
                *[args.against] * (count > 1 and bool(args.against)),
            ]
            rounds = [[prepare(x, arguments) for x in checkouts] for _ in range(ROUNDS)]
            for checkout, runs in zip(checkouts, zip(*rounds, strict=True), strict=True):
                seconds, peak, tokens = map(statistics.median, zip(*runs, strict=True))
                print(
                    f"{name}, {checkout}: {seconds:.2f} s, {peak:.0f} MiB, "
                    f"{tokens / seconds:,.0f} tokens/s",
                    flush=True,
                )


if __name__ == "__main__":
    main()
