"""Detects text that spells special tokens, as when a chat template was already applied to it."""

import logging
import re
from collections.abc import Iterable, Sequence

from gptmesh.tokenizer.chat import working_template
from gptmesh.tokenizer.messages import Message
from gptmesh.tokenizer.special_tokens import any_of
from gptmesh.tokenizer.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class Formatting:
    """Each method gives the text that shows it. A lone marker in a file or message does not."""

    def __init__(self, tokenizer: Tokenizer | None, new_tokens: Sequence[str]) -> None:
        markers, header = frozenset[str](), ""
        if tokenizer and (template := working_template(tokenizer)):  # Plain text needs none.
            markers, header = template.framing.markers, template.framing.before_answer
        headers = [header] * any(marker in header for marker in markers)
        self._in_text, self._in_file = (any_of([*x, *new_tokens]) for x in (markers, headers))
        self._header, self._markers = any_of(headers), markers
        self._unwarned = any_of(new_tokens) if new_tokens else None
        self._reads_whole_files = bool(new_tokens)

    def in_text(self, text: str) -> str | None:
        return _first(self._in_text, text)

    def in_file(self, blocks: Iterable[str]) -> str | None:
        for block in blocks:
            if (found := _first(self._in_file, block)) or not self._reads_whole_files:
                return found
        return None

    def in_turns(self, prompt: list[Message], answers: list[list[Message]]) -> str | None:
        if pattern := self._unwarned:
            texts = (
                x["content"] for own in (prompt, *answers) for x in own if x["role"] != "assistant"
            )
            if found := _first(pattern, "\n".join(texts)):
                logger.warning("%r is a token only in the assistant's turns, and else text.", found)
                self._unwarned = None
        if not prompt:
            return None
        tails = [turn["content"][-200:].rstrip() for answer in answers for turn in answer[-1:]]
        closed = (marker for x in tails for marker in self._markers if x.endswith(marker))
        return _first(self._header, prompt[-1]["content"]) or next(closed, None)


def _first(pattern: re.Pattern[str], text: str) -> str | None:
    return found[0] if (found := pattern.search(text)) else None
