"""The report as one HTML file that needs nothing else. All text from a run is escaped."""

import itertools
import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import NamedTuple

from gptmesh import ownership, storage
from gptmesh.config.metric_names import is_of_answers, reward_metric
from gptmesh.errors import InputError
from gptmesh.report.chart import Curve, chart, short
from gptmesh.report.history import History, JudgedAnswer, Sample, Series, finite, read_history
from gptmesh.report.style import STYLE, colour_class
from gptmesh.report.terminal import verdict

# By this, `ownership` knows a report that may be overwritten.
_OPENING = "<!doctype html>\n<!-- Written by gptmesh report. -->\n"
# A second guard behind the escaping: the browser may run nothing and fetch nothing.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_TRAIN_TITLES = {
    "reward_std": "Deviation of the rewards",
    "zero_std_share": "Share of groups with equal rewards",
    "truncated_share": "Share of answers cut off",
    "answer_tokens": "Tokens in an answer",
    "entropy": "Entropy",
    "kl": "KL from the starting model",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "weight_norm": "Weight norm",
    "clipped_share": "Share of steps clipped",
    "skipped_steps": "Skipped updates",
    "tokens_per_second": "Tokens per second",
    "flops_per_second": "FLOP/s",
    "answers_per_second": "Answers per second",
    "sampling_share": "Share of time sampling",
    "data_wait_share": "Share of time waiting for data",
    "memory_bytes": "Memory, bytes",
}
_ANSWER_TITLES = {
    "reward": "Validation reward",
    "exact_match": "Validation exact match",
    "stopped": "Validation answers not cut off",
}
_EVAL_TITLES = {
    "bits_per_byte": "Validation bits per byte",
    "accuracy": "Validation token accuracy",
    "lambada_acc": "LAMBADA accuracy",
}
_NORMS = ("grad_norm", "weight_norm")
_NOT_SETTINGS = (
    *("format_version", "gptmesh_version", "real_path", "model_path", "config_dir"),
    "auto_precision",
)
_MOST_EARLIER_SAMPLES = 20
_ABSENT = "–"


class _Run(NamedTuple):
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


def write_report(folders: Sequence[str], output: str) -> None:
    """Writes a page with these runs side by side. Replaces no file but an earlier report."""
    if not folders:
        raise InputError("No run to report on. Name at least one run folder.")
    page = _render([read_history(folder) for folder in folders])
    try:
        if storage.kind(output) and not ownership.is_own(output, ownership.REPORT):
            raise InputError(
                f"{output}: already exists and is not a report. Choose another name for the output."
            )
        # JSON and file names can hold lone surrogates, which UTF-8 cannot.
        ownership.replace(output, page.encode(errors="backslashreplace"), ownership.REPORT)
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        raise InputError(
            f"{output}: cannot be written ({error.strerror}). "
            "Choose a file in a folder that exists and is writable."
        ) from None


def _render(histories: Sequence[History]) -> str:
    names = [os.path.basename(os.path.abspath(history.folder)) for history in histories]
    if len(set(names)) < len(names):
        names = [history.folder for history in histories]
    runs = [
        _Run(name, colour_class(index), history)
        for index, (name, history) in enumerate(zip(names, histories, strict=True))
    ]
    rewards = _union(history.rewards for history in histories)
    titles = _ANSWER_TITLES | {
        reward_metric(name): f"Validation reward: {name}"
        for name in rewards
        if name != "exact_match"
    }
    titles |= _EVAL_TITLES | {
        metric: f"Validation loss on {metric.removesuffix('/loss')}"
        for metric in _union(history.eval for history in histories)
        if metric.endswith("/loss") and metric not in titles
    }
    final = [_final_metrics(history, titles) for history in histories]
    norms = [_highest_norms(history) for history in histories]
    return f"""{_OPENING}<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(", ".join(names))} · gptmesh</title>
<style>{STYLE}</style>
</head>
<body>
<h1>Training report</h1>
<div class="legend">{"".join(run.badge for run in runs)}</div>
<h2>Final metrics</h2>{"".join(map(_verdict, runs))}{_table(runs, final)}
{_answers(runs)}
{_curves(runs, titles)}
{_folded("Highest gradient norm of each variable", _table(runs, norms)) if any(norms) else ""}
{_samples(runs)}
{_settings(runs)}
</body>
</html>
"""


def _curves(runs: Sequence[_Run], eval_titles: Mapping[str, str]) -> str:
    last_step = max(run.history.last_step for run in runs)
    figures = [_main_chart(runs, metric, last_step) for metric in ("reward", "loss")]
    for metric, title in eval_titles.items():
        lines = [run.validation_curve(metric) for run in runs if run.history.main_metric != metric]
        figures.append(chart(title, lines, last_step, from_zero=_is_of_answers(runs, metric)))
    logged = _union(run.history.train for run in runs)
    parts = {
        x: f"Training reward: {x.partition('/')[2]}" for x in logged if x.startswith("rewards/")
    }
    for metric, title in ((parts if len(parts) > 1 else {}) | _TRAIN_TITLES).items():
        lines = [run.curve(metric) for run in runs]
        figures.append(chart(title, lines, last_step, from_zero=metric not in _NORMS))
    if not any(figures):
        return '<p class="note">No metrics have been logged yet.</p>'
    return f'<h2>By step</h2><div class="cards">{"".join(figures)}</div>'


def _main_chart(runs: Sequence[_Run], metric: str, last_step: int) -> str:
    runs = [run for run in runs if run.history.main_metric == metric]
    curves = [run.curve(metric, "behind" if metric in run.history.eval else "") for run in runs]
    curves += [run.validation_curve(metric) for run in runs]
    title = f"Training {metric}"
    if any(metric in run.history.eval for run in runs):
        title = f"{metric.capitalize()}: training (faint) and validation (bold)"
    return chart(title, curves, last_step, from_zero=metric == "reward", wide=True)


def _is_of_answers(runs: Sequence[_Run], metric: str) -> bool:
    return any(is_of_answers(metric, run.history.rewards) for run in runs)


def _final_metrics(history: History, eval_titles: Mapping[str, str]) -> dict[str, str]:
    def last(series: Series | None) -> str:
        if not series:
            return _ABSENT
        step, value = series[-1]
        text = "not finite" if value is None else short(value)
        return text if step == history.last_step else f"{text} at step {step:,}"

    titles = {"loss": "Validation loss", "perplexity": "Validation perplexity", **eval_titles}
    kept, main = history.best_step, history.main_metric
    best = _extreme(history.comparable(main), highest=main == "reward")
    costs = "tokens_per_second", "answers_per_second", "memory_bytes"
    return {
        "Step": f"{history.last_step:,}",
        **{title: _ABSENT for x in ("reward", "loss") for title in _main_titles(x)},  # The order.
        **dict(zip(_main_titles(main), (last(history.train.get(main)), best), strict=True)),
        "Kept as best (--step best)": _ABSENT if kept is None else f"step {kept:,}",
        **{title: last(history.eval.get(metric)) for metric, title in titles.items()},
        **{_TRAIN_TITLES[metric]: last(history.train.get(metric)) for metric in costs},
    }


def _main_titles(metric: str) -> tuple[str, str]:
    return f"Training {metric}", f"Best validation {metric}"


def _highest_norms(history: History) -> dict[str, str]:
    return {
        metric.removeprefix("grad_norm/"): _extreme(series, highest=True)
        for metric, series in history.train.items()
        if metric.startswith("grad_norm/")
    }


def _answers(runs: Sequence[_Run]) -> str:
    sections = []
    for run in runs:
        steps = [[*x] for _, x in itertools.groupby(run.history.answers, lambda x: x.step)][::-1]
        if not steps:
            continue
        latest, *earlier = steps
        sections.append(f"<h3>{run.badge}</h3>{_answer_table(latest)}")
        if earlier:
            shown = earlier[:: math.ceil(len(earlier) / _MOST_EARLIER_SAMPLES)]
            summary = f"Earlier answers ({len(shown):,} of {len(earlier):,} validations)"
            sections.append(_folded(summary, "".join(map(_answer_table, shown))))
    return f"<h2>Answers to the first validation rows</h2>{''.join(sections)}" if sections else ""


def _answer_table(answers: Sequence[JudgedAnswer]) -> str:
    """One validation's. A column that no row fills is left out."""

    def text(value: object) -> str:
        return "" if value is None else f"<pre>{escape(str(value))}</pre>"

    def cells(answer: JudgedAnswer) -> dict[str, str]:
        cut_off = "<small>cut off</small>" * (answer.finish_reason == "length")
        return {
            "Prompt": text(answer.prompt),
            f"Answer at step {answer.step:,}": text(answer.text) + cut_off,
            "Expected": text(answer.expected),
            "Exact match": {"True": "yes", "False": "no"}.get(str(answer.exact_match), ""),
            "Reward": short(answer.reward) if type(answer.reward) is float else "",
        }

    rows = [*map(cells, answers)]
    titles = [title for title in rows[0] if any(row[title] for row in rows)]
    body = "".join(f"<tr><td>{'</td><td>'.join(row[x] for x in titles)}</td></tr>" for row in rows)
    return (
        f'<div class="table answers"><table><thead><tr><th>{"</th><th>".join(titles)}</th></tr>'
        f"</thead><tbody>{body}</tbody></table></div>"
    )


def _samples(runs: Sequence[_Run]) -> str:
    groups = []
    for prompt in _union([sample.prompt for sample in run.history.samples] for run in runs):
        cards = "".join(_sample_card(run, prompt) for run in runs)
        groups.append(f'<div class="cards samples">{cards}</div>')
    return f"<h2>Samples</h2>{''.join(groups)}" if groups else ""


def _settings(runs: Sequence[_Run]) -> str:
    configs = [
        {key: json.dumps(x, ensure_ascii=False) for key, x in run.history.config.items()}
        for run in runs
    ]
    keys = [key for key in _union(configs) if key not in _NOT_SETTINGS]
    everything = _folded("Every key", _table(runs, configs, keys))
    if differing := [key for key in keys if len({config.get(key) for config in configs}) > 1]:
        return f"<h2>Config keys that differ</h2>{_table(runs, configs, differing)}{everything}"
    note = '<p class="note">These runs have the same config.</p>' if len(runs) > 1 else ""
    return f"<h2>Config</h2>{note}{everything}"


def _verdict(run: _Run) -> str:
    if not (lines := list(map(escape, verdict(run.history)))):
        return ""
    warnings = "".join(f" <strong>{line}</strong>" for line in lines[1:])
    return f"<p>{run.badge} {lines[0]}{warnings}</p>"


def _sample_card(run: _Run, prompt: str) -> str:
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


def _extreme(series: Series, highest: bool = False) -> str:
    if not (points := finite(series)):
        return _ABSENT
    step, value = (max if highest else min)(points, key=lambda point: point[1])
    return f"{short(value)} at step {step:,}"


def _table(
    runs: Sequence[_Run], columns: Sequence[Mapping[str, str]], titles: list[str] | None = None
) -> str:
    """A column for each run, and a row for each title at which some column has a value."""
    head, body = "".join(f"<th>{run.badge}</th>" for run in runs), ""
    for title in _union(columns) if titles is None else titles:
        cells = [escape(column.get(title, _ABSENT)) for column in columns]
        if set(cells) != {_ABSENT}:
            body += f"<tr><th>{escape(title)}</th><td>{'</td><td>'.join(cells)}</td></tr>"
    return (
        f'<div class="table"><table><thead><tr><th></th>{head}</tr></thead>'
        f"<tbody>{body}</tbody></table></div>"
    )


def _folded(summary: str, content: str) -> str:
    return f"<details><summary>{summary}</summary>{content}</details>"


def _union(groups: Iterable[Iterable[str]]) -> list[str]:
    """Each name once, in order of appearance."""
    return list(dict.fromkeys(name for group in groups for name in group))
