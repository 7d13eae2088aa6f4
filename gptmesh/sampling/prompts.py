"""Texts and conversations as the model reads them, with what ends their samples."""

import bisect
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from gptmesh.errors import InputError
from gptmesh.tokenizer import Tokenizer
from gptmesh.tokenizer.chat import ChatTemplate, Variables
from gptmesh.tokenizer.messages import Message, normalized

logger = logging.getLogger(__name__)


class Prompt(NamedTuple):
    text: str
    ids: Sequence[int]  # With any BOS token.
    continued: Sequence[int] = ()  # The ids of the text that the sample continues.
    stop: tuple[str, ...] = ()
    end_ids: tuple[int, ...] = ()  # Beside the model's own end tokens.


def text_prompts(tokenizer: Tokenizer, texts: Sequence[str]) -> list[Prompt]:
    pairs = zip(texts, tokenizer.encode_batch(texts), strict=True)
    return [
        Prompt(text, ids if ids[:1] == [tokenizer.bos_id] else tokenizer.with_bos(ids), ids)
        for text, ids in pairs
    ]


def turn_prompt(template: ChatTemplate, text: str, ids: Sequence[int]) -> Prompt:
    """For a rendered conversation, whose sample ends with the assistant's turn."""
    return Prompt(text, ids, (), tuple(filter(None, [template.stop_text])), template.closing_ids)


def chat_prompt(
    template: ChatTemplate,
    messages: Any,
    tools: Any,
    n_ctx: int,
    max_tokens: int,
    variables: Variables = None,
) -> tuple[Prompt, list[Message]]:
    """The prompt for the next answer, and the messages that it holds.

    If the answer lacks room, the oldest exchanges are left out until half of the context is
    free, so that the turns that follow can reuse the KV cache. The system message stays.
    """
    messages = normalized(messages)
    if messages[-1]["role"] == "assistant":
        raise InputError(
            "the conversation ends with the assistant's message, so there is nothing to answer. "
            "Remove that message."
        )
    ids = template.encode(messages, tools, True, variables)
    questions = [i for i, message in enumerate(messages) if message["role"] == "user"]
    n_dropped = 0
    if len(ids) + min(max_tokens, n_ctx // 4) > n_ctx and len(questions) > 1:

        def starting_at(question: int) -> list[Message]:
            return messages[: questions[0]] + messages[question:]

        def fits(question: int) -> bool:
            return len(template.encode(starting_at(question), tools, True, variables)) <= n_ctx // 2

        first = questions[bisect.bisect_left(questions, True, 1, len(questions) - 1, key=fits)]
        messages, n_dropped = starting_at(first), first - questions[0]
        ids = template.encode(messages, tools, True, variables)
    if len(ids) >= n_ctx:
        raise InputError(
            f"the last message makes a prompt of {len(ids):,} tokens, which leaves no room in "
            f'the context of {n_ctx:,}. Shorten it, or raise "n_ctx" if the model allows.'
        )
    if n_dropped:
        logger.warning(
            "The conversation has outgrown the context of %d tokens, so its %d oldest messages "
            "are left out.",
            *(n_ctx, n_dropped),
        )
    return turn_prompt(template, template.render(messages, tools, True, variables), ids), messages
