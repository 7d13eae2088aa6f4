"""Reads the logs of a run, which may have been killed or may still be going."""

import dataclasses
import json
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gptmesh import storage
from gptmesh.config.metric_names import sizes_behind
from gptmesh.config.run_folder import best_steps
from gptmesh.errors import InputError

# Steps in rising order, each with its value: None where that was not finite.
Series = list[tuple[int, float | None]]


class Sample(NamedTuple):
    step: int
    prompt: str
    text: str


class JudgedAnswer(NamedTuple):
    step: int
    row: int
    prompt: str
    text: str
    expected: Any
    finish_reason: Any
    exact_match: Any
    reward: Any


@dataclasses.dataclass(frozen=True)
class History:
    """A run's config, its metrics by name, and its samples."""

    folder: str
    config: dict[str, Any]
    train: dict[str, Series]
    eval: dict[str, Series]
    samples: list[Sample]
    best_step: int | None = None  # Of the weights that --step best gives.
    answers: Sequence[JudgedAnswer] = ()  # By step and row.

    @property
    def rewards(self) -> list[str]:
        """The names of the config's."""
        given = self.config.get("rewards")
        return list(given) if isinstance(given, dict) else []

    @property
    def main_metric(self) -> str:
        """What shows that training works. Under rewards, the loss stays near 0."""
        is_rewarded = self.config.get("objective") == "grpo"
        return "reward" if is_rewarded or "reward" in self.train else "loss"

    def comparable(self, metric: str) -> Series:
        """The metric at the validations that scored the same data as its last one."""
        series = self.eval.get(metric, [])
        names = sizes_behind(metric, self.rewards, on_policy="answers_per_second" in self.train)
        sizes = [dict(self.eval.get(name, [])) for name in names]
        return [x for x in series if all(n.get(x[0]) == n.get(series[-1][0]) for n in sizes)]

    def last_metrics(self, step: int) -> dict[str, float]:
        """The last validation up to `step` with its own "step", and the last "train_loss"."""
        metrics: dict[str, float | None] = {}
        steps = [at for series in self.eval.values() for at, _ in series if at <= step]
        if steps:
            metrics["step"] = last = max(steps)
            metrics |= {k: x for k, series in self.eval.items() for at, x in series if at == last}
        if losses := [loss for at, loss in self.train.get("loss", []) if at <= step]:
            metrics["train_loss"] = losses[-1]
        return {name: math.nan if x is None else x for name, x in metrics.items()}

    @property
    def last_step(self) -> int:
        logged = (*self.train.values(), *self.eval.values())
        return max((series[-1][0] for series in logged), default=0)


def read_history(folder: str | os.PathLike[str]) -> History:
    """All that a run has logged so far, with a separate evaluator's lines among its own."""
    folder = os.fspath(folder)
    try:
        config = _read_config(folder)
        metrics = _read_metrics(folder)
        lines = _sample_lines(folder)
        samples, best = _samples_in(lines), next(reversed(best_steps(folder)), None)
        answers = _answers_in(lines + _sample_lines(storage.join(folder, "evaluator")))
        return History(folder, config, metrics["train"], metrics["eval"], samples, best, answers)
    except OSError as error:
        raise InputError(
            f"{error.filename or folder}: cannot be read ({error.strerror}). "
            "Check the path and its permissions."
        ) from None


def finite(series: Series) -> list[tuple[int, float]]:
    return [(step, value) for step, value in series if value is not None]


def _read_config(folder: str) -> dict[str, Any]:
    path = storage.join(folder, "config.json")
    config = storage.read_json(path) if storage.exists(path) else None
    if not isinstance(config, dict) or "format_version" not in config:
        raise InputError(
            f"{folder}: not a run folder, as it has no config.json written by gptmesh. "
            'Name the folder that is the run\'s "model_path".'
        )
    return config


def _read_metrics(folder: str) -> dict[str, dict[str, Series]]:
    splits: dict[str, dict[str, dict[int, float | None]]] = {"train": {}, "eval": {}}
    for log in (["metrics.jsonl"], ["evaluator", "metrics.jsonl"]):
        for line in _read_lines(storage.join(folder, *log), step=int, split=str):
            step, metrics = line.pop("step"), splits.get(line["split"], {})
            for name, value in line.items():
                if value is None or type(value) in (int, float):
                    usable = value is not None and math.isfinite(value)
                    metrics.setdefault(name, {})[step] = value if usable else None
    return {
        split: {name: sorted(values.items()) for name, values in metrics.items()}
        for split, metrics in splits.items()
    }


def _samples_in(lines: Sequence[dict[str, Any]]) -> list[Sample]:
    # A resumed run may sample a step again; the later line stands.
    texts = {(line["step"], line["prompt"]): line["text"] for line in lines if "row" not in line}
    samples = [Sample(step, prompt, text) for (step, prompt), text in texts.items()]
    return sorted(samples, key=lambda sample: sample.step)


def _answers_in(lines: Sequence[dict[str, Any]]) -> list[JudgedAnswer]:
    latest = {(x["step"], x["row"]): x for x in lines if type(x.get("row")) is int}
    return [
        JudgedAnswer._make(map(latest[key].get, JudgedAnswer._fields)) for key in sorted(latest)
    ]


def _sample_lines(folder: str) -> list[dict[str, Any]]:
    return list(_read_lines(storage.join(folder, "samples.jsonl"), step=int, prompt=str, text=str))


def _read_lines(path: str, **required: type) -> Iterator[dict[str, Any]]:
    if not storage.exists(path):
        return
    lines = storage.read_bytes(path).rstrip().split(b"\n")
    for number, text in enumerate(lines, start=1):
        try:
            line = json.loads(text)
        except (ValueError, RecursionError):
            if number == len(lines) or not text.strip():  # A writer may be in the midst of it.
                continue
            line = None
        if not isinstance(line, dict) or any(
            type(line.get(key)) is not kind for key, kind in required.items()
        ):
            keys = ", ".join(f'"{key}"' for key in required)
            raise InputError(
                f"{path}, line {number}: not a JSON object with {keys}. Mend or delete that line."
            )
        yield line
