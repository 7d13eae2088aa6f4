"""Prompts from a file or from standard input."""

import os
import shutil
import sys
import tempfile

from gptmesh.data.documents import format_suffix
from gptmesh.data.text_files import read_json_lines, read_text
from gptmesh.errors import InputError


def read_prompts(path: str) -> list[str]:
    """JSON Lines hold one a line. Any other file, or "-", is one prompt, less its last newline."""
    if path == "-":
        with tempfile.TemporaryDirectory() as folder:
            saved = os.path.join(folder, "standard input")
            with open(saved, "wb") as file:
                shutil.copyfileobj(sys.stdin.buffer, file)
            return read_prompts(saved)
    if format_suffix(path) not in (".jsonl", ".ndjson"):
        return [read_text(path).removesuffix("\n")]
    prompts = []
    for line, fields in read_json_lines(path):
        prompt = fields.get("prompt", fields.get("text"))
        if not isinstance(prompt, str):
            raise InputError(f'{path}, line {line}: has no "prompt" or "text" string. Add one.')
        prompts.append(prompt)
    return prompts
