"""Checks the messages and tools of a conversation, and brings them into one shape."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from gptmesh.config.value_types import MEDIA_FIELDS
from gptmesh.errors import InputError
from gptmesh.text_files import require_shallow

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_ROLE_BY_SPEAKER = {
    **{role: role for role in (*ROLES, "function_call")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "bot"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response"), "tool"),
}
# What trainers call the flag that says whether a turn is trained, and its value for "no".
_LOSS_FLAGS = {
    **dict.fromkeys(("weight", "loss", "loss_weight", "loss_mask"), 0),
    **dict.fromkeys(("train", "training", "trainable"), 0),
    "masked": 1,
}
_FLAG_VALUES = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


def normalized(messages: Any) -> list[Message]:
    """Copies of the messages, each with a `role`, a string as `content`, and no null field.

    ShareGPT's and OpenAI's spellings become transformers'. Only a masked turn has a `weight`.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(
            '"messages" is not a list of messages, or is empty. '
            'Give one such as [{"role": "user", "content": "Hello"}].'
        )
    return [_message(message, f"message {i}") for i, message in enumerate(messages, 1)]


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    if "role" in value:
        return bool(value.keys() & {"content", "tool_calls", "function_call"})
    return "value" in value and str(role_of(value)) in _ROLE_BY_SPEAKER.values()


def role_of(message: Mapping[str, Any]) -> Any:
    name = message.get("role") or message.get("from")
    return _ROLE_BY_SPEAKER.get(name.strip().casefold(), name) if isinstance(name, str) else name


def with_system(messages: list[Message], text: str | None) -> list[Message]:
    """Begins with `text` as the system message, unless the conversation has its own."""
    if text is None or (messages and messages[0]["role"] == "system"):
        return messages
    return [{"role": "system", "content": text}, *messages]


def normalized_tools(tools: Any) -> Tools:
    """Data sets often hold the list as a string of JSON."""
    if isinstance(tools, str):
        try:
            tools = json.loads(tools.strip() or "null")
        except (ValueError, RecursionError) as error:
            raise InputError(f'"tools" is not valid JSON ({error}). Correct it.') from None
    if tools is None:
        return None
    require_shallow(tools, '"tools"')
    if not _is_list_of_objects(tools):
        raise InputError('"tools" is not a list of objects. Give a JSON schema for each tool.')
    return [dict(tool) for tool in tools]


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, Mapping) for item in value)


def _message(given: Any, name: str) -> Message:
    if not isinstance(given, Mapping):
        raise InputError(f'{name} is not an object. Give it a "role" and a "content".')
    if (
        given.keys() == {"role", "content"}
        and given["role"] in ROLES
        and type(given["content"]) is str
    ):
        return dict(given)  # Most are, and a data set has millions.
    require_shallow([given], '"messages"')
    message = {key: value for key, value in given.items() if value is not None}
    if "role" not in message and message.pop("from", None) and "value" in message:
        message["content"] = message.pop("value")
    if (role := role_of(given)) == "function_call":
        role, calls = "assistant", _decoded(message.pop("content", None))
        message["tool_calls"] = calls if isinstance(calls, list) else [calls]
    if role not in ROLES:
        found = 'no "role"' if role is None else f"the role {role!r}"
        raise InputError(f"{name} has {found}. Give system, user, assistant or tool.")
    for field in filter(message.get, MEDIA_FIELDS):
        raise InputError(f'{name} has "{field}", but gptmesh reads text alone. Remove it.')
    message = {"role": role} | {k: x for k, x in message.items() if k not in ("role", *_LOSS_FLAGS)}
    message |= {"weight": 0} if _is_masked(given, name) else {}
    # No empty list stays, since some templates only ask whether the field is there.
    calls, older = _decoded(message.pop("tool_calls", None)), message.pop("function_call", None)
    if calls := calls or (older if isinstance(older, list) else older and [older]):
        if not _is_list_of_objects(calls):
            raise InputError(f'"tool_calls" of {name} is not a list of objects. Give one a call.')
        message["tool_calls"] = [_call(call, name) for call in calls]
    reasoning = [message.pop(key) for key in _REASONING_FIELDS if key in message]
    if isinstance(parts := message.get("content"), list | tuple):
        if any(isinstance(part, Mapping) and _is_masked(part, name) for part in parts):
            raise InputError(f"a part of {name} is masked. Mask the whole turn, or none of it.")
        reasoning += [x.get("thinking", _text_in(x)) for x in filter(_is_reasoning, parts)]
        message["content"] = [part for part in parts if not _is_reasoning(part)]
    if not all(isinstance(text, str) for text in reasoning):
        raise InputError(f"the reasoning of {name} is not text. Give a string.")
    if text := "\n\n".join(dict.fromkeys(filter(None, reasoning))):
        message |= {"thinking": text, "reasoning_content": text}  # Templates know either name.
    if "content" not in message and not (calls or text):
        raise InputError(f'{name} has no "content". Give its text.')
    message["content"] = _text(message.get("content", ""), message["role"], name)
    return message


def _is_reasoning(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _REASONING_FIELDS


def _call(given: Mapping[str, Any], name: str) -> dict[str, Any]:
    """In transformers' form, whether it was flat or nested."""
    call = {key: value for key, value in given.items() if value is not None}
    flat = {key: call.pop(key) for key in ("name", "arguments", "parameters") if key in call}
    function = _decoded(call.get("function", flat))
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f'a tool call of {name} has no "name". Give the function\'s.')
    arguments = _decoded(function.get("arguments", function.get("parameters"))) or {}
    if not isinstance(arguments, Mapping):
        raise InputError(f'the "arguments" of a tool call of {name} are no JSON object. Give one.')
    require_shallow(arguments, name)
    named = {"name": function["name"], "arguments": dict(arguments)}
    return {"type": "function", **call, "function": named}


def _decoded(value: Any) -> Any:
    """OpenAI writes JSON into a string, which some data sets have encoded once more."""
    with contextlib.suppress(ValueError, RecursionError):
        while isinstance(value, str):
            value = json.loads(value, strict=False)
    return value


def _text(content: Any, role: str, name: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list | tuple):
        texts = [_text_of_part(part) for part in content]
        if all(isinstance(text, str) for text in texts):
            return "".join(texts)
    if role == "tool" and isinstance(content, dict | list | int | float):
        return json.dumps(content, ensure_ascii=False, default=str)
    raise InputError(
        f'"content" of {name} is not text. Give a string, or a list of parts of the type "text".'
    )


def _text_of_part(part: Any) -> Any:
    if isinstance(part, Mapping) and part.get("type", "text") in _TEXT_PARTS:
        return _text_in(part)
    return part


def _text_in(part: Mapping[str, Any]) -> Any:
    return part.get("value") if part.get("text") is None else part["text"]


def _is_masked(fields: Mapping[str, Any], name: str) -> bool:
    masks = False
    for flag in (flag for flag in _LOSS_FLAGS if fields.get(flag) is not None):
        if (value := _FLAG_VALUES.get(str(fields[flag]).strip().lower())) is None:
            raise InputError(f'a "{flag}" is {str(fields[flag])[:40]} in {name}. Give 0 or 1.')
        masks |= value == _LOSS_FLAGS[flag]
    return masks
