"""The messages in a row's field, as the usual data sets spell them."""

import ast
import contextlib
import json
import math
import re
from typing import Any

import numpy as np

from gptmesh.data.readers.containers import Row
from gptmesh.errors import InputError
from gptmesh.text_files import require_shallow
from gptmesh.tokenizer.messages import Message, is_message, normalized, role_of

_OBJECTS_IN_A_CELL = re.compile(r"\s*\[\s*\{")
_SPEAKER_KEY = re.compile(r"""["'](role|from)["']\s*:""")
# A string, or the gap between two objects, where NumPy prints no comma.
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|(?<=\})\s+(?=\{)""")


def holds_messages(row: Row, key: str, role: str) -> bool:
    """For a field that may also be plain text. A string holds them if it is nothing else."""
    value = row.get(key)
    if not isinstance(value, str):
        first = value[0] if isinstance(value, list) and value else value
        return isinstance(first, dict) and bool(first.keys() & {"role", "from"})
    if not (_OBJECTS_IN_A_CELL.match(value) and _SPEAKER_KEY.search(value)):
        return False
    try:
        first = listed(row, key)[0]
    except InputError:  # It is damaged, unless it is a text that begins by quoting JSON.
        with contextlib.suppress(ValueError, RecursionError):
            json.JSONDecoder(strict=False).raw_decode(value.lstrip())
            return False
        return role != "text"
    # An answer may be a text that quotes a whole conversation.
    return is_message(first) and (role != "completion" or role_of(first) == "assistant")


def turns_in(row: Row, key: str, role: str) -> list[Message]:
    """The field's messages or, if it is a text, one turn."""
    if role == "messages" or holds_messages(row, key, role):
        turns = [parsed(row, key, turn) for turn in listed(row, key)]
        try:
            return normalized(turns) if turns else []
        except InputError as error:
            raise InputError(f'{row.origin}: in "{key}", {error}') from None
    return [{"role": "user" if role == "prompt" else "assistant", "content": text_in(row, key)}]


def text_in(row: Row, key: str) -> str:
    """An answer such as 4 is often stored as a number."""
    if isinstance(value := row.get(key), float) and math.isfinite(value):
        return np.format_float_positional(value, trim="0")
    return str(value) if type(value) is int else row.string(key)


def listed(row: Row, key: str) -> list[Any]:
    value = parsed(row, key, row.get(key))
    if isinstance(value, dict):
        if not value or not all(isinstance(column, list) for column in value.values()):
            return [value]
        # `datasets` may store a list of objects as an object of lists.
        if len(set(map(len, value.values()))) == 1:
            return [dict(zip(value, x, strict=True)) for x in zip(*value.values(), strict=True)]
    if not isinstance(value, list):
        kind = "empty" if value is None else f"of type {type(value).__name__}"
        raise InputError(f'{row.origin}: "{key}" is {kind}. Make it a list, or remove the row.')
    return value


def parsed(row: Row, key: str, value: Any) -> Any:
    """A string is JSON or, as pandas writes a list or an array into a cell, a Python literal."""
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
            raise InputError(
                f'{row.origin}: "{key}" holds {value[:40]!r}, which is not JSON ({error}). Write '
                'it as JSON, such as [{"role": "user", "content": "Hi"}].'
            ) from None
    require_shallow(found, f'{row.origin}: "{key}"')
    return found
