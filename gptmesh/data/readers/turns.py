"""The messages in a row's field, as the usual data sets spell them."""

import ast
import contextlib
import json
import math
import re
from typing import Any

import numpy as np

from gptmesh.config.value_types import MEDIA_FIELDS
from gptmesh.data.readers.containers import Row, fold
from gptmesh.errors import InputError
from gptmesh.text_files import require_shallow
from gptmesh.tokenizer.messages import ROLES, Message, normalized

_ROLE_BY_SPEAKER = {
    **{role: role for role in (*ROLES, "function_call")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "bot"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}
# What other trainers call the flag that says whether a turn is trained, and its value for "no".
_LOSS_FLAGS = dict.fromkeys(("weight", "loss", "loss_weight", "loss_mask", "train", "training"), 0)
_LOSS_FLAGS |= {"trainable": 0, "masked": 1}
_FLAG_VALUES = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}
_OBJECTS_IN_A_CELL = re.compile(r"\s*\[\s*\{")
_SPEAKER_KEY = re.compile(r"""["'](role|from)["']\s*:""")
# A string, or the gap between two objects, where NumPy prints no comma.
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|(?<=\})\s+(?=\{)""")


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    if "role" in value:
        return bool(value.keys() & {"content", "tool_calls", "function_call"})
    return "value" in value and fold(str(value.get("from"))) in _ROLE_BY_SPEAKER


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
    return is_message(first) and (role != "completion" or _speaker(first) == "assistant")


def turns_in(row: Row, key: str, role: str) -> list[Message]:
    """The field's messages or, if it is a text, one turn."""
    if role == "messages" or holds_messages(row, key, role):
        try:
            turns = [_message(row, key, parsed(row, key, turn)) for turn in listed(row, key)]
            return normalized(turns) if turns else []
        except InputError as error:
            if str(error).startswith(row.origin):
                raise
            raise InputError(f'{row.origin}: in "{key}", {error}') from None
    return [{"role": "user" if role == "prompt" else "assistant", "content": text_in(row, key)}]


def text_in(row: Row, key: str) -> str:
    """An answer such as 4 is often stored as a number."""
    if isinstance(value := row.get(key), float) and math.isfinite(value):
        return np.format_float_positional(value, trim="0")
    return str(value) if type(value) is int else row.string(key)


def _speaker(turn: dict[str, Any]) -> Any:
    name = turn.get("role") or turn.get("from")
    return _ROLE_BY_SPEAKER.get(fold(name), fold(name)) if isinstance(name, str) else name


def _message(row: Row, key: str, turn: Any) -> Any:
    """Under the usual names. A turn that is not to be trained has a `weight` of 0."""
    if not isinstance(turn, dict):
        return turn
    message = {name: value for name, value in turn.items() if value is not None}
    if "role" not in message and message.pop("from", None) and "value" in message:
        message["content"] = message.pop("value")
    message["role"] = _speaker(turn)
    if message["role"] == "function_call":
        calls = parsed(row, key, message.pop("content", None))
        message |= {"role": "assistant", "tool_calls": calls if type(calls) is list else [calls]}
    for name in filter(message.get, MEDIA_FIELDS) if len(message) > 2 else ():
        raise InputError(f'a message has "{name}", but gptmesh reads text alone. Remove the row.')
    for flag in sorted(message.keys() & _LOSS_FLAGS, key="weight".__ne__):
        if (value := _FLAG_VALUES.get(fold(str(given := message.pop(flag))))) is None:
            raise InputError(f'a "{flag}" is {str(given)[:40]}. Give 0 or 1.')
        if value == _LOSS_FLAGS[flag]:
            message["weight"] = 0
    return message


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
