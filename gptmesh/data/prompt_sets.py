"""Rows as prompts that the model is to answer."""

import dataclasses
import hashlib
import json
import logging
import math
from collections.abc import Iterator, Sequence

from gptmesh.config import Config
from gptmesh.data.readers.documents import Data, DataFiles, Entry, last_answer
from gptmesh.data.readers.examples import Example
from gptmesh.data.readers.layout import Reading
from gptmesh.data.readers.prompts import GivenPrompt, prompt_of
from gptmesh.data.shuffle import EpochOrder
from gptmesh.errors import InputError, option
from gptmesh.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


def open_prompts(data: Data, reading: Reading, tokenizer: Tokenizer, to_score: bool) -> DataFiles:
    """A row needs no answer, and its prompt is read as it would be if it had one."""
    reading = dataclasses.replace(
        reading, has_template=tokenizer.has_chat_template, judges_answers=True
    )
    reading = dataclasses.replace(reading, wants_prompts=True, wants_chat=reading.prefers_turns)
    return DataFiles(data, reading, tokenizer, to_score)


def prompts_in(files: DataFiles) -> Iterator[GivenPrompt]:
    return map(as_prompt, files.entries())


def as_prompt(entry: Entry) -> GivenPrompt:
    if not isinstance(entry, Example):
        raise InputError(
            f'{entry.origin}: is a text, with no prompt to answer. Give rows that have "prompt" or '
            f'"messages", or name the field, as in {option("columns", "prompt=question")}.'
        )
    prompt = prompt_of(entry.origin, entry, entry.fields)
    texts = (
        [prompt.asked] if isinstance(prompt.asked, str) else [x["content"] for x in prompt.asked]
    )
    if not any(texts):
        raise InputError(f"{entry.origin}: has an empty prompt. Fill or remove the row.")
    if "weight" in (last_answer(entry) or ()):  # It is marked as not to be learned.
        return prompt._replace(fields={**prompt.fields, "expected": None})
    return prompt


def digest_of(prompts: Sequence[GivenPrompt]) -> str:
    """Of their content, wherever they were read from."""
    content = json.dumps([prompt._replace(origin="") for prompt in prompts])
    return hashlib.sha256(content.encode()).hexdigest()[:32]


class PromptOrder:
    """The prompts of an on-policy run. Each epoch has each once, in a new order."""

    has_text = False

    def __init__(self, config: Config, prompts: Sequence[GivenPrompt]) -> None:
        self.prompts, self._order = prompts, EpochOrder(len(prompts), config.seed)
        self._per_step = config.prompts_per_step
        self.fingerprint = digest_of(prompts)
        self.memory = {"data": self.fingerprint}  # For each checkpoint.

    def steps_for(self, epochs: float) -> int:
        return math.ceil(round(epochs * len(self.prompts) / self._per_step, 9))

    def log_examples(self, _: Tokenizer) -> None:
        logger.info(
            "Data: %s prompts, of which a step takes %d.", f"{len(self.prompts):,}", self._per_step
        )

    def of_step(self, step: int) -> list[GivenPrompt]:
        positions = range(step * self._per_step, (step + 1) * self._per_step)
        return [self.prompts[self._order[position]] for position in positions]

    def of_steps(self, steps: range) -> list[GivenPrompt]:
        """All that those steps take, each once, in the data's order."""
        positions = range(steps.start * self._per_step, steps.stop * self._per_step)
        if len(positions) >= len(self.prompts):
            return list(self.prompts)
        return [self.prompts[i] for i in sorted({self._order[x] for x in positions})]
