"""Ending a run that has stopped improving."""

from collections.abc import Mapping
from typing import Any

from gptmesh.config import Config
from gptmesh.estimator.hooks.base import Hook
from gptmesh.estimator.hooks.state import TrainState
from gptmesh.estimator.run_files.best import basis, chosen_metric, improves


def out_of_patience(config: Config, memory: Mapping[str, Any]) -> str | None:
    """The reason to stop, if there is one."""
    misses = memory.get("early_stopping", {}).get("misses", 0)
    if config.early_stopping_patience and misses >= config.early_stopping_patience:
        return f"{config.best_metric} has not improved in {misses} evaluations"
    return None


class EarlyStoppingHook(Hook):
    def after_step(self, state: TrainState) -> None:
        if state.evaluation is None:
            return
        config, value = state.config, chosen_metric(state.config, state.evaluation)
        fresh: dict[str, Any] = {
            "basis": basis(config, state.evaluation),
            "best": None,
            "misses": 0,
        }
        record = state.memory.setdefault("early_stopping", fresh)
        if record["basis"] != fresh["basis"]:
            record.update(fresh)
        if improves(config, value, record["best"], by=config.early_stopping_min_delta):
            record.update(best=value, misses=0)
        else:
            record["misses"] += 1
        if reason := out_of_patience(config, state.memory):
            state.request_stop(reason)
