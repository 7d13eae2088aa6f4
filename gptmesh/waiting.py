"""Logging what a slow phase is doing, once it has lasted a few seconds."""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator

from gptmesh.errors import InputError

logger = logging.getLogger(__name__)

DELAY_VARIABLE = "GPTMESH_ANNOUNCE_AFTER"
_DEFAULT_SECONDS = 2.0

_stderr_lock = threading.RLock()
_real_stderr: list[int] = []  # What descriptor 2 was before each redirection that is in force.


@contextlib.contextmanager
def waiting(what: str) -> Iterator[Callable[[], None]]:
    """Logs `what` if the block lasts two seconds.

    It gives a function that cancels the line, for a block that begins to show results.
    """
    seconds = _delay()
    timer = threading.Timer(seconds, lambda: _announce(what))
    timer.daemon = True

    def dismiss() -> None:
        timer.cancel()
        if timer.is_alive():
            timer.join()  # So that the line never comes after what follows the phase.

    if not seconds:
        _announce(what)
    elif seconds < threading.TIMEOUT_MAX:
        with contextlib.suppress(RuntimeError):  # No thread can start: go on without the line.
            timer.start()
    try:
        yield dismiss
    finally:
        dismiss()


@contextlib.contextmanager
def stderr_redirected(descriptor: int) -> Iterator[None]:
    """Sends all that is written to descriptor 2 elsewhere, except the lines of `waiting`."""
    with _stderr_lock:
        real = os.dup(2)
        _real_stderr.append(real)
        _point_stderr_at(descriptor)
    try:
        yield
    finally:
        with _stderr_lock:
            _point_stderr_at(real)
            _real_stderr.remove(real)
            os.close(real)


def _announce(what: str) -> None:
    with _stderr_lock, contextlib.ExitStack() as stack:
        if _real_stderr:
            stack.enter_context(stderr_redirected(_real_stderr[0]))
        logger.info("%s...", what)


def _point_stderr_at(descriptor: int) -> None:
    with contextlib.suppress(OSError):  # A closed pipe or a full disk must not end the work.
        sys.stderr.flush()
    os.dup2(descriptor, 2)


def _delay() -> float:
    text = os.environ.get(DELAY_VARIABLE) or _DEFAULT_SECONDS
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise InputError(f'{DELAY_VARIABLE} is "{text}". Give a number of seconds, or inf for never.')
