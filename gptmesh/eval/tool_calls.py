"""Whether an answer makes the expected tool calls.

Calls in JSON or in Python's syntax are read. Any other format is compared with what the model's
own template writes for the expected calls, with their keys in the answer's order.
"""

import ast
import contextlib
import functools
import itertools
import json
import logging
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from gptmesh.errors import InputError
from gptmesh.eval.reasoning import after_reasoning
from gptmesh.tokenizer import Tokenizer
from gptmesh.tokenizer.chat import ChatTemplate, working_template
from gptmesh.tokenizer.framing import ANSWER, PROBE

logger = logging.getLogger(__name__)

_RANK = "\ufdd1"  # Around a key's rank, which keeps a template from sorting the keys.
_RANKS = re.compile(rf"(?:{_RANK}|\\ufdd1)\d+(?:{_RANK}|\\ufdd1)")
_TAG = re.compile(r"<[^\s>]+>|\[[A-Z_]+\]")
_PYTHON_CALLS = re.compile(r"\[\s*[\w.]+\(.*\)\s*\]", re.DOTALL)
_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


class Call(NamedTuple):
    name: str
    arguments: Any


class CallMatcher:
    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer, self._warned = tokenizer, False

    def matches(self, text: str, expected: str | list[Call]) -> bool:
        """`expected` may be an answer's text, with any calls written into it."""
        made = read_calls(text)
        if isinstance(expected, str):
            if not (written := read_calls(expected)):
                theirs = self._from_opening(expected)
                return (bool(theirs) or not made) and self._from_opening(text) == theirs
            expected = written
        if _canonical(made) == _canonical(expected):
            return True
        if self._template:
            ordered = _KeyOrder(text).of_calls(expected)
            return any(self._is_written(text, calls) for calls in (ordered, expected))
        if not made and not self._warned and re.search(_word(expected[0].name), text):
            self._warned = True
            logger.warning(
                "An answer names the tool %r, but holds no call in JSON or in Python's syntax, and "
                "no chat template says how else calls are written. Such answers count as wrong. If "
                "the model has a format of its own, register a reward that reads it.",
                expected[0].name,
            )
        return False

    def _is_written(self, text: str, calls: list[Call]) -> bool:
        """Spaces matter only inside strings."""
        written = self._written(calls)
        spellings = [spelling for value in _strings(calls) for spelling in _spellings(value)]
        ours, theirs = ("".join(x.split()) for x in (self._from_opening(text) or text, written))
        return bool(theirs) and ours == theirs and all(x in text for x in spellings if x in written)

    def _from_opening(self, text: str) -> str:
        return "".join(text.partition(self._opening)[1:]) if self._opening else ""

    @functools.cached_property
    def _template(self) -> ChatTemplate | None:
        template = working_template(self._tokenizer) if self._tokenizer else None
        return template if template and template.framing.turns.writes_calls else None

    @functools.cached_property
    def _opening(self) -> str:
        """What the template begins a call with. Empty if that is only the call's own syntax."""
        written = self._written([Call(ANSWER, {})]) if self._template else ""
        if tag := _TAG.match(written):
            return tag[0]
        return "" if read_calls(written) else written.partition(ANSWER)[0].strip()

    def _written(self, calls: list[Call]) -> str:
        """What the template writes for them, up to the token that ends the turn."""
        assert self._template and self._tokenizer
        # Mistral's templates want ids of nine characters.
        entries = [{"id": f"{i:09}", **call._asdict()} for i, call in enumerate(calls)]
        turn = {"role": "assistant", "content": "", "tool_calls": entries}
        try:
            plain, text = (self._template.render([PROBE[0], x]) for x in (PROBE[1], turn))
        except InputError:  # Some templates refuse several calls in one turn.
            return ""
        text = text[len(os.path.commonprefix([plain, text])) :]  # noqa: RUF071 (not paths)
        for end in (*self._template.closing_ids, *self._tokenizer.eos_ids):
            text = text.partition(self._tokenizer.decode([end]))[0]
        return _RANKS.sub("", after_reasoning(text))


def read_calls(text: str) -> list[Call]:
    return list(_json_calls(text)) or _python_calls(text)


def _json_calls(text: str) -> Iterator[Call]:
    decoder, end = json.JSONDecoder(strict=False), 0
    for start in (match.start() for match in re.finditer(r'\{\s*"', text)):
        if start < end:
            continue
        with contextlib.suppress(*_UNREADABLE):
            found, stop = decoder.raw_decode(text, start)
            name = found.get("name", found.get("tool_name"))
            arguments = found.get("arguments", found.get("parameters"))
            if isinstance(name, str) and arguments is not None:
                end = stop
                yield Call(name, json.loads(arguments) if isinstance(arguments, str) else arguments)


def _python_calls(text: str) -> list[Call]:
    """Such as `[weather(city="Oslo")]`."""
    if match := _PYTHON_CALLS.search(text):
        with contextlib.suppress(*_UNREADABLE):
            nodes = getattr(ast.parse(match[0], mode="eval").body, "elts", [])
            if all(isinstance(node, ast.Call) and not node.args for node in nodes):
                value = functools.partial(_literal, match[0])
                return [
                    Call(ast.unparse(x.func), {k.arg: value(k.value) for k in x.keywords})
                    for x in nodes
                ]
    return []


def _literal(source: str, node: ast.expr) -> Any:
    """A value may be spelled as in JSON, with `true` and `null`."""
    try:
        return ast.literal_eval(node)
    except ValueError:
        return json.loads(ast.get_source_segment(source, node) or "")


def _canonical(value: Any) -> Any:
    """Equal for 2 and 2.0, but not for 1 and true."""
    if isinstance(value, dict):
        return {key: _canonical(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [_canonical(x) for x in value]
    return (value,) if isinstance(value, bool) else value


class _KeyOrder:
    """Follows a text through the expected calls, and ranks their keys as it meets them."""

    def __init__(self, text: str) -> None:
        self._text, self._at, self._ranks = text, 0, itertools.count()

    def of_calls(self, calls: list[Call]) -> list[Call]:
        return [Call(self._of(call.name), self._of(call.arguments)) for call in calls]

    def _of(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._of(x) for x in value]
        if isinstance(value, dict):
            left, ranked = dict(value), {}
            while left:
                key = min(left, key=self._span)
                name = f"{_RANK}{next(self._ranks):06}{_RANK}{self._of(key)}"
                ranked[name] = self._of(left.pop(key))
            return ranked
        if isinstance(value, str) and value:
            self._at = self._span(value)[1]
        return value

    def _span(self, string: str) -> tuple[int, int]:
        pattern = re.compile("|".join(map(_word, _spellings(string))))
        match = pattern.search(self._text, self._at)
        return match.span() if match else (len(self._text), self._at)


def _word(text: str) -> str:
    return rf"(?<!\w){re.escape(text)}(?!\w)"


def _spellings(string: str) -> tuple[str, str]:
    return string, json.dumps(string, ensure_ascii=False)[1:-1]


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for x in value.values() if isinstance(value, dict) else value:
            yield from _strings(x)
