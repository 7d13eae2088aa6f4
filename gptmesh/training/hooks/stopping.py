"""What ends a run before `train_steps`: a signal, divergence or early stopping."""

import contextlib
import logging
import signal
import time
from collections.abc import Callable, Mapping
from typing import Any

from gptmesh.config import Config
from gptmesh.errors import RunError
from gptmesh.estimator.hooks.base import Hook
from gptmesh.estimator.hooks.state import TrainState
from gptmesh.runs.best import basis, chosen_metric, improves
from gptmesh.runs.checkpoints import Checkpoints
from gptmesh.signals import SAME_SIGNAL_SECONDS, catching_stop_signals
from gptmesh.training.hooks.evaluation import EvaluationHook

logger = logging.getLogger(__name__)


class InterruptionHook(Hook):
    """While it is entered, a stop signal finishes the step, saves it and ends the run."""

    signal: int | None = None
    _asked_at: float | None = None

    def __enter__(self) -> "InterruptionHook":
        self._catching = contextlib.ExitStack()
        self._catching.enter_context(catching_stop_signals(self._catch))
        return self

    def __exit__(self, *_: object) -> None:
        self._catching.close()

    @property
    def state(self) -> TrainState:
        return self._state

    def after_step(self, state: TrainState) -> None:
        if self.signal is not None:
            state.interrupted, state.signal = True, self.signal
            state.request_stop(f"interrupted by {signal.Signals(self.signal).name}")

    def _catch(self, number: int, _: Any) -> None:
        self.signal = number
        if self._started:
            self._state.signal = number
        # A second Ctrl-C or `kill` stops at once. Other signals repeat by themselves: a closed
        # terminal sends SIGHUP twice, and the kernel sends SIGXCPU every second.
        if signal.Signals(number).name not in ("SIGINT", "SIGTERM", "SIGQUIT"):
            return
        if self._asked_at is None:
            self._asked_at = time.monotonic()
        elif number == signal.SIGINT or time.monotonic() - self._asked_at > SAME_SIGNAL_SECONDS:
            self.__exit__()
            signal.raise_signal(number)


class DeferredFailureHook(Hook):
    """Runs a user's hook in a job. If that fails, every rank saves the step and stops.

    Raising at once would lose the step, since a checkpoint needs all the ranks.
    """

    def __init__(self, hook: Hook) -> None:
        self._hook = hook
        self.failure: BaseException | None = None

    def begin(self) -> None:
        super().begin()
        self._hook.begin()

    def after_create_session(self, session: Any, coord: Any) -> None:
        self._hook.after_create_session(session, coord)

    def before_run(self, run_context: Any) -> Any:
        return self._hook.before_run(run_context)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self._guarded(self._hook.after_run, run_context, run_values)

    def end(self, session: Any) -> None:
        if self.failure is None:
            self._guarded(self._hook.end, session)

    def _guarded(self, method: Callable[..., None], *arguments: Any) -> None:
        try:
            method(*arguments)
        except (MemoryError, KeyboardInterrupt):
            raise
        except BaseException as failure:
            self.failure, self._state.interrupted = failure, True
            self._state.request_stop(f"a hook failed in process {self._state.job.rank}")


class DivergenceHook(Hook):
    """Fails a run whose updates keep being skipped as non-finite."""

    def after_step(self, state: TrainState) -> None:
        in_a_row = int(state.figures["skipped_in_a_row"])
        if in_a_row < state.config.max_skipped_steps:
            if in_a_row:
                logger.warning(
                    "Step %d was skipped: its loss or gradient is not finite.", state.step
                )
            return
        state.can_save = False
        state.wait_for_saves()
        checkpoints = Checkpoints(state.config.model_path)
        good = [step for step in checkpoints.steps() if step < state.step]
        last = f"The last good checkpoint is {checkpoints.path(good[-1])}" if good else None
        raise RunError(
            f"training diverged: {in_a_row} updates in a row, up to step {state.step}, were not "
            f'finite. {last or "There is no checkpoint yet"}. Lower "lr" and train again.'
        )


def out_of_patience(config: Config, memory: Mapping[str, Any]) -> str | None:
    """The reason to stop, if there is one."""
    misses = memory.get("early_stopping", {}).get("misses", 0)
    if config.early_stopping_patience and misses >= config.early_stopping_patience:
        return f"{config.best_metric} has not improved in {misses} evaluations"
    return None


class EarlyStoppingHook(Hook):
    """Patience counts evaluations on the config's own period, not a short run's extra ones."""

    def __init__(self, evaluation: EvaluationHook) -> None:
        self._evaluation = evaluation

    def after_step(self, state: TrainState) -> None:
        if state.evaluation is None or self._evaluation.is_extra:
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
