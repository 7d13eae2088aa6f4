"""A row as an example: a conversation, a prompt with its completion, or a preference."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any

from gptmesh.config.value_types import COLUMN_ROLES
from gptmesh.data.readers.layout import ANSWER_NAMES, Layout
from gptmesh.data.readers.row import Row
from gptmesh.errors import InputError, for_caller, option
from gptmesh.tokenizer.messages import Message, Tools, normalized_tools, with_system

Messages = list[Message]


@dataclasses.dataclass(frozen=True)
class Example:
    origin: str
    shape: str
    prompt: Messages  # Never trained.
    answers: list[Messages]  # A preference has two. The assistant's turns in them are trained.
    is_plain: bool = False  # The prompt and each answer are one text, joined with no template.
    tools: Tools = None
    variables: dict[str, Any] | None = None
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Its row's.
    asks_in_text: bool = False  # Its row gives the prompt as a string, and not as messages.

    def whole(self) -> Iterator[str]:
        for turn in (turn for turns in (self.prompt, *self.answers) for turn in turns):
            yield turn["content"] if self.is_plain else f"{turn['role']}\n{turn['content']}\n"


def example_of(row: Row, layout: Layout, extras: dict[str, list[str]]) -> Example:
    """`extras` has, by role, the optional fields that this row fills."""
    fields, is_plain = layout.fields, layout.is_plain
    if is_plain:
        _require_plain(row, layout, extras)
    parts = {role: row.turns(name, role) for role, name in fields.items()}
    prompt = parts.pop("prompt", None) or parts.pop("messages", [])
    if "input" in extras:
        _add_inputs(row, fields.get("prompt"), prompt, extras["input"])
    answers = list(parts.values())
    if "chosen" in fields:
        prompt, answers = _divided(row, prompt, answers, is_plain)
    elif "messages" in fields:
        prompt, answers = [], [prompt]
        is_open = answers[0] and answers[0][-1]["role"] != "assistant" and not layout.columns
        for name in filter(row.is_filled, ANSWER_NAMES) if is_open else ():
            columns = option("columns", f"prompt={fields['messages']},completion={name}")
            raise row.error(f'its last answer seems to be "{name}". Add {columns}')
    for name in extras.get("reasoning", [])[:1]:
        with _ignorable("reasoning"):
            if len(answers) != 1 or not answers[0] or answers[0][-1]["role"] != "assistant":
                raise row.error(f'"{name}" needs one last answer to belong to.')
            answers[0][-1] |= dict.fromkeys(("thinking", "reasoning_content"), row.text(name))
    for name in extras.get("history", ()):
        prompt = _history(row, name) + prompt
        if len(answers) == 1:  # The earlier answers are trained too.
            prompt, answers = [], [prompt + answers[0]]
    for name in extras.get("system", [])[:1]:
        if (prompt or answers[0] or [{}])[0].get("role") != "system":
            with _ignorable("system"):
                prompt = with_system(prompt, row.string(name))
    tools = [tool for name in extras.get("tools", ()) for tool in _tools(row, name)]
    variables = next((_variables(row, name) for name in extras.get("variables", ())), None)
    in_text = "prompt" in fields and not row.holds_messages(fields["prompt"], "prompt")
    content = prompt, answers, is_plain, tools or None, variables
    return Example(row.origin, layout.shape, *content, row.fields, in_text or is_plain)


@contextlib.contextmanager
def _ignorable(role: str) -> Iterator[None]:
    """Around the reading of an optional field, whose error then says how to do without it."""
    try:
        yield
    except InputError as error:
        hint = f" To ignore it, add {option('columns', f'{role}=')}" if role in COLUMN_ROLES else ""
        raise InputError(f"{error}{hint}") from None


def _require_plain(row: Row, layout: Layout, extras: dict[str, list[str]]) -> None:
    found = [(name, "") for role, name in layout.fields.items() if row.holds_messages(name, role)]
    found += [(x[0], role) for role, x in extras.items() if role not in ("label", "input")]
    for name, role in found:
        with _ignorable(role):
            raise row.error(
                f'"{name}" needs a chat template, but this file\'s strings are joined as plain '
                'text. Set "preferred_shape" to conversations, with no "special_tokens_in_text"'
                f"{for_caller(' (to predict, add --chat)', '')}, or remove the field."
            )


@_ignorable("input")
def _add_inputs(row: Row, prompt_key: str | None, prompt: Messages, keys: list[str]) -> None:
    if prompt_key is None or row.holds_messages(prompt_key, "prompt"):
        raise row.error(f'"{keys[0]}" has no place beside messages.')
    asked, texts = prompt[0]["content"], [row.text(key) for key in keys]
    if prompt_key == "prompt":  # It is often made from the other fields.
        texts = [text for text in texts if text not in asked]
    prompt[0]["content"] = "\n\n".join(filter(None, [asked, *texts]))


def _divided(
    row: Row, prompt: Messages, answers: list[Messages], is_plain: bool
) -> tuple[Messages, list[Messages]]:
    """Both sides of a preference may begin with its prompt."""
    if is_plain and not (prompt and prompt[0]["content"]):
        texts = [answer[0]["content"] for answer in answers]
        start = os.path.commonprefix([text[:-1] for text in texts]).removesuffix(" ")  # noqa: RUF071
        prompt = [{"role": "user", "content": start}] if start else []
        answers = [[{"role": "assistant", "content": text[len(start) :]}] for text in texts]
    elif all(answer and answer[0]["role"] != "assistant" for answer in answers):
        fields = ("role", "content", "reasoning_content", "tool_calls")  # An id may differ.
        said = [[[*map(turn.get, fields)] for turn in answer[:-1]] for answer in answers]
        n_shared = len(os.path.commonprefix(said))  # noqa: RUF071
        system = next((turn["content"] for turn in prompt[:1] if turn["role"] == "system"), None)
        prompt = with_system(answers[0][:n_shared], system) if n_shared else []
        answers = [answer[n_shared:] for answer in answers]
    if not prompt or not all(answer and answer[0]["role"] == "assistant" for answer in answers):
        raise row.error(
            '"chosen" and "rejected" must be the assistant\'s turns after one '
            'prompt. Give that as "prompt", or begin both with the same messages.'
        )
    return prompt, answers


@_ignorable("history")
def _history(row: Row, key: str) -> Messages:
    history = row.listed(key)
    if not all(isinstance(turn, list) and [*map(type, turn)] == [str, str] for turn in history):
        raise row.error(f'"{key}" must be a list of [question, answer] strings.')
    texts = (text for turn in history for text in turn)
    return [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(texts)]


@_ignorable("tools")
def _tools(row: Row, key: str) -> list[dict[str, Any]]:
    given = [row.parsed(key, tool) for tool in row.listed(key)]
    try:
        tools = normalized_tools(given) or []
    except InputError as error:
        raise row.error(str(error)) from None
    return [{"type": "function", "function": x} for x in tools] if key == "functions" else tools


def _variables(row: Row, key: str) -> dict[str, Any]:
    if not isinstance(variables := row.parsed(key, row.get(key)), dict):
        raise row.error(f'"{key}" is no object. Give one such as {{"a": true}}.')
    return {name: value for name, value in variables.items() if value is not None}
