"""Measures a job in a process of its own, so that the peak memory is the job's."""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

from benchmarks.machine import peak_memory_bytes


class Cost(NamedTuple):
    cpu_seconds: float
    peak_mib: float

    def __str__(self) -> str:
        return f"{self.cpu_seconds:.2f} CPU seconds, peak {self.peak_mib:,.0f} MiB"


def cost_of(job: Callable[..., object], *arguments: Any) -> Cost:
    """The time leaves out starting Python and importing the job's module."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measure, job, *arguments).result()


def _measure(job: Callable[..., object], *arguments: Any) -> Cost:
    start = time.process_time()
    job(*arguments)
    return Cost(time.process_time() - start, peak_memory_bytes() / 2**20)
