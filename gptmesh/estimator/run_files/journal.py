"""What a run writes down as it goes: `metrics.jsonl`, `samples.jsonl` and TensorBoard events."""

import contextlib
import json
import logging
import math
from collections.abc import Mapping
from typing import Any

from gptmesh import storage
from gptmesh.estimator.run_files.events import EventWriter

logger = logging.getLogger(__name__)

METRICS, SAMPLES = "metrics.jsonl", "samples.jsonl"


def to_json_line(values: Mapping[str, Any]) -> str:
    """JSON has no NaN or infinity, so those become null."""
    return json.dumps(
        {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()}
    )


def read_lines(path: str) -> list[dict[str, Any]]:
    """The whole lines of a log, which a kill may have left with a torn one at its end."""
    lines, texts = [], storage.read_bytes(path).splitlines() if storage.exists(path) else []
    for number, text in enumerate(texts, 1):
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(line := json.loads(text), dict) and isinstance(line.get("step"), int):
                lines.append(line)
                continue
        if text.strip() and number < len(texts):
            logger.warning("%s, line %d: is damaged, and is left out.", path, number)
    return lines


class Journal:
    def __init__(self, folder: str, resumed_step: int) -> None:
        """Drops what a killed run logged past `resumed_step`, so that no step stands twice."""
        self._folder = folder
        for path in (storage.join(folder, name) for name in (METRICS, SAMPLES)):
            if storage.exists(path):
                kept = [line for line in read_lines(path) if line["step"] <= resumed_step]
                storage.write_bytes(path, "".join(f"{json.dumps(x)}\n" for x in kept).encode())
        self._events = EventWriter(storage.join(folder, "events"), resumed_step)

    def metrics(self, step: int, split: str, values: Mapping[str, float]) -> None:
        self._append(METRICS, {"step": step, "split": split, **values})
        self._events.scalars(step, {f"{split}/{name}": value for name, value in values.items()})
        self._events.flush()

    def sample(self, step: int, number: int, prompt: str, text: str) -> None:
        self._append(SAMPLES, {"step": step, "prompt": prompt, "text": text})
        self._events.text(step, f"samples/{number}", prompt + text)
        self._events.flush()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # Every line was flushed, or has failed aloud already.
            self._events.close()

    def _append(self, name: str, line: Mapping[str, Any]) -> None:
        storage.append_bytes(storage.join(self._folder, name), f"{to_json_line(line)}\n".encode())


class NoJournal(Journal):
    """For a process other than the chief, whose figures are the same."""

    def __init__(self) -> None:
        pass

    def metrics(self, step: int, split: str, values: Mapping[str, float]) -> None:
        pass

    def sample(self, step: int, number: int, prompt: str, text: str) -> None:
        pass

    def close(self) -> None:
        pass
