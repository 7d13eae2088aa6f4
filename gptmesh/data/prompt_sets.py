"""Rows as prompts that the model is to answer."""

import dataclasses
from collections.abc import Iterator

from gptmesh.data.readers.documents import Data, DataFiles, Entry
from gptmesh.data.readers.examples import Example
from gptmesh.data.readers.layout import Reading
from gptmesh.data.readers.prompts import GivenPrompt, prompt_of
from gptmesh.errors import InputError, option
from gptmesh.tokenizer import Tokenizer


def open_prompts(data: Data, reading: Reading, tokenizer: Tokenizer, to_score: bool) -> DataFiles:
    """A row needs no answer, and its prompt is read as it would be if it had one."""
    reading = dataclasses.replace(reading, has_template=tokenizer.has_chat_template)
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
    if not prompt.asked:
        raise InputError(f"{entry.origin}: has an empty prompt. Fill or remove the row.")
    return prompt
