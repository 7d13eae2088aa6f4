"""The training lines of `metrics.jsonl`."""

import math
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from gptmesh.estimator.hooks.base import Every, PeriodicHook
from gptmesh.estimator.hooks.state import TrainState
from gptmesh.estimator.run_files.journal import Journal
from gptmesh.mesh.machine import memory_in_use
from gptmesh.model.cost import flops_per_token


class _Mark(NamedTuple):
    step: int
    seconds_training: float
    seconds_waiting: float

    @classmethod
    def of(cls, state: TrainState) -> "_Mark":
        return cls(state.step, time.perf_counter() - state.seconds_paused, state.seconds_waiting)


class LogHook(PeriodicHook):
    """Loss, rate and norms are the step's own. Speed and shares are since the line before."""

    def __init__(
        self,
        every: Every,
        journal: Journal,
        show: Callable[[TrainState, Mapping[str, float]], None],
    ) -> None:
        super().__init__(every)
        self._journal, self._show = journal, show

    def before_training(self, state: TrainState) -> None:
        self._flops_per_token = flops_per_token(state.config)
        self._mark, self._first_step = _Mark.of(state), state.step + 1

    def after_step(self, state: TrainState) -> None:
        counts = state.memory.setdefault("clipping", {"steps": 0, "clipped": 0})
        counts["steps"] += 1
        counts["clipped"] += int(state.figures["clipped"])
        super().after_step(state)
        if state.step == self._first_step:  # It compiled the kernels, which says nothing of speed.
            self._mark = _Mark.of(state)

    def act(self, state: TrainState) -> None:
        config, counts, norms = state.config, state.memory.pop("clipping"), state.weight_norms()
        before, self._mark = self._mark, _Mark.of(state)
        steps, seconds, waiting = (now - then for now, then in zip(self._mark, before, strict=True))
        if not steps:
            seconds = math.nan
        speed = steps * config.train_batch_size * config.n_ctx / seconds
        line = {k: v for k, v in state.figures.items() if k not in ("clipped", "skipped_in_a_row")}
        line |= {
            "skipped_steps": int(line["skipped_steps"]),
            "weight_norm": math.hypot(*norms.values()),
            "clipped_share": counts["clipped"] / counts["steps"],
            "tokens_per_second": speed,
            "flops_per_second": speed * self._flops_per_token,
            "data_wait_share": waiting / seconds,
            "memory_bytes": memory_in_use(),
        }
        if config.log_grads:
            line |= {f"weight_norm/{name}": norm for name, norm in norms.items()}
        self._journal.metrics(state.step, "train", line)
        self._show(state, line)
