"""The memory of LoRA on a model of Llama 3 8B's shape: `python -m benchmarks.large_lora`.

It starts from random weights, takes one step, logs it and saves the run, base and all, in a
temporary folder. With int4 that needs 5 GB of disk.
"""

import argparse
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gptmesh
from benchmarks import machine
from gptmesh.kernels import library
from gptmesh.mesh.native import kernels_name

KEYS: dict[str, Any] = {
    **{"mesh_shape": "all:1", "layout": "batch:all", "split_slots": False, "precision": "float32"},
    **{"lora_rank": 8, "recompute_grad": True, "tokenizer": "bytes", "eval_steps": 0},
    **{"train_batch_size": 1, "tokens_per_mb_per_replica": None},
    **{"train_steps": 1, "warmup_steps": 0},
}


class Stages(gptmesh.Hook):
    def __init__(self) -> None:
        self._last = time.perf_counter()

    def report(self, stage: str) -> None:
        now, peak = time.perf_counter(), machine.peak_memory_bytes()
        print(f"{stage}: {now - self._last:.0f} s, peak so far {peak / 2**30:.2f} GiB", flush=True)
        self._last = now

    def before_training(self, state: Any) -> None:
        self.report("Loading")

    def after_step(self, state: Any) -> None:
        self.report("One step")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.large_lora", description=__doc__)
    parser.add_argument("--layers", type=int, default=32, help="default: 32")
    parser.add_argument("--context", type=int, default=512, help="in tokens (default: 512)")
    parser.add_argument("--weight-dtype", default="int4", help="default: int4")
    args, stages = parser.parse_args(argv), Stages()
    if kernels_name() == library.TENSORFLOW:
        parser.error("without the native kernels, every weight would be held in float32")
    keys = KEYS | {"n_layer": args.layers, "n_ctx": args.context, "weight_dtype": args.weight_dtype}
    with tempfile.TemporaryDirectory() as folder:
        text, run = Path(folder, "text.txt"), Path(folder, "run")
        text.write_text("Any text will do. " * max(1, args.context), "utf-8")
        try:
            gptmesh.train("llama_8B", text, hooks=[stages], model_path=run, **keys)
        except gptmesh.InputError as error:
            parser.error(str(error))
        stages.report("Saving")
        stored = sum(path.stat().st_size for path in run.glob("frozen-base/weights/*"))
        print(f"The stored base: {stored / 2**30:.2f} GiB")


if __name__ == "__main__":
    main()
