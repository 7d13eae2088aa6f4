"""What a chat template writes around turns, as seen from a few short conversations."""

import json
import os
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from gptmesh.errors import InputError, setting
from gptmesh.tokenizer.messages import Message, Tools
from gptmesh.tokenizer.spans import TurnFormat

Render = Callable[[list[Message], Tools, bool], str]

# Texts that are easy to find in what a template makes of them.
QUESTION, ANSWER, FOLLOW_UP = "7301946528", "8412057639", "9523168740"
PROBE = [
    {"role": "user", "content": QUESTION},
    {"role": "assistant", "content": ANSWER},
    {"role": "user", "content": FOLLOW_UP},
]
_CALL_ID = "a1b2c3d4e"  # Mistral's templates want nine characters.
_SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
_TOOLS = [
    {"type": "function", "function": {"name": "f", "description": "f", "parameters": _SCHEMA}}
]
_FUNCTION = {"name": "f", "arguments": {"x": ANSWER}}
_CALL = {"id": _CALL_ID, "type": "function", "function": _FUNCTION}
_RESULT = {"role": "tool", "content": FOLLOW_UP, "name": "f", "tool_call_id": _CALL_ID}
# A template uses the first pair whose closing tag it mentions, or else the last pair.
AROUND_REASONING = (
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought\n", "\n<channel|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<seed:think>", "</seed:think>"),
    ("<think>\n", "\n</think>\n\n"),
)


class CallStyle(NamedTuple):
    """How a template wants a tool call. DeepSeek's differ from transformers' usual way."""

    empty_is_null: bool = False
    arguments_as_text: bool = False

    def applied_to(self, turn: Message) -> Message:
        if "tool_calls" not in turn or not any(self):
            return turn
        calls = turn["tool_calls"]
        if self.arguments_as_text:
            calls = [call | {"function": _as_text(call["function"])} for call in calls]
        content = None if self.empty_is_null and not turn["content"].strip() else turn["content"]
        return turn | {"content": content, "tool_calls": calls}


class Framing(NamedTuple):
    turns: TurnFormat
    call_style: CallStyle
    closing_markers: tuple[str, ...]  # Of an answer and, if that differs, of a tool call.
    markers: frozenset[str]  # All that frame turns.
    before_answer: str  # All that follows a question, less the spaces around it.
    stop_text: str  # What follows an answer, if no marker does.
    # Earlier turns and the end of a last answer, without its opening, which may hold <think>.
    sample: str


def template_error(fault: str) -> InputError:
    return InputError(
        f"the chat template {fault}. To use another, give {setting('chat_template', 'FILE')}."
    )


def find_framing(
    render: Render, source: str, marker: re.Pattern[str], end_tokens: Collection[str], eos: str
) -> Framing:
    """`marker` matches any special token, and `end_tokens` are the model's own."""
    prompted, answered = render(PROBE[:1], None, True), render(PROBE[:2], None, False)
    continued = render(PROBE, None, False)
    if not (QUESTION in prompted and ANSWER in answered and ANSWER in continued):
        raise template_error('leaves out the "content" of messages')
    at_end = answered.partition(ANSWER)[2]
    in_between = continued.partition(ANSWER)[2].partition(FOLLOW_UP)[0]
    # Several markers may follow an answer. The end is the model's own end token, if that always
    # follows, and else what closes a user's turn too.
    likely_ends = set(end_tokens)
    if likely_ends.isdisjoint(marker.findall(_shared(at_end, in_between))):
        likely_ends.update(marker.findall(continued.partition(QUESTION)[2])[:1])

    def through_end(text: str) -> tuple[str, str] | None:
        found = sorted(marker.finditer(text), key=lambda match: match[0] not in likely_ends)
        return (text[: found[0].end()], found[0][0]) if found else None

    own_end = through_end(at_end)
    answer_end = own_end or through_end(in_between.removeprefix(at_end))
    style, for_result = _try_calls(render)
    call_end = answer_end if own_end else through_end(for_result) or answer_end
    closing = tuple(dict.fromkeys(end[1] for end in (answer_end, call_end) if end))
    # What is appended to a turn that has no end: only the token, if the template usually ends it.
    added = [eos if end is None else end[bool(own_end)] for end in (answer_end, call_end)]
    tags = next((x for x in AROUND_REASONING if x[1].strip() in source), AROUND_REASONING[-1])
    # A default system message may mention markers that are the assistant's to write.
    with_system = _attempt(render, [{"role": "system", "content": "."}, *PROBE], None)
    framing = set(marker.findall((with_system or continued) + for_result))
    return Framing(
        TurnFormat([*end_tokens, *closing], added[0], added[1], *tags, style is not None),
        style or CallStyle(),
        closing,
        frozenset(framing.difference(marker.findall("".join(tags))).union(closing)),
        _shared(*(text.partition(QUESTION)[2] for text in (prompted, answered))).strip(),
        "" if answer_end else _shared(at_end, in_between).strip() or in_between.strip(),
        (with_system or continued) + at_end,
    )


def _try_calls(render: Render) -> tuple[CallStyle | None, str]:
    """The style in which the template writes calls, if any, and what it adds for a result."""
    turn = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
    for style in (CallStyle(null, text) for text in (False, True) for null in (False, True)):
        messages = [PROBE[0], style.applied_to(turn), _RESULT]
        called, answered = (_attempt(render, x, _TOOLS) for x in (messages[:2], messages))
        if ANSWER in called:
            return style, answered.partition(ANSWER)[2].removeprefix(called.partition(ANSWER)[2])
    return None, ""


def _attempt(render: Render, messages: list[Message], tools: Tools) -> str:
    try:
        return render(messages, tools, False)
    except InputError:
        return ""


def _as_text(function: dict[str, Any]) -> dict[str, Any]:
    return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}


def _shared(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071 (these are not paths)
