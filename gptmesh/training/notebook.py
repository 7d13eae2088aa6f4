"""Showing a run's messages in a notebook, where nobody has set logging up."""

import contextlib
import logging
import sys
from collections.abc import Iterator

from tqdm import tqdm

_logger = logging.getLogger("gptmesh")


class _CellOutput(logging.Handler):
    """Prints info messages, and passes warnings on to the root logger."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING:
            tqdm.write(record.getMessage(), sys.stdout)  # Above the progress bar.
        else:
            logging.root.handle(record)


def in_notebook() -> bool:
    """Jupyter, Colab and VS Code run a kernel. IPython in a terminal has none."""
    ipython = sys.modules.get("IPython")
    return bool(ipython and hasattr(ipython.get_ipython(), "kernel"))


def is_showing_messages() -> bool:
    return any(isinstance(handler, _CellOutput) for handler in _logger.handlers)


@contextlib.contextmanager
def showing_messages() -> Iterator[None]:
    """Does nothing outside a notebook, or if the user has configured logging."""
    is_set_up = _logger.level or _logger.handlers or logging.root.level != logging.WARNING
    if not in_notebook() or is_set_up or not _logger.propagate:
        yield
        return
    _logger.addHandler(handler := _CellOutput())
    _logger.setLevel(logging.INFO)
    _logger.propagate = False
    try:
        yield
    finally:
        _logger.removeHandler(handler)
        _logger.setLevel(logging.NOTSET)
        _logger.propagate = True
