"""The report as one HTML file that needs nothing else."""

import os
from collections.abc import Sequence
from html import escape

from gptmesh import ownership, storage
from gptmesh.errors import InputError
from gptmesh.report import sections
from gptmesh.report.history import History, read_history
from gptmesh.report.style import STYLE, colour_class

# By this, `ownership` knows a report that may be overwritten.
_OPENING = "<!doctype html>\n<!-- Written by gptmesh report. -->\n"
# A second guard behind the escaping: the browser may run nothing and fetch nothing.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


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
        sections.Run(name, colour_class(index), history)
        for index, (name, history) in enumerate(zip(names, histories, strict=True))
    ]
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
{sections.final_metrics(runs)}
{sections.curves(runs)}
{sections.variable_norms(runs)}
{sections.samples(runs)}
{sections.settings(runs)}
</body>
</html>
"""
