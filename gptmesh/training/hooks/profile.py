"""Tracing a few steps, and naming the costliest operations."""

import collections
import logging
import re
from typing import Any

from gptmesh import ownership, storage
from gptmesh.estimator.hooks.base import Hook
from gptmesh.estimator.hooks.state import TrainState
from gptmesh.runtime import tf

logger = logging.getLogger(__name__)

_WARM_UP_STEPS, _TRACED_STEPS, _ROWS_SHOWN = 2, 3, 15


class ProfileHook(Hook):
    """Writes `profile.json` in the run folder, for Perfetto or chrome://tracing."""

    def before_training(self, state: TrainState) -> None:
        last = min(state.step + _WARM_UP_STEPS + _TRACED_STEPS, state.config.train_steps)
        self._steps = range(max(state.step, last - _TRACED_STEPS) + 1, last + 1)
        self._events: list[dict[str, Any]] = []

    def before_run(self, run_context: Any) -> Any:
        request = super().before_run(run_context)
        if self._state.step + 1 not in self._steps:
            return request
        # A server's session reports nothing for less than a full trace.
        options = tf.compat.v1.RunOptions(
            trace_level="FULL_TRACE" if self._state.job.server else "SOFTWARE_TRACE"
        )
        return tf.compat.v1.train.SessionRunArgs(request.fetches, options=options)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        for number, device in enumerate(run_values.run_metadata.step_stats.dev_stats):
            self._events += [_event(node, number) for node in device.node_stats if _computes(node)]
        super().after_run(run_context, run_values)

    def after_step(self, state: TrainState) -> None:
        if state.step != self._steps[-1]:
            return
        path = storage.join(state.config.model_path, "profile.json")
        ownership.replace(
            path, storage.json_bytes({"traceEvents": self._events}), ownership.PROFILE
        )
        costs: collections.Counter[str] = collections.Counter()
        for event in self._events:
            costs[event["name"]] += event["dur"]
        rows = [
            f"  {cost / costs.total():6.1%} {cost / len(self._steps) / 1e3:10.2f} ms  {name}"
            for name, cost in costs.most_common(_ROWS_SHOWN)
        ]
        logger.info("Costliest operations, per step and over all devices:\n%s", "\n".join(rows))
        logger.info("The trace is in %s.", path)


def _computes(node: Any) -> bool:
    return not re.search(r"= _(Host)?(Recv|Send)\(", node.timeline_label)


def _event(node: Any, device: int) -> dict[str, Any]:
    # A node's name ends in its fused operation and its kind, each with a number to tell it apart.
    parts = [re.sub(r"(_\d+)+$", "", part) for part in node.node_name.split("/")]
    name = "/".join([part for part in parts if part and part != "while"][-2:])
    return {
        "name": re.sub(r"(Stateful)?PartitionedCall$", "XLA", name),
        "ph": "X",
        "pid": device,
        "tid": node.thread_id,
        "ts": node.all_start_micros,
        "dur": node.all_end_rel_micros,
    }
