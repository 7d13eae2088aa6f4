"""The loss as a few lines of ASCII, which any terminal or log file can show."""

import statistics

from gptmesh.errors import InputError
from gptmesh.report.axis import Axis, short
from gptmesh.report.history import History, finite, read_history
from gptmesh.report.verdict import verdict

WIDTH, HEIGHT = 60, 10  # Of the plot, with its labels.
_HEADLINE = ("loss", "perplexity", "bits_per_byte", "accuracy", "lambada_acc")


def loss_plot(history: History) -> str:
    """Training and validation loss by step. Empty if no finite loss was logged."""
    curves = {
        "*": finite(history.train.get("loss", [])),
        "o": finite(history.eval.get("loss", [])),
    }
    points = [point for curve in curves.values() for point in curve]
    if not points:
        return ""
    steps = Axis(0, max(history.last_step, 1))
    losses = Axis.spanning([loss for _, loss in points], allow_log=True)
    top, bottom = short(losses.high), short(losses.low)
    margin = max(len(top), len(bottom))
    columns, rows = WIDTH - margin - 2, HEIGHT - 2
    grid = [[" "] * columns for _ in range(rows)]
    for mark, curve in curves.items():
        for step, loss in curve:
            row = round((1 - losses.position(loss)) * (rows - 1))
            grid[row][round(max(steps.position(step), 0) * (columns - 1))] = mark
    labels = [top, *[""] * (rows - 2), bottom]
    lines = [f"{label:>{margin}} |{''.join(row)}" for label, row in zip(labels, grid, strict=True)]
    lines.append(f"{'':{margin}} +{'-' * columns}")
    legend = "* train  o validation" if curves["o"] else "* train"
    legend += "  (log scale)" if losses.logarithmic else ""
    last = f"step {history.last_step:,}"
    room = max(columns - len(last) - 1, 0)
    lines.append(f"{'':{margin + 2}}{legend if len(legend) <= room else '':{room}} {last}")
    return "\n".join(line.rstrip() for line in lines)


def summarize(folder: str, step: int) -> str:
    """The loss plot and last metrics of a run that was saved at `step`."""

    def when(logged_at: int) -> str:
        return "" if logged_at == step else f" at step {logged_at}"

    try:
        history = read_history(folder)
    except InputError:  # The run has warned of that log, and has not failed.
        return f"{folder} is at step {step}.\n"
    lines = [loss_plot(history).rstrip("\n"), f"{folder} is at step {step}."]
    speeds = [value for _, value in finite(history.train.get("tokens_per_second", []))]
    if losses := finite(history.train.get("loss", [])):
        speed = f", at {statistics.median(speeds):,.0f} tokens/s" if speeds else ""
        lines.append(f"Training loss {losses[-1][1]:.4f}{when(losses[-1][0])}{speed}.")
    values = {name: dict(finite(history.eval.get(name, []))) for name in _HEADLINE}
    if steps := [at for by_step in values.values() for at in by_step]:
        last = max(steps)
        metrics = [f"{name} {value[last]:.4f}" for name, value in values.items() if last in value]
        lines.append(f"Validation{when(last)}: {', '.join(metrics)}.")
    return "".join(f"{line}\n" for line in [*lines, *verdict(history)] if line)
