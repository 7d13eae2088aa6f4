"""What int8 weights cost SmolLM2 in perplexity: `python -m benchmarks.quantization TEXT_FILE`."""

import argparse
import contextlib
from collections.abc import Sequence

import gptmesh
from benchmarks.contender import SMOLLM


def perplexity(text: str, weight_dtype: str, n_ctx: int) -> float:
    # One window at a time keeps the memory small.
    model = gptmesh.load(SMOLLM, weight_dtype=weight_dtype, n_ctx=n_ctx, eval_batch_size=1)
    with contextlib.closing(model):
        return model.score(text)["perplexity"]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantization", description=__doc__)
    parser.add_argument("file", metavar="TEXT_FILE")
    parser.add_argument("--characters", type=int, default=20_000, help="default: the first 20,000")
    parser.add_argument("--context", type=int, default=512, help="in tokens (default: 512)")
    args = parser.parse_args(argv)
    try:
        with open(args.file, encoding="utf-8") as file:
            text = file.read(max(0, args.characters))
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"{args.file}: {error}")
    if not text:
        parser.error("nothing to score: give a file with text, and a character or more")
    exact, lossy = (perplexity(text, dtype, args.context) for dtype in ("auto", "int8"))
    print(
        f"Perplexity of {SMOLLM} on {len(text):,} characters, at context {args.context:,}: "
        f"auto {exact:.4f}, int8 {lossy:.4f}, ratio {lossy / exact:.4f}"
    )


if __name__ == "__main__":
    main()
