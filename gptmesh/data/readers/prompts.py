"""Prompts from a file or from standard input."""

import json
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from gptmesh.data.readers.containers import has_rows
from gptmesh.data.readers.documents import Entry, EntryReader
from gptmesh.data.readers.examples import Example
from gptmesh.errors import InputError
from gptmesh.text_files import MAX_HELD_CHARACTERS, decode_text, read_text


class GivenPrompt(NamedTuple):
    origin: str
    asked: Any  # A text, or messages.
    tools: Any = None
    variables: Any = None
    fields: Mapping[str, Any] = {}  # Its row's, and any `expected` answer.
    asks_in_text: bool = True  # Its row gives it as a string, even if that is a user's turn.

    @property
    def last_text(self) -> str:
        """The text itself, or that of the last message."""
        return str(self.asked if isinstance(self.asked, str) else self.asked[-1]["content"])


def read_prompts(path: str, reader: EntryReader) -> Iterable[GivenPrompt]:
    """A table holds one a row. Any other file, or "-", is one prompt, less its last newline."""
    if path == "-":
        path, content = "standard input", sys.stdin.buffer.read(MAX_HELD_CHARACTERS + 1)
        if len(content) > MAX_HELD_CHARACTERS:
            raise InputError(
                f"{path}: is over {MAX_HELD_CHARACTERS:,} bytes, the limit. Give less."
            )
        return [GivenPrompt(path, decode_text(content, path).removesuffix("\n"))]
    if not has_rows(path):
        return [GivenPrompt(path, read_text(path).removesuffix("\n"))]
    return (prompt_of(row.origin, entry, row.fields) for row, entry in reader.rows(path))


def prompt_of(origin: str, entry: Entry | None, given: Mapping[str, Any]) -> GivenPrompt:
    # As JSON holds them: a table may have dates, and NaN.
    fields = json.loads(json.dumps(given, default=str), parse_constant=lambda _: None)
    if not isinstance(entry, Example):
        return GivenPrompt(origin, "".join(entry.whole()) if entry else "", fields=fields)
    messages = entry.prompt + (entry.answers or [[]])[0]
    if messages and messages[-1]["role"] == "assistant":
        last = messages.pop()
        fields |= {"row_expected": fields["expected"]} if "expected" in fields else {}
        fields["expected"] = last if "tool_calls" in last else last["content"]
    asked = messages[0]["content"] if entry.is_plain else messages
    return GivenPrompt(origin, asked, entry.tools, entry.variables, fields, entry.asks_in_text)
