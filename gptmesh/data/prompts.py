"""Prompts from a file or from standard input."""

import os
import sys
import tempfile

from gptmesh.data.documents import JSON_LINES, format_suffix
from gptmesh.data.text_files import MAX_HELD_CHARACTERS, read_json_lines, read_text
from gptmesh.errors import InputError


def read_prompts(path: str) -> list[str]:
    """JSON Lines hold one a line. Any other file, or "-", is one prompt, less its last newline."""
    if path == "-":
        return _from_standard_input()
    if format_suffix(path) not in JSON_LINES:
        return [read_text(path).removesuffix("\n")]
    prompts = []
    for line, fields in read_json_lines(path):
        prompt = fields.get("prompt", fields.get("text"))
        if not isinstance(prompt, str):
            raise InputError(f'{path}, line {line}: has no "prompt" or "text" string. Add one.')
        prompts.append(prompt)
    return prompts


def _from_standard_input() -> list[str]:
    content = sys.stdin.buffer.read(MAX_HELD_CHARACTERS + 1)
    if len(content) > MAX_HELD_CHARACTERS:
        raise InputError(
            f"standard input: is past the limit of {MAX_HELD_CHARACTERS:,} bytes. Give less."
        )
    with tempfile.TemporaryDirectory() as folder:
        saved = os.path.join(folder, "standard input")
        with open(saved, "wb") as file:
            file.write(content)
        try:
            return read_prompts(saved)
        except InputError as error:
            raise InputError(str(error).removeprefix(folder + os.sep)) from None
