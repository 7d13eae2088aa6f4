"""The parts of the report, each as HTML. All text from a run is escaped here or in `chart`."""

import dataclasses
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape

from gptmesh.report.axis import short
from gptmesh.report.chart import Curve, chart
from gptmesh.report.history import History, Sample, Series, finite
from gptmesh.report.verdict import verdict

_TRAIN_TITLES = {
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "weight_norm": "Weight norm",
    "clipped_share": "Share of steps clipped",
    "skipped_steps": "Skipped updates",
    "tokens_per_second": "Tokens per second",
    "flops_per_second": "FLOP/s",
    "data_wait_share": "Share of time waiting for data",
    "memory_bytes": "Memory, bytes",
}
_EVAL_TITLES = {
    "bits_per_byte": "Validation bits per byte",
    "accuracy": "Validation accuracy",
    "lambada_acc": "LAMBADA accuracy",
}
_NORMS = ("grad_norm", "weight_norm")
_NOT_SETTINGS = ("format_version", "gptmesh_version", "real_path", "model_path", "config_dir")
_MOST_EARLIER_SAMPLES = 20
_ABSENT = "–"


@dataclasses.dataclass(frozen=True)
class Run:
    name: str
    colour: str
    history: History

    @property
    def badge(self) -> str:
        return f'<span class="run {self.colour}">{escape(self.name)}</span>'

    def curve(self, metric: str, classes: str = "") -> Curve:
        return Curve(self.name, f"{self.colour} {classes}", self.history.train.get(metric, []))

    def validation_curve(self, metric: str) -> Curve:
        series = self.history.eval.get(metric, [])
        return Curve(f"{self.name}, validation", f"{self.colour} validation", series, dotted=True)


def curves(runs: Sequence[Run]) -> str:
    last_step = max(run.history.last_step for run in runs)
    validated = any("loss" in run.history.eval for run in runs)
    losses = [run.curve("loss", "behind" if "loss" in run.history.eval else "") for run in runs]
    losses += [run.validation_curve("loss") for run in runs]
    title = "Loss: training (faint) and validation (bold)" if validated else "Training loss"
    figures = [chart(title, losses, last_step, from_zero=False, wide=True)]
    for metric, title in _eval_titles(runs).items():
        lines = [run.validation_curve(metric) for run in runs]
        figures.append(chart(title, lines, last_step, from_zero=False))
    for metric, title in _TRAIN_TITLES.items():
        lines = [run.curve(metric) for run in runs]
        figures.append(chart(title, lines, last_step, from_zero=metric not in _NORMS))
    if not any(figures):
        return '<p class="note">No metrics have been logged yet.</p>'
    return f'<h2>By step</h2><div class="cards">{"".join(figures)}</div>'


def final_metrics(runs: Sequence[Run]) -> str:
    histories = [run.history for run in runs]
    rows = {
        "Step": [f"{history.last_step:,}" for history in histories],
        "Training loss": [_last(history.train.get("loss"), history) for history in histories],
        "Best validation loss": [_extreme(history.comparable("loss")) for history in histories],
        "Kept as best (--step best)": [
            _ABSENT if history.best_step is None else f"step {history.best_step:,}"
            for history in histories
        ],
    }
    titles = {"loss": "Validation loss", "perplexity": "Validation perplexity"} | _eval_titles(runs)
    for metric, title in titles.items():
        rows[title] = [_last(history.eval.get(metric), history) for history in histories]
    for metric in ("tokens_per_second", "memory_bytes"):
        rows[_TRAIN_TITLES[metric]] = [_last(run.train.get(metric), run) for run in histories]
    return f"<h2>Final metrics</h2>{''.join(map(_verdict, runs))}{_table(runs, rows)}"


def variable_norms(runs: Sequence[Run]) -> str:
    prefix = "grad_norm/"
    rows = {
        metric.removeprefix(prefix): [
            _extreme(run.history.train.get(metric), highest=True) for run in runs
        ]
        for metric in _union(run.history.train for run in runs)
        if metric.startswith(prefix)
    }
    return _folded("Highest gradient norm of each variable", _table(runs, rows)) if rows else ""


def samples(runs: Sequence[Run]) -> str:
    groups = []
    for prompt in _union([sample.prompt for sample in run.history.samples] for run in runs):
        cards = "".join(_sample_card(run, prompt) for run in runs)
        groups.append(f'<div class="cards samples">{cards}</div>')
    return f"<h2>Samples</h2>{''.join(groups)}" if groups else ""


def settings(runs: Sequence[Run]) -> str:
    configs = [run.history.config for run in runs]
    rows = {
        key: [
            json.dumps(config[key], ensure_ascii=False) if key in config else _ABSENT
            for config in configs
        ]
        for key in _union(configs)
        if key not in _NOT_SETTINGS
    }
    differing = {key: values for key, values in rows.items() if len(set(values)) > 1}
    everything = _folded("Every key", _table(runs, rows))
    if differing:
        return f"<h2>Config keys that differ</h2>{_table(runs, differing)}{everything}"
    note = '<p class="note">These runs have the same config.</p>' if len(runs) > 1 else ""
    return f"<h2>Config</h2>{note}{everything}"


def _verdict(run: Run) -> str:
    if not (lines := list(map(escape, verdict(run.history)))):
        return ""
    warnings = "".join(f" <strong>{line}</strong>" for line in lines[1:])
    return f"<p>{run.badge} {lines[0]}{warnings}</p>"


def _eval_titles(runs: Sequence[Run]) -> dict[str, str]:
    return _EVAL_TITLES | {
        metric: f"Validation loss on {metric.removesuffix('/loss')}"
        for metric in _union(run.history.eval for run in runs)
        if metric.endswith("/loss")
    }


def _sample_card(run: Run, prompt: str) -> str:
    newest_first = [sample for sample in reversed(run.history.samples) if sample.prompt == prompt]
    if not newest_first:
        return ""
    latest, *earlier = newest_first
    body = _sample(latest)
    if earlier:
        shown = earlier[:: math.ceil(len(earlier) / _MOST_EARLIER_SAMPLES)]
        summary = f"Earlier samples ({len(shown):,} of {len(earlier):,})"
        body += _folded(summary, "".join(map(_sample, shown)))
    return f'<article class="{run.colour}"><h3>{run.badge}</h3>{body}</article>'


def _sample(sample: Sample) -> str:
    text = f"<mark>{escape(sample.prompt)}</mark>{escape(sample.text)}"
    return f"<small>Step {sample.step:,}</small><pre>{text}</pre>"


def _last(series: Series | None, history: History) -> str:
    if not series:
        return _ABSENT
    step, value = series[-1]
    text = "not finite" if value is None else short(value)
    return text if step == history.last_step else f"{text} at step {step:,}"


def _extreme(series: Series | None, highest: bool = False) -> str:
    points = finite(series or [])
    if not points:
        return _ABSENT
    step, value = (max if highest else min)(points, key=lambda point: point[1])
    return f"{short(value)} at step {step:,}"


def _table(runs: Sequence[Run], rows: Mapping[str, Sequence[str]]) -> str:
    head = "".join(f"<th>{run.badge}</th>" for run in runs)
    body = "".join(
        f"<tr><th>{escape(title)}</th>{''.join(f'<td>{escape(cell)}</td>' for cell in cells)}</tr>"
        for title, cells in rows.items()
        if set(cells) != {_ABSENT}
    )
    return (
        f'<div class="table"><table><thead><tr><th></th>{head}</tr></thead>'
        f"<tbody>{body}</tbody></table></div>"
    )


def _folded(summary: str, content: str) -> str:
    return f"<details><summary>{summary}</summary>{content}</details>"


def _union(groups: Iterable[Iterable[str]]) -> list[str]:
    """Each name once, in order of appearance."""
    return list(dict.fromkeys(name for group in groups for name in group))
