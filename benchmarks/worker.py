"""The process that `jobs.run` starts: it takes one measurement and writes the figures down."""

import importlib
import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import machine
from benchmarks.contender import NEW_TOKENS, PROMPT_TOKENS, Clock, Shape
from benchmarks.jobs import DECODERS, TRAINERS

# Adam's first update ignores the betas and the clipping; later losses show those too.
CHECKED_STEPS = 5
# Rounding can flip a near tie, and all that follows it, so only the start is compared.
CHECKED_TOKENS = 4


def measure_steps(
    task: str, contender: str, shape: Shape, folder: Path, started: float
) -> dict[str, Any]:
    clock = Clock(budget_seconds=None) if task == "startup" else Clock()
    clock_at_start = time.perf_counter() - (time.time() - started)
    module = importlib.import_module(TRAINERS[contender])
    (module.score if task == "score" else module.train)(shape, folder, clock)
    figures: dict[str, Any] = {"losses": clock.losses[:CHECKED_STEPS]}
    if task != "score":
        figures["startup_seconds"] = clock.step_ends[0] - clock_at_start
    if task != "startup":
        figures["timed_steps"] = clock.timed_steps
        figures["tokens_per_second"] = shape.tokens_per_step / clock.seconds_per_step
        figures["peak_memory_bytes"] = machine.peak_memory_bytes()
    return figures


def measure_decoding(contender: str, batch: int, folder: Path) -> dict[str, Any]:
    generate = importlib.import_module(DECODERS[contender]).decoder(batch, folder)
    prompts = np.random.default_rng(0).integers(50_000, size=(batch, PROMPT_TOKENS), dtype=np.int32)
    clock = Clock()
    tokens = np.asarray(generate(prompts))
    if tokens.shape != (batch, NEW_TOKENS):
        raise ValueError(f"{contender} decoded {tokens.shape} tokens, not {(batch, NEW_TOKENS)}")
    while clock.step():
        generate(prompts)
    return {
        "tokens": tokens[:, :CHECKED_TOKENS].tolist(),
        "timed_steps": clock.timed_steps,
        "tokens_per_second": tokens.size / clock.seconds_per_step,
        "peak_memory_bytes": machine.peak_memory_bytes(),
    }


def measure(order: dict[str, Any], started: float) -> dict[str, Any]:
    task, contender, folder = order["task"], order["contender"], Path(order["folder"])
    if task == "product":
        return {"flops_per_second": machine.product_flops(contender)}
    if task == "bandwidth":
        return {"bytes_per_second": machine.read_bandwidth()}
    if task == "decode":
        return measure_decoding(contender, order["batch"], folder)
    return measure_steps(task, contender, Shape(**order["shape"]), folder, started)


if __name__ == "__main__":
    order = json.loads(sys.argv[1])
    Path(order["output"]).write_text(json.dumps(measure(order, started=float(sys.argv[2]))))
