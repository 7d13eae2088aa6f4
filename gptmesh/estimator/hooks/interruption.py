"""SIGTERM and Ctrl-C: finish the step, save, and stop."""

import signal
import threading
from typing import Any

from gptmesh.estimator.hooks.base import Hook
from gptmesh.estimator.hooks.state import TrainState


class InterruptionHook(Hook):
    """Catches the signals while it is entered. A second one has its usual effect."""

    signal: int | None = None

    def __enter__(self) -> "InterruptionHook":
        self._earlier: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._earlier[number] = signal.signal(number, self._catch)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    @property
    def state(self) -> TrainState:
        return self._state

    def after_step(self, state: TrainState) -> None:
        if self.signal is not None:
            state.interrupted, state.signal = True, self.signal
            state.request_stop(f"interrupted by {signal.Signals(self.signal).name}")

    def _catch(self, number: int, _: Any) -> None:
        self.signal = number
        self.__exit__()
