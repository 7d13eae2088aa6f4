"""A run's summary in a few lines of ASCII, which any terminal or log file can show."""

import dataclasses
import statistics

from gptmesh.config.metric_names import higher_is_better, label, reward_metric
from gptmesh.errors import InputError, option
from gptmesh.report.chart import Axis, short
from gptmesh.report.history import History, finite, read_history

WIDTH, HEIGHT = 60, 10  # Of the plot, with its labels.
_HEADLINE = ("loss", "perplexity", "bits_per_byte", "accuracy", "lambada_acc")


def plot(history: History) -> str:
    """The loss or the reward by step, in training and validation. Empty if none was finite."""
    metric = history.main_metric
    curves = {
        "*": finite(history.train.get(metric, [])),
        "o": finite(history.eval.get(metric, [])),
    }
    points = [point for curve in curves.values() for point in curve]
    if not points:
        return ""
    steps = Axis(0, max(history.last_step, 1))
    values = Axis.spanning([value for _, value in points])
    if metric == "reward":
        values = dataclasses.replace(values, logarithmic=False)
    top, bottom = short(values.high), short(values.low)
    margin = max(len(top), len(bottom))
    columns, rows = WIDTH - margin - 2, HEIGHT - 2
    grid = [[" "] * columns for _ in range(rows)]
    for mark, curve in curves.items():
        for step, value in curve:
            row = round((1 - values.position(value)) * (rows - 1))
            grid[row][round(max(steps.position(step), 0) * (columns - 1))] = mark
    ticks = [top, *[""] * (rows - 2), bottom]
    lines = [f"{tick:>{margin}} |{''.join(row)}" for tick, row in zip(ticks, grid, strict=True)]
    lines.append(f"{'':{margin}} +{'-' * columns}")
    legend = "* train  o validation" if curves["o"] else "* train"
    legend += "  (log scale)" if values.logarithmic else "  (reward)" * (metric == "reward")
    last = f"step {history.last_step:,}"
    room = max(columns - len(last) - 1, 0)
    lines.append(f"{'':{margin + 2}}{legend if len(legend) <= room else '':{room}} {last}")
    return "\n".join(line.rstrip() for line in lines)


def summarize(folder: str, step: int) -> str:
    """The plot and last metrics of a run that was saved at `step`."""

    def when(logged_at: int) -> str:
        return "" if logged_at == step else f" at step {logged_at}"

    try:
        history = read_history(folder)
    except InputError:  # The run has warned of that log, and has not failed.
        return f"{folder} is at step {step}.\n"
    lines = [plot(history), f"{folder} is at step {step}."]
    for at, value in finite(history.train.get(history.main_metric, []))[-1:]:
        lines.append(f"Training {history.main_metric} {value:.4f}{when(at)}{_speed(history)}.")
    names = "reward", "exact_match", *map(reward_metric, history.rewards), "stopped", *_HEADLINE
    values = {label(name): dict(finite(history.eval.get(name, []))) for name in names}
    if steps := [at for by_step in values.values() for at in by_step]:
        last = max(steps)
        metrics = [f"{name} {value[last]:.4f}" for name, value in values.items() if last in value]
        lines.append(f"Validation{when(last)}: {', '.join(metrics)}.")
    return "".join(f"{line}\n" for line in [*lines, *verdict(history)] if line)


def _speed(history: History) -> str:
    for unit, digits in ("tokens", 0), ("answers", 1):
        if speeds := [value for _, value in finite(history.train.get(f"{unit}_per_second", []))]:
            return f", at {statistics.median(speeds):,.{digits}f} {unit}/s"
    return ""


def verdict(history: History) -> list[str]:
    """Compares the last validation with the first and the best, and warns if it is worse."""
    name = str(history.config.get("best_metric", "loss"))
    values = dict(history.comparable(name))
    if not (last := max(values, default=0)):
        return []
    scores = dict(finite(list(values.items())))
    mode = history.config.get("best_mode")
    extreme, name = max if higher_is_better(name, mode, history.rewards) else min, label(name)
    # Of equal scores, the kept step is the best.
    kept_first = sorted(scores, key=lambda step: step != history.best_step)
    best = extreme(kept_first, key=scores.__getitem__, default=last)

    def shown(step: int) -> str:
        roles = ["the last"] * (step == last) + ["the best"] * (step == best and step in scores)
        value = f"{scores[step]:.4f}" if step in scores else "not finite"
        return f"{value} at step {step}" + (f" ({' and '.join(roles)})" if roles else "")

    def beats_last(step: int) -> bool:
        if step not in scores or last not in scores:
            return step in scores
        return extreme(scores[step], scores[last]) != scores[last]

    steps = sorted({0, best, last} & set(values))
    comparison = f"Validation {name}: {', '.join(map(shown, steps))}."
    if not beats_last(best):
        return [comparison]
    warning = "The last step is worse than the best."
    if beats_last(0):
        warning = f"Training has made the model worse: its {name} was {scores[0]:.4f} at step 0."
    if history.best_step is not None:
        warning += f" {option('step', 'best')} gives step {history.best_step}."
    return [comparison, warning]
