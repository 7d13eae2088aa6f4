"""Checks the messages and tools of a conversation, and brings them into one shape."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from gptmesh.errors import InputError
from gptmesh.text_files import require_shallow

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


def normalized(messages: Any) -> list[Message]:
    """Copies of the messages, each with a `role`, a string as `content`, and no null field."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(
            '"messages" is not a list of messages, or is empty. '
            'Give one such as [{"role": "user", "content": "Hello"}].'
        )
    return [_message(message, f"message {i}") for i, message in enumerate(messages, 1)]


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
    if message.get("role") == "function":  # OpenAI's older name, like `function_call`.
        message["role"] = "tool"
    if message.get("role") not in ROLES:
        found = f"the role {message['role']!r}" if "role" in message else 'no "role"'
        raise InputError(f"{name} has {found}. Give system, user, assistant or tool.")
    # No empty list stays, since some templates only ask whether the field is there.
    calls, older = message.pop("tool_calls", None), message.pop("function_call", None)
    if calls := calls or (older if isinstance(older, list) else older and [older]):
        if not _is_list_of_objects(calls := _decoded(calls)):
            raise InputError(f'"tool_calls" of {name} is not a list of objects. Give one a call.')
        message["tool_calls"] = [_call(call, name) for call in calls]
    reasoning = [message.pop(key) for key in _REASONING_FIELDS if key in message]
    if isinstance(parts := message.get("content"), list | tuple):
        reasoning += [x.get("thinking", x.get("text")) for x in filter(_is_reasoning, parts)]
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
        return part.get("text") if part.get("text") is not None else part.get("value")
    return part
