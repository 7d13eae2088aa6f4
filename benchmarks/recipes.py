"""Validation losses and wall time of configs on a text: `python -m benchmarks.recipes TEXT`."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any


def train(config: str, text: str, seed: int) -> dict[str, Any]:
    """One whole `gptmesh train` command, from its start to its exit."""
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"--set={setting}" for setting in (f"model_path={folder}", f"seed={seed}")]
        command = [sys.executable, "-m", "gptmesh", "train", config, "--data", text, *flags]
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        seconds = time.perf_counter() - start
        lines = [json.loads(x) for x in Path(folder, "metrics.jsonl").read_text().splitlines()]
    curve = [(line["step"], line["loss"]) for line in lines if line["split"] == "eval"]
    return {"config": config, "seed": seed, "seconds": seconds, "curve": curve}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--configs", nargs="+", default=["shakespeare_char", "modern_char"])
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    for seed in range(args.seeds):
        for config in args.configs:
            print(json.dumps(train(config, args.text, seed)), flush=True)


if __name__ == "__main__":
    main()
