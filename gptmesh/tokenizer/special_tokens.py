"""Keeps text from ever being encoded as a special token."""

import functools
import json
import re
import uuid
from collections.abc import Collection, Mapping
from typing import Any

import tokenizers

from gptmesh.tokenizer.pieces import Encoder


def for_plain_text(inner: tokenizers.Tokenizer, layout_json: str) -> Encoder:
    """An encoder with `inner`'s ids, which may take `inner` over.

    The library's `encode_special_tokens` only stops it from looking for the spellings first. The
    model can still arrive at one through its own vocabulary, also after normalizing "</S>".
    """
    added = inner.get_added_tokens_decoder()
    if reachable := {t.content for i, t in added.items() if _can_spell(inner, i, t)}:
        inner = _respelled(layout_json, {old: uuid.uuid4().hex for old in reachable})
    inner.encode_special_tokens = True
    return Encoder(inner)


class Markers:
    """Tells the markers that a chat template writes from the same spellings inside messages.

    Before rendering, `escaped` breaks the spellings in the messages. Then `with_placeholders`
    gives each marker that is still whole a random spelling, and mends the broken ones. `encoder`
    knows the markers by those placeholders alone, so it can encode the whole text at once.
    """

    def __init__(self, layout_json: str, spellings: Collection[str]) -> None:
        self._layout_json = layout_json
        # Each begins with a private-use character of its own, so no two share a prefix.
        self._placeholders = {
            spelling: chr(0x100000 + i % 0xFFFE) + uuid.uuid4().hex[:16]
            for i, spelling in enumerate(spellings)
        }
        self.spellings = any_of(spellings)
        self._break = str(uuid.uuid4().int)  # Digits pass through a template's filters unchanged.
        self.pattern = any_of(self._placeholders.values())

    @functools.cached_property
    def encoder(self) -> Encoder:
        return Encoder(_respelled(self._layout_json, self._placeholders), self.pattern.pattern)

    def escaped(self, value: Any, keep: Collection[str] = ()) -> Any:
        """A copy of JSON-like data in which no marker is whole, but for those in `keep`."""
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escaped(item) for item in value]
        if not isinstance(value, str):
            return value
        pieces, cut, position = [], 0, 0
        while match := self.spellings.search(value, position):
            position = match.start() + 1  # Spellings may overlap.
            if match[0] not in keep:
                pieces.append(value[cut:position])
                cut = position
        return self._break.join([*pieces, value[cut:]])

    def with_placeholders(self, text: str) -> str:
        text = self.spellings.sub(lambda match: self._placeholders[match[0]], text)
        return text.replace(self._break, "")

    def with_break(self, text: str, character: str) -> str:
        """Breaks the spellings with `character` instead, which another process can recognise."""
        return text.replace(self._break, character)


def any_of(spellings: Collection[str]) -> re.Pattern[str]:
    longest_first = sorted(spellings, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _can_spell(inner: tokenizers.Tokenizer, token_id: int, token: tokenizers.AddedToken) -> bool:
    # A lone character, such as a newline that serves as end-of-text, has no other spelling.
    if not token.special or len(token.content) < 2:
        return False
    try:
        return [piece.id for piece in inner.model.tokenize(token.content)] == [token_id]
    except Exception:  # It lacks one of the characters. The library raises no narrower class.
        return False


def _respelled(layout_json: str, hidden: Mapping[str, str]) -> tokenizers.Tokenizer:
    """Gives the tokens in `hidden` their new spellings, which no text holds."""
    layout = json.loads(layout_json)
    model, spellings = layout["model"], set(hidden)
    for token in layout["added_tokens"]:
        token["content"] = hidden.get(token["content"], token["content"])
    if isinstance(model["vocab"], dict):
        model["vocab"] = {hidden.get(token, token): i for token, i in model["vocab"].items()}
    else:
        model["vocab"] = [[hidden.get(token, token), score] for token, score in model["vocab"]]
    if model.get("unk_token") in hidden:
        model["unk_token"] = hidden[model["unk_token"]]
    if "merges" in model:
        pairs = [m.split(" ") if isinstance(m, str) else m for m in model["merges"]]
        prefix = len(model.get("continuing_subword_prefix") or "")
        model["merges"] = [[a, b] for a, b in pairs if spellings.isdisjoint((a, b, a + b[prefix:]))]
    return tokenizers.Tokenizer.from_str(json.dumps(layout))
