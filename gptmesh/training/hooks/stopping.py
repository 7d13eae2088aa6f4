"""What ends a run before `train_steps`: a signal, a failing hook or divergence."""

import contextlib
import logging
import signal
import time
from collections.abc import Callable
from typing import Any

from gptmesh.errors import RunError
from gptmesh.estimator.hooks.base import Hook
from gptmesh.estimator.hooks.state import TrainState
from gptmesh.runs.checkpoints import Checkpoints
from gptmesh.signals import SAME_SIGNAL_SECONDS, catching_stop_signals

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
        step, in_a_row = state.step, int(state.figures["skipped_in_a_row"])
        if in_a_row < state.config.max_skipped_steps:
            if in_a_row:
                logger.warning("Step %d was skipped: its loss or gradient is not finite.", step)
            return
        state.can_save = False
        state.wait_for_saves()
        checkpoints = Checkpoints(state.config.model_path)
        good = [saved for saved in checkpoints.steps() if saved < step]
        last = f"The last good checkpoint is {checkpoints.path(good[-1])}" if good else None
        raise RunError(
            f"training diverged: {in_a_row} updates in a row, up to step {step}, were not "
            f'finite. {last or "There is no checkpoint yet"}. Lower "lr" and train again.'
        )
