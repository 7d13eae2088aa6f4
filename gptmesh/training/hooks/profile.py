"""`train --profile`: a trace of a few steps, and their costliest operations."""

import collections
import contextlib
import logging
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from gptmesh import ownership, storage
from gptmesh.cluster.engine import on_xla
from gptmesh.estimator.hooks.base import Hook, paused
from gptmesh.estimator.hooks.state import TrainState
from gptmesh.kernels.joining import NODE_NAME
from gptmesh.kernels.trace import TracedCall, recording_calls
from gptmesh.mesh.native import runs_natively
from gptmesh.runtime import tf

if TYPE_CHECKING:
    from gptmesh.pjrt.profiling import Event

logger = logging.getLogger(__name__)

_WARM_UP_STEPS, _TRACED_STEPS, _ROWS_SHOWN = 2, 3, 15


def profile_hook(cleanup: contextlib.ExitStack) -> Hook:
    """It must be the first hook, or it would trace what the others run after a step."""
    return _XlaProfileHook(cleanup) if on_xla() else _SessionProfileHook(cleanup)


class _ProfileHook(Hook):
    """Writes `profile.json` in the run folder, for Perfetto or chrome://tracing."""

    def trace_events(self) -> Iterable[dict[str, Any]]:
        raise NotImplementedError

    def before_training(self, state: TrainState) -> None:
        last = min(state.step + _WARM_UP_STEPS + _TRACED_STEPS, state.config.train_steps)
        self._steps = range(max(state.step, last - _TRACED_STEPS) + 1, last + 1)

    def after_step(self, state: TrainState) -> None:
        if state.step == self._steps[-1]:
            with paused(state):
                self._report(storage.join(state.config.model_path, "profile.json"))

    def _report(self, path: str) -> None:
        events = list(self.trace_events())
        if not events:  # JAX goes on without a GPU's profiler, CUPTI, if that does not start.
            logger.warning(
                "The profiler recorded no operation, so there is no trace. On a GPU it needs "
                "CUPTI, from the cuda extra, and no other profiler may be running."
            )
            return
        ownership.replace(path, storage.json_bytes({"traceEvents": events}), ownership.PROFILE)
        costs: collections.Counter[str] = collections.Counter()
        for event in events:
            costs[event["name"]] += event["dur"]
        rows = [
            f"  {cost / costs.total():6.1%} {cost / len(self._steps) / 1e3:10.2f} ms  {name}"
            for name, cost in costs.most_common(_ROWS_SHOWN)
        ]
        logger.info("Costliest operations, per step and over all devices:\n%s", "\n".join(rows))
        logger.info("The trace is in %s.", path)


class _SessionProfileHook(_ProfileHook):
    """To a session, a program of kernels is one operation, so the kernels trace its calls."""

    def __init__(self, cleanup: contextlib.ExitStack) -> None:
        self._events: list[dict[str, Any]] = []
        self._calls: list[TracedCall] = []
        self._recording = cleanup.enter_context(contextlib.ExitStack())  # If the step fails.

    def before_run(self, run_context: Any) -> Any:
        request = super().before_run(run_context)
        if self._state.step + 1 not in self._steps:
            return request
        if runs_natively(self._state.config):
            self._recording.enter_context(recording_calls(self._calls))
        # A server's session reports nothing for less than a full trace.
        options = tf.compat.v1.RunOptions(
            trace_level="FULL_TRACE" if self._state.job.server else "SOFTWARE_TRACE"
        )
        return tf.compat.v1.train.SessionRunArgs(request.fetches, options=options)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self._recording.close()
        for device in run_values.run_metadata.step_stats.dev_stats:
            number = _device_number(device.device)
            self._events += [
                _event(x.node_name, number, x.thread_id, x.all_start_micros, x.all_end_rel_micros)
                for x in device.node_stats
                if not re.search(r"= _(Host)?(Recv|Send)\(", x.timeline_label)
                and not re.search(rf"(^|/){NODE_NAME}(_\d+)?$", x.node_name)
            ]
        super().after_run(run_context, run_values)

    def trace_events(self) -> Iterable[dict[str, Any]]:
        yield from self._events
        for x in self._calls:
            yield _event(x.node, _device_number(x.device), 0, x.start, x.end - x.start)


class _XlaProfileHook(_ProfileHook):
    """To a session, the whole step is one operation, so JAX traces it."""

    def __init__(self, cleanup: contextlib.ExitStack) -> None:
        self._events: list[Event] = []
        self._recording = cleanup.enter_context(contextlib.ExitStack())  # If the step fails.

    def before_run(self, run_context: Any) -> Any:
        from gptmesh.pjrt.profiling import recording

        request = super().before_run(run_context)
        if self._state.step + 1 in self._steps:
            with paused(self._state):
                self._recording.enter_context(recording(self._events))
        return request

    def after_run(self, run_context: Any, run_values: Any) -> None:
        with paused(self._state):
            self._recording.close()
        super().after_run(run_context, run_values)

    def trace_events(self) -> Iterable[dict[str, Any]]:
        from gptmesh.pjrt.profiling import compiled_programs, named_by_source

        for x in named_by_source(self._events, compiled_programs()):
            yield _event(x.name, x.device, x.thread, x.start, x.duration)


def _device_number(name: str) -> int:
    return int(name.rpartition(":")[2] or 0)


def _event(node: str, device: int, thread: int, start: float, duration: float) -> dict[str, Any]:
    # A node's name ends in its fused operation and its kind, each with a number to tell it apart.
    parts = [re.sub(r"([_.]\d+)+$", "", part) for part in node.split("/")]
    name = "/".join([part for part in parts if part and part != "while"][-2:])
    return {
        "name": re.sub(r"(Stateful)?PartitionedCall$", "XLA", name),
        "ph": "X",
        "pid": device,
        "tid": thread,
        "ts": start,
        "dur": duration,
    }
