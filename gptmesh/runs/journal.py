"""What a run writes down as it goes: `metrics.jsonl`, `samples.jsonl` and TensorBoard events."""

import contextlib
import errno
import json
import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from gptmesh import ownership, storage
from gptmesh.runs.events import EventWriter
from gptmesh.runs.trackers import Tracker

logger = logging.getLogger(__name__)

METRICS, SAMPLES, EVENTS = "metrics.jsonl", "samples.jsonl", "events"
DAMAGED = "damaged-lines.txt"


def to_json_line(values: Mapping[str, Any]) -> str:
    """JSON has no NaN or infinity, so those become null."""
    return json.dumps(
        {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()}
    )


def read_lines(path: str) -> list[dict[str, Any]]:
    """The whole lines of a log, which a kill may have left with a torn one at its end."""
    lines, texts = [], storage.read_bytes(path).splitlines() if storage.exists(path) else []
    for number, text in enumerate(texts, 1):
        if line := _parse(text):
            lines.append(line)
        elif text.strip() and number < len(texts):
            logger.warning("%s, line %d: is damaged, and is left out.", path, number)
    return lines


def _parse(text: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(line := json.loads(text), dict) and isinstance(line.get("step"), int):
            return line
    return None


def _drop_lines_past(step: int, folder: str, name: str) -> None:
    """A line that is not whole, or not ours, moves to a file of its own."""
    path, aside = storage.join(folder, name), storage.join(folder, DAMAGED)
    texts = storage.read_bytes(path).splitlines()
    if texts and not _parse(texts[-1]) and re.match(ownership.LOG, texts[-1]):
        texts.pop()  # A kill tore it.
    lines = [(text + b"\n", _parse(text)) for text in texts]
    damaged = {n: text for n, (text, line) in enumerate(lines, 1) if text.strip() and not line}
    if damaged:
        ownership.require_own(aside, ownership.FILE)
        storage.append_bytes(aside, b"".join(damaged.values()))
    for number in damaged:
        logger.warning(
            "%s, line %d: is damaged, and is left out. %s has it.", path, number, DAMAGED
        )
    storage.write_bytes(path, b"".join(text for text, x in lines if x and x["step"] <= step))


def _require_ours(path: str) -> None:
    if storage.kind(path) and not ownership.is_own(path, ownership.LOG):
        raise FileExistsError(errno.EEXIST, "something else has its name", path)


class Journal:
    """A log that cannot be written gets one warning, and never ends the run."""

    trackers: Sequence[Tracker] = ()  # They get the metrics too.

    def __init__(self, folder: str, resumed_step: int) -> None:
        """Drops what a killed run logged past `resumed_step`, so that no step stands twice."""
        self._folder = folder
        self._failed: set[str] = set()
        self._events: EventWriter | None = None
        for name in (METRICS, SAMPLES):
            with self._writing(name) as path:
                if storage.kind(path):
                    _require_ours(path)
                    _drop_lines_past(resumed_step, folder, name)
        with self._writing(EVENTS) as path:
            self._events = EventWriter(path, resumed_step)

    def metrics(self, step: int, split: str, values: Mapping[str, float]) -> None:
        self._append(METRICS, {"step": step, "split": split, **values})
        scalars = {f"{split}/{name}": value for name, value in values.items()}
        self._add_event(lambda events: events.scalars(step, scalars))
        for tracker in self.trackers:
            tracker.scalars(step, scalars)

    def sample(self, step: int, number: int, prompt: str, text: str) -> None:
        self._append(SAMPLES, {"step": step, "prompt": prompt, "text": text})
        self._add_event(lambda events: events.text(step, f"samples/{number}", prompt + text))

    def close(self) -> None:
        with contextlib.suppress(OSError):  # Every event was flushed, or was warned about.
            if self._events:
                self._events.close()

    def _append(self, name: str, line: Mapping[str, Any]) -> None:
        with self._writing(name) as path:
            if name in self._failed:  # The failure may have been that the file is the user's.
                _require_ours(path)
            storage.append_bytes(path, f"{to_json_line(line)}\n".encode())

    def _add_event(self, write: Callable[[EventWriter], None]) -> None:
        # TensorBoard reads nothing past a torn record, so after a failure the file is given up.
        if self._events and EVENTS not in self._failed:
            with self._writing(EVENTS):
                write(self._events)
                self._events.flush()

    @contextlib.contextmanager
    def _writing(self, name: str) -> Iterator[str]:
        path = storage.join(self._folder, name)
        try:
            yield path
        except OSError as error:
            if name not in self._failed:
                self._failed.add(name)
                logger.warning(
                    "%s: cannot be written (%s). The run goes on, and this log will have gaps.",
                    *(path, error.strerror),
                )


class NoJournal(Journal):
    """For a process other than the chief, whose metrics are the same."""

    def __init__(self) -> None:
        pass

    def metrics(self, step: int, split: str, values: Mapping[str, float]) -> None:
        pass

    def sample(self, step: int, number: int, prompt: str, text: str) -> None:
        pass

    def close(self) -> None:
        pass
