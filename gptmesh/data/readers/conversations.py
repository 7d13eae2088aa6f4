"""Rows that hold a conversation (messages, ShareGPT, Alpaca) or a preference between answers."""

import ast
import contextlib
import dataclasses
import json
import math
import os
import re
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from gptmesh.data.readers.containers import Row, fold
from gptmesh.errors import InputError
from gptmesh.text_files import require_shallow
from gptmesh.tokenizer.messages import normalized, with_system

Messages = list[dict[str, Any]]

TURN_LISTS = ("messages", "conversations", "conversation")
ALPACA, PREFERENCE = {"instruction", "output"}, {"chosen", "rejected"}
_QUESTIONS = ("instruction", "question", "input")
FIELDS = {*TURN_LISTS, *ALPACA, *PREFERENCE, *_QUESTIONS, "context", "system", "history", "tools"}

_ROLE_BY_SPEAKER = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "bot"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}
_OBJECTS_IN_A_CELL = re.compile(r"\s*\[\s*\{")
_KEY = re.compile(r"""["'](\w+)["']\s*:""")
_SIGNS_OF_A_MESSAGE = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
# A string, or the gap between two objects, where NumPy prints no comma.
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|(?<=\})\s+(?=\{)""")


@dataclasses.dataclass(frozen=True)
class Conversation:
    shape: ClassVar[str] = "conversations"

    origin: str
    messages: Messages
    tools: list[Any] | None
    first_trained_turn: int  # The messages before it are a prompt.

    def whole(self) -> Iterator[str]:
        return _texts(self.messages)

    @property
    def trains_an_empty_answer(self) -> bool:
        return any(
            turn["role"] == "assistant"
            and turn.get("weight", 1)
            and not (
                turn["content"].strip() or any(map(turn.get, ("tool_calls", "reasoning_content")))
            )
            for turn in self.messages[self.first_trained_turn :]
        )


@dataclasses.dataclass(frozen=True)
class Preference:
    """The prompt and the two answers are all strings, or all messages."""

    shape: ClassVar[str] = "preferences"

    origin: str
    prompt: Any
    chosen: Any
    rejected: Any
    tools: list[Any] | None = None

    @property
    def is_plain(self) -> bool:
        return isinstance(self.prompt, str)

    def whole(self) -> Iterator[str]:
        parts = [self.prompt, self.chosen, self.rejected]
        return iter(parts) if self.is_plain else _texts([turn for part in parts for turn in part])


def holds_messages(row: Row, key: str) -> bool:
    """For a field that may also be plain text."""
    value = row.get(key)
    if isinstance(value, str):
        if not (row.is_all_text and _OBJECTS_IN_A_CELL.match(value)):
            return False
        # An answer may itself be JSON, such as a list of people, each with a "role".
        return any(map(set(_KEY.findall(value)).issuperset, _SIGNS_OF_A_MESSAGE))
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and bool(first.keys() & {"role", "from"})


def as_cells_if_spelled(row: Row, prompt: str | None, *answers: str) -> Row:
    """A row with a string of messages is read as in CSV, where a damaged one is an error.

    Gives the row itself if it has none.
    """
    spelled = {key: x for key in (prompt, *answers) if key and (x := _spelled_messages(row, key))}
    # The only answer to a plain prompt may be a text that quotes a conversation.
    if len(spelled) == 1 and prompt not in spelled and not (prompt and holds_messages(row, prompt)):
        spelled = {key: x for key, x in spelled.items() if x[0]["role"] == "assistant"}
    return row._replace(is_all_text=True) if spelled else row


def _spelled_messages(row: Row, key: str) -> Messages:
    """Empty, unless the field is a string that is wholly valid messages, outside CSV."""
    if not holds_messages(row, key) and holds_messages(row._replace(is_all_text=True), key):
        with contextlib.suppress(InputError):
            return _messages(row, key)
    return []


def is_message(row: Row) -> bool:
    return any(map(set(row.fields).issuperset, _SIGNS_OF_A_MESSAGE))


def from_turns(row: Row, key: str) -> Conversation:
    return _conversation(row, [], _messages(row, key))


def from_alpaca(row: Row) -> Conversation:
    row = as_cells_if_spelled(row, None, "output")
    return _conversation(row, [], _alpaca_prompt(row) + _turns(row, "output", "assistant"))


def from_completion(row: Row) -> Conversation:
    return _conversation(row, _turns(row, "prompt", "user"), _turns(row, "completion", "assistant"))


def from_preference(row: Row) -> Preference:
    names = ("prompt", "chosen", "rejected")
    row = as_cells_if_spelled(row, _prompt_key(row), *PREFERENCE)
    has_turns = any(holds_messages(row, key) for key in names)
    has_turns |= row.has("system") or row.has("tools")
    if not has_turns and (row.is_filled("prompt") or not _prompt_key(row)):
        prompt = row.string("prompt") if row.is_filled("prompt") else ""
        chosen, rejected = row.string("chosen"), row.string("rejected")
        if prompt:
            return Preference(row.origin, prompt, chosen, rejected)
        start = os.path.commonprefix([chosen[:-1], rejected[:-1]])  # noqa: RUF071 (No paths.)
        prompt = start.removesuffix(" ")
        if not prompt:
            state = "empty" if row.has("prompt") else "missing, and the answers begin differently"
            raise InputError(f'{row.origin}: "prompt" is {state}. Fill it, or remove the row.')
        return Preference(row.origin, prompt, chosen[len(prompt) :], rejected[len(prompt) :])
    answers = [_turns(row, key, "assistant") for key in names[1:]]
    # An answer that does not begin with the assistant's turn includes its prompt.
    if all(answer and answer[0]["role"] != "assistant" for answer in answers):
        n_shared, most = 0, min(map(len, answers)) - 1
        while n_shared < most and _say_the_same(*(answer[n_shared] for answer in answers)):
            n_shared += 1
        shared, answers = answers[0][:n_shared], [answer[n_shared:] for answer in answers]
    else:
        shared = _preference_prompt(row)
    if not shared or not all(answer and answer[0]["role"] == "assistant" for answer in answers):
        raise InputError(
            f'{row.origin}: "chosen" and "rejected" must be the assistant\'s turns after one '
            'prompt. Give that as "prompt", or begin both with the same messages.'
        )
    return Preference(row.origin, after_system(row, shared), answers[0], answers[1], _tools(row))


def _say_the_same(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Other fields, such as an id, may differ."""
    fields = ("role", "content", "reasoning_content", "tool_calls")
    return all(first.get(field) == second.get(field) for field in fields)


def _prompt_key(row: Row) -> str | None:
    return next(filter(row.is_filled, ("prompt", *TURN_LISTS, *_QUESTIONS)), None)


def _preference_prompt(row: Row) -> Messages:
    key = _prompt_key(row)
    if key in ("instruction", "question") and not holds_messages(row, key):
        return _alpaca_prompt(row, key)
    if key in TURN_LISTS:
        return _messages(row, key)
    return _turns(row, key, "user") if key else []


def _alpaca_prompt(row: Row, key: str = "instruction") -> Messages:
    parts = [_text(row, name) for name in (key, *filter(row.is_filled, ("input", "context")))]
    history = _list(row, "history") if row.is_filled("history") else []
    if not all(isinstance(turn, list) and [*map(type, turn)] == [str, str] for turn in history):
        raise InputError(f'{row.origin}: "history" must be a list of [question, answer] strings.')
    texts = [*(text for turn in history for text in turn), "\n\n".join(filter(None, parts))]
    return [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(texts)]


def _conversation(row: Row, prompt: Messages, rest: Messages) -> Conversation:
    messages = after_system(row, prompt + rest)
    return Conversation(row.origin, messages, _tools(row), len(messages) - len(rest))


def after_system(row: Row, messages: Messages) -> Messages:
    return with_system(messages, row.string("system") if row.is_filled("system") else None)


def _tools(row: Row) -> list[Any] | None:
    tools = _list(row, "tools") if row.is_filled("tools") else []
    return [_parsed(row, "tools", tool) for tool in tools] or None


def _turns(row: Row, key: str, role: str) -> Messages:
    """The field's messages or, if it is text, one turn of `role`."""
    if holds_messages(row, key):
        return _messages(row, key)
    return [{"role": role, "content": _text(row, key)}]


def _text(row: Row, key: str) -> str:
    """An answer such as 4 is often stored as a number."""
    if isinstance(value := row.get(key), float) and math.isfinite(value):
        return np.format_float_positional(value, trim="0")
    return str(value) if type(value) is int else row.string(key)


def _messages(row: Row, key: str) -> Messages:
    turns = [_message(row, key, _parsed(row, key, turn)) for turn in _list(row, key)]
    try:
        return normalized(turns) if turns else []
    except InputError as error:
        raise InputError(f'{row.origin}: in "{key}", {error}') from None


def _message(row: Row, key: str, turn: Any) -> Any:
    """ShareGPT's fields and speakers, under the usual names."""
    if not isinstance(turn, dict):
        return turn
    message = {name: value for name, value in turn.items() if value is not None}
    if "role" not in message and "from" in message:
        message["role"] = message.pop("from")
        if "value" in message:
            message["content"] = message.pop("value")
    if isinstance(speaker := message.get("role"), str):
        message["role"] = _ROLE_BY_SPEAKER.get(fold(speaker), fold(speaker))
    if speaker == "function_call":
        calls = _parsed(row, key, message.get("content"))
        calls = calls if isinstance(calls, list) else [calls]
        message |= {"role": "assistant", "content": ""}
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    if isinstance(message.get("tool_calls"), list):
        message["tool_calls"] = [_with_parsed_arguments(call) for call in message["tool_calls"]]
    if "weight" in message:
        if message["weight"] not in (0, 1, "0", "1"):
            raise InputError(
                f'{row.origin}: in "{key}", a "weight" is {message["weight"]!r}. Give 1 to train '
                "the turn, or 0 not to."
            )
        message["weight"] = int(message["weight"])
    return message


def _with_parsed_arguments(call: Any) -> Any:
    """OpenAI writes them as a string of JSON, which a template would encode once more."""
    with contextlib.suppress(KeyError, TypeError, ValueError, RecursionError):
        if isinstance(arguments := json.loads(call["function"]["arguments"]), dict):
            return call | {"function": call["function"] | {"arguments": arguments}}
    return call


def _list(row: Row, key: str) -> list[Any]:
    value = _parsed(row, key, row.get(key))
    require_shallow(value, f'{row.origin}: "{key}"')
    if isinstance(value, dict):
        if value and all(isinstance(column, list) for column in value.values()):
            # `datasets` may store a list of objects as an object of lists.
            if len(set(map(len, value.values()))) == 1:
                return [dict(zip(value, x, strict=True)) for x in zip(*value.values(), strict=True)]
        else:
            return [value]
    if not isinstance(value, list):
        kind = "empty" if value is None else f"of type {type(value).__name__}"
        raise InputError(f'{row.origin}: "{key}" is {kind}. Make it a list, or remove the row.')
    return value


def _parsed(row: Row, key: str, value: Any) -> Any:
    """A string is JSON or, as pandas writes a list or an array into a cell, a Python literal."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError) as error:
        if _OBJECTS_IN_A_CELL.match(literal := value.strip()):
            literal = _STRING_OR_GAP.sub(lambda found: found[1] or ",", literal)
        try:
            return ast.literal_eval(literal)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise InputError(
                f'{row.origin}: "{key}" holds {value[:40]!r}, which is not JSON ({error}). Write '
                'it as a list of objects, such as [{"role": "user", "content": "Hi"}].'
            ) from None


def _texts(messages: Messages) -> Iterator[str]:
    return (f"{message['role']}\n{message['content']}\n" for message in messages)
