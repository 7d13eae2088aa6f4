"""What splitting and microbatches cost, on two cores: `python -m benchmarks.sharding`."""

import argparse
import statistics

from benchmarks.contender import SHAPES
from benchmarks.stepper import Stepper

BY_BATCH = {"mesh_shape": "x:2", "layout": "batch:x"}
BY_WEIGHTS = {"mesh_shape": "x:2", "layout": "heads:x,intermediate_expanded:x,vocab:x"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", default="small", choices=SHAPES)
    parser.add_argument("--turns", type=int, default=7)
    args = parser.parse_args()
    shape = SHAPES[args.shape]
    quarter = shape.tokens_per_step // 2 // 4
    models = [
        Stepper(shape, 1),
        Stepper(shape, 2, **BY_WEIGHTS),
        Stepper(shape, 2, **BY_BATCH),
        Stepper(shape, 2, **BY_BATCH, tokens_per_mb_per_replica=quarter),
    ]
    turns = [[model.step() for model in models] for _ in range(args.turns)]
    for title, above, below in (
        ("Two devices split by batch, speed over one device on one core", 0, 2),
        ("Two devices split by heads, MLP and vocabulary, the same", 0, 1),
        ("Four microbatches on each of two devices, time over one", 3, 2),
    ):
        ratios = [turn[above] / turn[below] for turn in turns]
        print(f"{title}: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
