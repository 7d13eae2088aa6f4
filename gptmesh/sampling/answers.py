"""A model's answers to the rows of a data set, to be judged or trained on."""

from typing import NamedTuple

from gptmesh.data.readers.prompts import GivenPrompt
from gptmesh.errors import InputError
from gptmesh.sampling.prompts import Prompt, text_prompts, turn_prompt
from gptmesh.tokenizer import Tokenizer
from gptmesh.tokenizer.chat import ChatTemplate


class Question(NamedTuple):
    given: GivenPrompt
    prompt: Prompt


class Answer(NamedTuple):
    question: Question
    text: str
    tokens: list[int]  # With the one that ended it, if it stopped by itself.
    stopped: bool
    entropy: float = 0.0  # If asked for: the sampler's, in nats, summed over `tokens`.


def question_of(given: GivenPrompt, encoder: Tokenizer | ChatTemplate, n_ctx: int) -> Question:
    """A text takes a tokenizer, and messages a template. No part of the prompt is left out."""
    try:
        if isinstance(encoder, Tokenizer):
            [prompt] = text_prompts(encoder, [_without_joined_space(given, encoder)])
        elif given.asked[-1]["role"] == "assistant":
            raise InputError("has two answers in a row at its end. Join them.")
        else:
            conversation = given.asked, given.tools, True, given.variables
            text, ids = encoder.render(*conversation), encoder.encode(*conversation)
            prompt = turn_prompt(encoder, text, ids)
    except InputError as error:
        raise InputError(f"{given.origin}: {error}") from None
    if not prompt.ids:
        raise InputError(f"{given.origin}: its prompt has no tokens. Fill or remove the row.")
    if len(prompt.ids) >= n_ctx:
        raise InputError(
            f"{given.origin}: its prompt has {len(prompt.ids):,} tokens, which leaves no room in "
            f'the context of {n_ctx:,}. Shorten it, or raise "n_ctx".'
        )
    return Question(given, prompt)


def _without_joined_space(given: GivenPrompt, tokenizer: Tokenizer) -> str:
    """Most tokenizers join a last space to the next word. As in training, the answer has it."""
    text: str = given.asked
    if not text.endswith(" "):
        return text
    [(_, n_prompt)] = tokenizer.encode_pairs([(text, str(given.fields.get("expected") or "a"))])
    return text.removesuffix(" ") if n_prompt < len(tokenizer.encode(text)) else text
