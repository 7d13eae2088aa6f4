"""Real text that every Python installation has: its standard library's source."""

import json
import sysconfig
from pathlib import Path

from gptmesh.errors import InputError


def write_stdlib_source(path: str) -> None:
    """Writes the top-level modules as JSON Lines, one document each."""
    folder = Path(sysconfig.get_path("stdlib"))
    modules = sorted(folder.glob("[a-z]*.py"))
    if not modules:
        raise InputError(
            f"{folder}: has no source files. Use `gptmesh train quickstart --data FILE`."
        )
    with open(path, "w", encoding="utf-8") as file:
        for module in modules:
            print(json.dumps({"text": module.read_text("utf-8", "replace")}), file=file)
