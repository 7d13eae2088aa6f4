"""A plug-in with the reward for the prompts of questions.py."""

import json

import gptmesh


def one_line(completions: list[list[dict[str, str]]], **_: object) -> list[bool]:
    return [_has_format(messages[0]["content"]) for messages in completions]


def _has_format(text: str) -> bool:
    """A line of JSON, with an "answer", a "reason" of three words or more, and no other key."""
    try:
        reply = json.loads(text)
    except ValueError:
        return False
    has_keys = isinstance(reply, dict) and reply.keys() == {"answer", "reason"}
    return has_keys and len(str(reply["reason"]).split()) >= 3 and "\n" not in text.strip()


gptmesh.register_reward("one_line", one_line)
