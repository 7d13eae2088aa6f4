"""The process that `jobs.run` starts: it takes one measurement and writes the figures down."""

import importlib
import json
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks import decoding, machine
from benchmarks.contender import Clock, Shape
from benchmarks.jobs import DECODERS, LLAMA_CPP, OURS, Job, trainers_of

# Adam's first update ignores the betas and the clipping; later losses show those too.
CHECKED_STEPS = 5


def measure_steps(
    task: str, contender: str, shape: Shape, folder: Path, started: float
) -> dict[str, Any]:
    clock = Clock(budget_seconds=None) if task == "startup" else Clock()
    clock_at_start = time.perf_counter() - (time.time() - started)
    import_seconds = _seconds_to_import("gptmesh.runtime") if contender == OURS else None
    module = importlib.import_module(trainers_of(shape)[contender])
    (module.score if task == "score" else module.train)(shape, folder, clock)
    figures: dict[str, Any] = {"losses": clock.losses[:CHECKED_STEPS]}
    if task != "score":
        figures["startup_seconds"] = clock.step_ends[0] - clock_at_start
        if import_seconds is not None:
            figures["own_startup_seconds"] = figures["startup_seconds"] - import_seconds
    if task != "startup":
        figures["timed_steps"] = clock.timed_steps
        figures["tokens_per_second"] = shape.tokens_per_step / clock.seconds_per_step
        figures["peak_memory_bytes"] = machine.peak_memory_bytes()
    return figures


def _seconds_to_import(module: str) -> float:
    start = time.perf_counter()
    importlib.import_module(module)
    return time.perf_counter() - start


def measure_decoding(contender: str, batch: int, weight_dtype: str, folder: Path) -> dict[str, Any]:
    if contender == LLAMA_CPP:
        from benchmarks.peers import llama_cpp

        return llama_cpp.measure(weight_dtype, folder)
    generate = importlib.import_module(DECODERS[contender]).decoder(weight_dtype)
    figures = decoding.measure(generate, decoding.prompts(batch))
    if weight_dtype == "int8":
        del figures["tokens"]
    return figures | {"peak_memory_bytes": machine.peak_memory_bytes()}


def measure(job: Job, folder: Path, started: float) -> dict[str, Any]:
    if job.shape:
        return measure_steps(job.task, job.contender, job.shape, folder, started)
    if job.batch:
        return measure_decoding(job.contender, job.batch, job.weight_dtype, folder)
    if job.task == "product":
        return {"flops_per_second": machine.product_flops(job.contender)}
    return {"bytes_per_second": machine.read_bandwidth()}


if __name__ == "__main__":
    order = json.loads(sys.argv[1])
    figures = measure(Job.from_dict(order["job"]), Path(order["folder"]), float(sys.argv[2]))
    Path(order["output"]).write_text(json.dumps(figures))
