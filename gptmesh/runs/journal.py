"""What a run writes down as it goes: `metrics.jsonl`, `samples.jsonl` and TensorBoard events."""

import contextlib
import errno
import html
import json
import logging
import math
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from gptmesh import ownership, storage
from gptmesh.data.records import frame_record
from gptmesh.runs.trackers import Tracker
from gptmesh.runtime import tf

logger = logging.getLogger(__name__)

METRICS, SAMPLES, EVENTS = "metrics.jsonl", "samples.jsonl", "events"
DAMAGED = "damaged-lines.txt"
_LEFT_OUT = "%s, line %d: is damaged, and is left out."
_FILE_PREFIX = "events.out.tfevents."
# On a single line, nothing in a <pre> element can open a Markdown block.
_ENTITIES = str.maketrans({"\n": "&#10;", "\r": "&#13;", "\t": "&#9;", "\0": "&#xFFFD;"})


class EventWriter:
    """Adds a TensorBoard event file to a folder, with no need of that package or of eager mode.

    TensorBoard drops what earlier files hold past `resumed_step`: a killed run's lost steps.
    """

    def __init__(self, folder: str, resumed_step: int) -> None:
        storage.make_dirs(folder)
        self._path = storage.join(folder, _next_file_name(folder))
        self._write(file_version="brain.Event:2")
        # TensorBoard drops events from a START's step on, but ignores the first START that it
        # sees. So a new run writes one too.
        start = tf.compat.v1.SessionLog(status=tf.compat.v1.SessionLog.START)
        self._write(step=resumed_step + 1, session_log=start)

    def scalars(self, step: int, values: Mapping[str, float | None]) -> None:
        """None stands for a value that was not finite, as in `metrics.jsonl`."""
        summary = tf.compat.v1.Summary()
        for tag, value in values.items():
            summary.value.add(tag=tag, simple_value=math.nan if value is None else float(value))
        self._write(step=step, summary=summary)

    def text(self, step: int, tag: str, text: str) -> None:
        """Shown as it is, although TensorBoard reads text as Markdown with HTML in it."""
        shown = f"<pre><code>{html.escape(text).translate(_ENTITIES)}</code></pre>"
        summary = tf.compat.v1.Summary()
        value = summary.value.add(tag=tag)
        value.metadata.plugin_data.plugin_name = "text"
        value.tensor.dtype = tf.string.as_datatype_enum
        value.tensor.string_val.append(shown.encode(errors="backslashreplace"))
        self._write(step=step, summary=summary)

    def _write(self, **fields: Any) -> None:
        event = tf.compat.v1.Event(wall_time=time.time(), **fields)
        storage.append_bytes(self._path, frame_record(event.SerializeToString()))


def _next_file_name(folder: str) -> str:
    """Sorts last, as TensorBoard needs, even within one second or on a clock that is behind."""
    pattern = re.compile(re.escape(_FILE_PREFIX) + r"(\d+)")
    taken = [int(found[1]) for name in storage.list_dir(folder) if (found := pattern.match(name))]
    return f"{_FILE_PREFIX}{max(int(time.time()), max(taken, default=0) + 1):010d}.gptmesh"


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
            logger.warning(_LEFT_OUT, path, number)
    return lines


def _parse(text: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(line := json.loads(text), dict) and isinstance(line.get("step"), int):
            return line
    return None


def _drop_lines_past(step: int, folder: str, name: str) -> None:
    """A line that is not whole, or not ours, moves to a file of its own."""
    path, aside = storage.join(folder, name), storage.join(folder, DAMAGED)
    if not storage.kind(path):
        return
    _require_ours(path)
    texts = storage.read_bytes(path).splitlines()
    if texts and not _parse(texts[-1]) and re.match(ownership.LOG, texts[-1]):
        texts.pop()  # A kill tore it.
    lines = [(text + b"\n", _parse(text)) for text in texts]
    for number, (text, line) in enumerate(lines, 1):
        if text.strip() and not line:
            ownership.require_own(aside, ownership.FILE)
            storage.append_bytes(aside, text)
            logger.warning(f"{_LEFT_OUT} {DAMAGED} has it.", path, number)
    storage.write_bytes(path, b"".join(text for text, x in lines if x and x["step"] <= step))


def _require_ours(path: str) -> None:
    if storage.kind(path) and not ownership.is_own(path, ownership.LOG):
        raise FileExistsError(errno.EEXIST, "something else has its name", path)


class Journal:
    """A log that cannot be written gets one warning, and never ends the run."""

    trackers: Sequence[Tracker] = ()  # They get the metrics too.

    def __init__(self, folder: str | None, resumed_step: int) -> None:
        """Drops what a killed run logged past `resumed_step`, so that no step stands twice.

        With no folder it writes nothing: a job's other processes have the chief's metrics.
        """
        self._folder = folder
        self._failed: set[str] = set()
        self._events: EventWriter | None = None
        if folder is None:
            return
        for name in (METRICS, SAMPLES):
            with self._writing(name):
                _drop_lines_past(resumed_step, folder, name)
        with self._writing(EVENTS):
            self._events = EventWriter(storage.join(folder, EVENTS), resumed_step)

    def metrics(self, step: int, split: str, values: Mapping[str, float]) -> None:
        self._append(METRICS, {"step": step, "split": split, **values})
        scalars = {f"{split}/{name}": value for name, value in values.items()}
        self._add_event(lambda events: events.scalars(step, scalars))
        for tracker in self.trackers:
            tracker.scalars(step, scalars)

    def sample(self, step: int, number: int, prompt: str, text: str) -> None:
        self._append(SAMPLES, {"step": step, "prompt": prompt, "text": text})
        self._add_event(lambda events: events.text(step, f"samples/{number}", prompt + text))

    def answers(self, step: int, samples: Sequence[Mapping[str, Any]]) -> None:
        """A validation's answers to its first rows."""
        for sample in samples:
            self._append(SAMPLES, {"step": step, **sample})
        if text := "\n\n".join(f"{sample['prompt']}\n{sample['text']}" for sample in samples):
            self._add_event(lambda events: events.text(step, "answers", text))

    def _append(self, name: str, line: Mapping[str, Any]) -> None:
        if self._folder is None:
            return
        with self._writing(name):
            path = storage.join(self._folder, name)
            if name in self._failed:  # The failure may have been that the file is the user's.
                _require_ours(path)
            storage.append_bytes(path, f"{to_json_line(line)}\n".encode())

    def _add_event(self, write: Callable[[EventWriter], None]) -> None:
        # TensorBoard reads nothing past a torn record, so after a failure the file is given up.
        if self._events and EVENTS not in self._failed:
            with self._writing(EVENTS):
                write(self._events)

    @contextlib.contextmanager
    def _writing(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if name not in self._failed:
                self._failed.add(name)
                logger.warning(
                    "%s: cannot be written (%s). The run goes on, and this log will have gaps.",
                    *(storage.join(str(self._folder), name), error.strerror),
                )
