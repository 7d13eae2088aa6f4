"""The process that `jobs.run` starts: it takes the measurements and writes the figures down."""

import functools
import importlib
import json
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

from benchmarks import decoding, machine
from benchmarks.contender import LONG_PROMPT_TOKENS, PROMPT_TOKENS, Clock, Generate, Shape
from benchmarks.jobs import DECODERS, LLAMA_CPP, OURS, Job, trainers_of

# Adam's first update ignores the betas and the clipping; later losses show those too.
CHECKED_STEPS = 5
_LONG_PROMPTS = 8

Figures = dict[str, Any]


def measure_steps(job: Job, shape: Shape, order: dict[str, Any], started: float) -> Figures:
    task, folder, chosen = job.task, Path(order["folder"]), None
    clock = Clock(budget_seconds=None) if task == "startup" else Clock()
    clock_at_start = time.perf_counter() - (time.time() - started)
    done = threading.Event()
    if order["time_limit"]:
        threading.Thread(target=_watch, args=(done, clock, shape, order)).start()
    try:
        import_seconds = _seconds_to_import("gptmesh.runtime") if job.contender == OURS else None
        module = importlib.import_module(trainers_of(shape)[job.contender])
        if task == "score":
            module.score(shape, folder, clock)
        else:
            chosen = module.train(shape, folder, clock, job.precision)
    finally:
        done.set()
    figures: Figures = {
        "losses": clock.losses[:CHECKED_STEPS],
        "precision": chosen or job.precision,
    }
    if task != "score":
        figures["startup_seconds"] = clock.step_ends[0] - clock_at_start
        if import_seconds is not None:
            figures["own_startup_seconds"] = figures["startup_seconds"] - import_seconds
    if task != "startup":
        figures["timed_steps"] = clock.timed_steps
        figures["tokens_per_second"] = shape.tokens_per_step / clock.seconds_per_step
        figures["peak_memory_bytes"] = machine.peak_memory_bytes()
    return figures


def _watch(done: threading.Event, clock: Clock, shape: Shape, order: dict[str, Any]) -> None:
    """The time limit starts again after the first step, which includes compilation."""
    limit = order["time_limit"]
    if not done.wait(limit) and clock.step_ends:
        done.wait(clock.step_ends[0] + limit - time.perf_counter())
    if not done.is_set():
        _give_up(clock, shape, order)


def _give_up(clock: Clock, shape: Shape, order: dict[str, Any]) -> None:
    """A first step includes compilation, so only a later one bounds the speed."""
    figures = {"losses": clock.losses[:CHECKED_STEPS], "time_limit": order["time_limit"]}
    if clock.step_ends:
        figures["most_tokens_per_second"] = shape.tokens_per_step / clock.least_seconds_per_step
    Path(order["output"]).write_text(json.dumps([figures]))
    os._exit(0)  # The main thread cannot be interrupted inside a library's call.


def _seconds_to_import(module: str) -> float:
    start = time.perf_counter()
    importlib.import_module(module)
    return time.perf_counter() - start


@functools.cache
def _decoder(contender: str, model: str, weight_dtype: str) -> Generate:
    return importlib.import_module(DECODERS[contender]).decoder(model, weight_dtype)


def measure_decoding(job: Job, batch: int, folder: Path) -> Figures:
    if job.contender == LLAMA_CPP:
        from benchmarks.peers import llama_cpp

        return llama_cpp.measure(job, folder)
    generate = _decoder(job.contender, job.model, job.weight_dtype)
    if job.task == "prompt":
        prompts = decoding.prompts(job.model, _LONG_PROMPTS, LONG_PROMPT_TOKENS)
        return decoding.measure_reading(generate, prompts)
    figures = decoding.measure(generate, decoding.prompts(job.model, batch, PROMPT_TOKENS))
    if job.weight_dtype in ("int8", "int4"):
        del figures["tokens"]
    return figures


def measure(job: Job, order: dict[str, Any], started: float) -> Figures:
    if job.shape:
        return measure_steps(job, job.shape, order, started)
    if job.batch:
        return measure_decoding(job, job.batch, Path(order["folder"]))
    if job.task == "product":
        return {"flops_per_second": machine.product_flops(job.contender)}
    return {"bytes_per_second": machine.read_bandwidth()}


if __name__ == "__main__":
    order, started = json.loads(sys.argv[1]), float(sys.argv[2])
    measured = [measure(Job.from_dict(job), order, started) for job in order["jobs"]]
    Path(order["output"]).write_text(json.dumps(measured))
