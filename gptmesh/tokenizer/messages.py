"""Checks the messages and tools of a conversation, and brings them into one shape."""

import json
from collections.abc import Mapping
from typing import Any

from gptmesh.errors import InputError
from gptmesh.text_files import require_shallow

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function")
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


def normalized(messages: Any) -> list[Message]:
    """Copies of the messages, each with a `role`, a string as `content`, and no null field."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(
            '"messages" is not a list of messages, or is empty. '
            'Give one such as [{"role": "user", "content": "Hello"}].'
        )
    require_shallow(messages, '"messages"')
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
    message = {key: value for key, value in given.items() if value is not None}
    if message.get("role") not in ROLES:
        found = f"the role {message['role']!r}" if "role" in message else 'no "role"'
        raise InputError(f"{name} has {found}. Give system, user, assistant or tool.")
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)  # Some templates only ask whether the field is there.
    elif not _is_list_of_objects(message["tool_calls"]):
        raise InputError(
            f'"tool_calls" of {name} is not a list of objects. Give one for each call.'
        )
    elif "content" not in message:
        message["content"] = ""
    if "content" not in message:
        raise InputError(f'{name} has no "content". Give its text.')
    message["content"] = _text(message["content"], message["role"], name)
    if reasoning := [message[key] for key in _REASONING_FIELDS if key in message]:
        # Templates know it by either name, and transformers gives them both.
        message = {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
    return message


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
        return part.get("text")
    return part
