"""The loss as a few lines of ASCII, which any terminal or log file can show."""

import statistics

from gptmesh.report.axis import Axis, short
from gptmesh.report.history import History, finite, read_history

_HEADLINE = ("loss", "perplexity", "bits_per_byte", "accuracy", "lambada_acc")


def loss_plot(history: History, width: int = 60, height: int = 10) -> str:
    """Training and validation loss by step, in `width` columns and `height` lines in all.

    Empty if no finite loss was logged. A size too small to draw in is raised to one that is not.
    """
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
    columns, rows = max(width - margin - 2, 12), max(height - 2, 2)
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


def summarize(folder: str) -> str:
    """A run's loss plot and last figures."""
    history = read_history(folder)
    lines = [loss_plot(history).rstrip("\n"), f"{folder} is at step {history.last_step}."]
    speeds = [value for _, value in finite(history.train.get("tokens_per_second", []))]
    if losses := finite(history.train.get("loss", [])):
        speed = f", at {statistics.median(speeds):,.0f} tokens/s" if speeds else ""
        lines.append(f"Training loss {losses[-1][1]:.4f}{speed}.")
    last = {name: finite(history.eval.get(name, [])) for name in _HEADLINE}
    if figures := [f"{name} {series[-1][1]:.4f}" for name, series in last.items() if series]:
        lines.append(f"Validation: {', '.join(figures)}.")
    return "".join(f"{line}\n" for line in lines if line)
