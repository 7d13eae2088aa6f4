"""Prompts from a file or from standard input."""

import os
import sys
import tempfile
from typing import Any, NamedTuple

from gptmesh.data.readers.containers import JSON_LINES, Row
from gptmesh.data.readers.conversations import after_system
from gptmesh.data.readers.formats import format_suffix
from gptmesh.errors import InputError
from gptmesh.text_files import MAX_HELD_CHARACTERS, read_json_lines, read_text
from gptmesh.tokenizer.messages import normalized


class GivenPrompt(NamedTuple):
    origin: str
    asked: Any  # A text, or messages.
    tools: Any = None


def read_prompts(path: str, chat: bool = False) -> list[GivenPrompt]:
    """JSON Lines hold one a line. Any other file, or "-", is one prompt, less its last newline."""
    if path == "-":
        return [GivenPrompt("standard input", _from_standard_input())]
    if format_suffix(path) not in JSON_LINES:
        return [GivenPrompt(path, _whole(path))]
    return [_prompt(f"{path}, line {line}", row, chat) for line, row in read_json_lines(path)]


def _whole(path: str) -> str:
    return read_text(path).removesuffix("\n")


def _prompt(origin: str, row: dict[str, Any], chat: bool) -> GivenPrompt:
    asked = row.get("prompt", row.get("text"))
    if chat and row.get("messages") is not None:
        asked = row["messages"]
    elif isinstance(asked, str):
        if not chat:
            return GivenPrompt(origin, asked)
        asked = [{"role": "user", "content": asked}]
    elif not (chat and isinstance(asked, list)):
        fix = 'Add one, or "messages".' if chat else "Add one."
        if not chat and ("messages" in row or isinstance(asked, list)):
            fix = "For messages, add --chat."
        raise InputError(f'{origin}: has no "prompt" or "text" string. {fix}')
    try:
        messages = normalized(asked)
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None
    return GivenPrompt(origin, after_system(Row(origin, row), messages), row.get("tools"))


def _from_standard_input() -> str:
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
            return _whole(saved)
        except InputError as error:
            raise InputError(str(error).removeprefix(folder + os.sep)) from None
