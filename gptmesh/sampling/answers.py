"""A model's answers to the rows of a data set, to be judged or trained on."""

import dataclasses
import functools
from typing import NamedTuple

from gptmesh.config import Config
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


@dataclasses.dataclass(frozen=True)
class Asker:
    """Makes a row's prompt a question for the model. No part of it is left out."""

    config: Config
    tokenizer: Tokenizer

    def __call__(self, given: GivenPrompt) -> Question:
        prompt, n_ctx = self._encode(given), self.config.n_ctx
        if len(prompt.ids) >= n_ctx:
            raise InputError(
                f"{given.origin}: its prompt has {len(prompt.ids):,} tokens, which leaves no room "
                f'in the context of {n_ctx:,}. Shorten it, or raise "n_ctx".'
            )
        return Question(given, prompt)

    def fits(self, given: GivenPrompt) -> bool:
        return len(self._encode(given).ids) < self.config.n_ctx

    def _encode(self, given: GivenPrompt) -> Prompt:
        try:
            if isinstance(given.asked, str):
                [prompt] = text_prompts(self._for_text, [self._without_joined_space(given)])
            elif given.asked[-1]["role"] == "assistant":
                raise InputError("has two answers in a row at its end. Join them.")
            else:
                template, turns = self._template, (given.asked, given.tools, True, given.variables)
                prompt = turn_prompt(template, template.render(*turns), template.encode(*turns))
            if not prompt.ids:
                raise InputError("its prompt has no tokens. Fill or remove the row.")
        except InputError as error:
            raise InputError(f"{given.origin}: {error}") from None
        return prompt

    def _without_joined_space(self, given: GivenPrompt) -> str:
        """Most tokenizers join a last space to the next word. As in training, the answer has it."""
        text: str = given.asked
        if not text.endswith(" "):
            return text
        pair = text, str(given.fields.get("expected") or "a")
        [(_, n_prompt)] = self._for_text.encode_pairs([pair])
        return text.removesuffix(" ") if n_prompt < len(self._for_text.encode(text)) else text

    @functools.cached_property
    def _for_text(self) -> Tokenizer:
        return self.tokenizer.for_text(self.config.special_tokens_in_text)

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate.of(self.tokenizer, self.config.chat_template_kwargs.to_json())
