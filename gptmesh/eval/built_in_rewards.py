"""The rewards that need no plug-in.

Each takes an answer less its reasoning, and what the row expects. It gives whether the answer is
right, or None if the row has nothing to compare with.
"""

import json
import re
from collections.abc import Callable
from decimal import Decimal

from gptmesh.data.readers.prompts import GivenPrompt
from gptmesh.errors import InputError
from gptmesh.eval.reasoning import after_reasoning
from gptmesh.eval.tool_calls import Call, CallMatcher
from gptmesh.tokenizer.messages import is_message, normalized

Expected = str | list[Call] | None

# A dash after a word or a bracket is no sign, as in "10-3". Commas count only in groups of three.
_NUMBER = re.compile(
    r"((?<![\w)\]-])[-\u2212\u2013][$€£]?)?"
    r"((?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)([eE][-+]?\d{1,3}\b)?",
    re.ASCII,
)


def expected_of(prompt: GivenPrompt, end_of_text: str = "") -> Expected:
    """The row's tool calls, or its answer less any reasoning and, as in training, any end token."""
    value = prompt.fields.get("expected")
    if is_message(value):
        try:
            [message] = normalized([value])
        except InputError as error:
            raise InputError(f'{prompt.origin}: in "expected", {error}') from None
        calls = [Call(**call["function"]) for call in message.get("tool_calls", ())]
        value = message["content"]
        if calls:
            return calls
    if value is None:
        return None
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return after_reasoning(text.removesuffix(end_of_text)) or None


def exact_match(text: str, expected: Expected, calls: CallMatcher) -> bool | None:
    if isinstance(expected, list):
        return calls.matches(text, expected)
    return None if expected is None else text == expected


def last_number(text: str, expected: Expected, _: CallMatcher) -> bool | None:
    wanted = _last_number(expected) if isinstance(expected, str) else None
    return None if wanted is None else _last_number(text) == wanted


def valid_json(text: str, *_: object) -> bool:
    try:
        # `float` cannot overflow as `int` does, and `int` refuses NaN and Infinity.
        return isinstance(json.loads(text, parse_int=float, parse_constant=int), dict | list)
    except (ValueError, RecursionError):
        return False


def tool_call(text: str, expected: Expected, calls: CallMatcher) -> bool | None:
    return None if expected is None else calls.matches(text, expected)


def _last_number(text: str) -> Decimal | None:
    plain = text.replace("{,}", ",").replace("\\,", ",")  # LaTeX's separators.
    for sign, digits, exponent in _NUMBER.findall(plain)[-1:]:
        return Decimal(("-" if sign else "") + digits.replace(",", "") + exponent)
    return None


BUILT_IN_REWARDS: dict[str, Callable[[str, Expected, CallMatcher], bool | None]] = {
    "exact_match": exact_match,
    "last_number": last_number,
    "valid_json": valid_json,
    "tool_call": tool_call,
}
