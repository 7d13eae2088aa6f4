"""A row, and its fields as texts, lists or messages, as the usual data sets spell them."""

import ast
import contextlib
import functools
import json
import math
import re
from typing import Any

import numpy as np

from gptmesh.config.messages import show
from gptmesh.config.value_types import MEDIA_FIELDS
from gptmesh.errors import InputError
from gptmesh.text_files import require_shallow
from gptmesh.tokenizer.messages import Message, is_message, normalized, role_of

_OBJECTS_IN_A_CELL = re.compile(r"\s*\[\s*\{")
_SPEAKER_KEY = re.compile(r"""["'](role|from)["']\s*:""")
# A string, or the gap between two objects, where NumPy prints no comma.
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|(?<=\})\s+(?=\{)""")


def fold(name: str) -> str:
    return name.strip().casefold()


class Row:
    """Its fields are known by their names after `fold`."""

    def __init__(self, origin: str, fields: dict[str, Any]) -> None:
        self.origin, self.fields = origin, fields  # The origin is the file, and the line or row.
        self.names = _spellings(tuple(fields))

    def error(self, message: str) -> InputError:
        return InputError(f"{self.origin}: {message}")

    def get(self, name: str) -> Any:
        """None if the row lacks it."""
        spellings = self.names.get(name, ())
        if len(spellings) > 1:
            raise self.error(f"has both {show(spellings[0])} and {show(spellings[1])}. Rename one.")
        return self.fields[spellings[0]] if spellings else None

    def is_filled(self, name: str) -> bool:
        """Tables write an absent field as null or as nothing, and pandas as NaN."""
        value = self.get(name)
        if value == "[]":  # An empty list in a cell, unless the field is a text.
            return name not in ("tools", "functions", "history", *MEDIA_FIELDS)
        return value not in (None, "", []) and not (type(value) is float and math.isnan(value))

    def string(self, key: str) -> str:
        if not isinstance(value := self.get(key), str):
            raise self._wrong_type(key, value, "a string")
        try:
            value.encode()
        except UnicodeEncodeError as error:
            half = value[error.start]
            raise self.error(f'"{key}" holds half a character, {half!r}. Remove it.') from None
        return value

    def text(self, key: str) -> str:
        """An answer such as 4 is often stored as a number."""
        if isinstance(value := self.get(key), float) and math.isfinite(value):
            return np.format_float_positional(value, trim="0")
        return str(value) if type(value) is int else self.string(key)

    def holds_messages(self, key: str, role: str) -> bool:
        """For a field that may also be plain text. A string holds them if it is nothing else."""
        value = self.get(key)
        if not isinstance(value, str):
            first = value[0] if isinstance(value, list) and value else value
            return isinstance(first, dict) and bool(first.keys() & {"role", "from"})
        if not (_OBJECTS_IN_A_CELL.match(value) and _SPEAKER_KEY.search(value)):
            return False
        try:
            first = self.listed(key)[0]
        except InputError:  # It is damaged, unless it is a text that begins by quoting JSON.
            with contextlib.suppress(ValueError, RecursionError):
                json.JSONDecoder(strict=False).raw_decode(value.lstrip())
                return False
            return role != "text"
        # An answer may be a text that quotes a whole conversation.
        return is_message(first) and (role != "completion" or role_of(first) == "assistant")

    def turns(self, key: str, role: str) -> list[Message]:
        """The field's messages or, if it is a text, one turn."""
        if role != "messages" and not self.holds_messages(key, role):
            speaker = "user" if role == "prompt" else "assistant"
            return [{"role": speaker, "content": self.text(key)}]
        turns = [self.parsed(key, turn) for turn in self.listed(key)]
        try:
            return normalized(turns) if turns else []
        except InputError as error:
            raise self.error(f'in "{key}", {error}') from None

    def listed(self, key: str) -> list[Any]:
        value = self.parsed(key, self.get(key))
        if isinstance(value, dict):
            if not value or not all(isinstance(column, list) for column in value.values()):
                return [value]
            # `datasets` may store a list of objects as an object of lists.
            if len(set(map(len, value.values()))) == 1:
                return [dict(zip(value, x, strict=True)) for x in zip(*value.values(), strict=True)]
        if not isinstance(value, list):
            raise self._wrong_type(key, value, "a list")
        return value

    def parsed(self, key: str, value: Any) -> Any:
        """A string is JSON or, as pandas writes a list into a cell, a Python literal."""
        if not isinstance(value, str):
            return value
        try:
            found = json.loads(value, strict=False)
        except (ValueError, RecursionError) as error:
            if _OBJECTS_IN_A_CELL.match(literal := value.strip()):
                literal = _STRING_OR_GAP.sub(lambda match: match[1] or ",", literal)
            try:
                found = ast.literal_eval(literal)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                raise self.error(
                    f'"{key}" holds {value[:40]!r}, which is not JSON ({error}). Write it as JSON, '
                    'such as [{"role": "user", "content": "Hi"}].'
                ) from None
        require_shallow(found, f'{self.origin}: "{key}"')
        return found

    def _wrong_type(self, key: str, value: Any, wanted: str) -> InputError:
        kind = "null" if value is None else f"of type {type(value).__name__}"
        return self.error(f'"{key}" is {kind}. Make it {wanted} in each row, or remove the row.')


@functools.lru_cache(64)
def _spellings(keys: tuple[str, ...]) -> dict[str, list[str]]:
    """The keys for each folded name. An exact match wins over other letter cases."""
    names: dict[str, list[str]] = {}
    for key in keys:
        names.setdefault(fold(key), []).append(key)
    return {name: [name] if name in keys else keys for name, keys in names.items()}
