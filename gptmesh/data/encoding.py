"""Encodes a stream of documents or examples on all cores, in order and in bounded memory."""

import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gptmesh.data.example import Tokens
from gptmesh.data.readers.documents import Document
from gptmesh.data.readers.examples import Example
from gptmesh.data.readers.layout import Reading
from gptmesh.errors import InputError
from gptmesh.tokenizer.chat import ChatTemplate, Conversation
from gptmesh.tokenizer.pieces import Piece, cut_for_tokenizer
from gptmesh.tokenizer.tokenizer import Tokenizer

BATCH_CHARACTERS = 1 << 20
_BATCH_PIECES = 1 << 13
_BATCH_EXAMPLES = 128

T = TypeVar("T", bound=tuple[Any, ...])


class Encoded(NamedTuple):
    part: str
    starts_document: bool
    tokens: Tokens


def encode_documents(
    documents: Iterable[tuple[str, Document]], tokenizer: Tokenizer, reading: Reading
) -> Iterator[Encoded]:
    """The tokens of (part, document) pairs, a piece at a time."""
    tokenizer = tokenizer.for_text(reading.special_tokens_in_text)

    def encode(batch: list[tuple[str, Document, int, Piece]]) -> Iterable[Encoded]:
        arrays = tokenizer.encode_to_arrays([piece.text for *_, piece in batch])
        for (part, _, number, piece), tokens in zip(batch, arrays, strict=True):
            spells_bos = not number and len(tokens) and tokens[0] == tokenizer.bos_id
            yield Encoded(part, not number, tokens[piece.n_repeated + bool(spells_bos) :])

    pieces = (
        (part, document, number, piece)
        for part, document in documents
        for number, piece in enumerate(cut_for_tokenizer(document.whole(), tokenizer.encode))
    )
    return _in_order(encode, _batches(pieces, lambda job: len(job[3].text), _BATCH_PIECES))


def template_digest(tokenizer: Tokenizer) -> str | None:
    template = tokenizer.chat_template
    return hashlib.sha256(json.dumps(template).encode()).hexdigest() if template else None


def trained_turns(example: Example, answer: list[dict[str, Any]]) -> list[int]:
    """Their indices in the whole conversation. An opening turn has no prompt, and is left out."""
    turns = enumerate(answer, len(example.prompt))
    return [i for i, turn in turns if i and turn["role"] == "assistant" and "weight" not in turn]


class ExampleEncoder:
    def __init__(self, tokenizer: Tokenizer, reading: Reading) -> None:
        self._tokenizer, self._reading = tokenizer.for_text(reading.special_tokens_in_text), reading
        self.used_template = False

    def __call__(
        self, examples: Iterable[tuple[str, Example]]
    ) -> Iterator[tuple[str, Example, list[Tokens]]]:
        """Adds to each (part, example) its records: none if it teaches nothing, and for a
        preference one for each side. Tokens that are not trained are marked."""
        batches = _batches(examples, lambda job: sum(map(len, job[1].whole())), _BATCH_EXAMPLES)
        return _in_order(self._encode, batches)

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        self.used_template = True
        return ChatTemplate.of(self._tokenizer, self._reading.chat_template_kwargs)

    def _encode(self, batch: list[tuple[str, Example]]) -> Iterable[tuple[str, Example, Any]]:
        examples = [example for _, example in batch]
        plain = self._joined([x for x in examples if x.is_plain])
        templated = self._under_template([x for x in examples if not x.is_plain])
        for part, example in batch:
            sides = [next(plain if example.is_plain else templated) for _ in example.answers]
            if len(sides) == 1:
                yield part, example, sides[0]
            elif any(len(side) > 1 for side in sides):
                raise InputError(
                    "the chat template rewrites an answer's earlier turns, so the answer cannot be "
                    "scored as a whole. Move all but its last turn into the prompt."
                )
            else:
                differ = all(sides) and not np.array_equal(sides[0][0], sides[1][0])
                yield part, example, [side[0] for side in sides] if differ else []

    def _under_template(self, examples: list[Example]) -> Iterator[list[Tokens]]:
        conversations = [
            Conversation(x.prompt + answer, trained_turns(x, answer), x.tools, x.variables)
            for x in examples
            for answer in x.answers
        ]
        yield from self._template.encode_for_training(conversations)

    def _joined(self, examples: list[Example]) -> Iterator[list[Tokens]]:
        """As in TRL, both answers begin at the first token where either differs from the prompt."""
        tokenizer = self._tokenizer
        pairs = [
            (x.prompt[0]["content"], answer[0]["content"].removesuffix(tokenizer.eos_token))
            for x in examples
            for answer in x.answers
        ]
        encoded = iter(tokenizer.encode_pairs(pairs))
        for example in examples:
            sides = [next(encoded) for _ in example.answers]
            n_prompt = min(n for _, n in sides)
            for ids, _ in sides:
                start = tokenizer.with_bos([]) if n_prompt else [tokenizer.start_id]
                start = [] if n_prompt and start == ids[:1] else start
                tokens = np.array([*start, *ids, tokenizer.eos_id], np.int32)
                tokens[: len(start) + n_prompt] ^= -1
                yield [tokens]


def _batches(jobs: Iterable[T], size_of: Callable[[T], int], most: int) -> Iterator[list[T]]:
    batch: list[T] = []
    n_characters = 0
    for job in jobs:
        batch.append(job)
        n_characters += size_of(job)
        if n_characters >= BATCH_CHARACTERS or len(batch) == most:
            yield batch
            batch, n_characters = [], 0
    if batch:
        yield batch


def _in_order(
    encode: Callable[[list[T]], Iterable[Any]], batches: Iterable[list[T]]
) -> Iterator[Any]:
    """Each job is a tuple whose second item is the document or example, which an error names."""

    def naming_the_fault(batch: list[T]) -> list[Any]:
        try:
            return list(encode(batch))
        except InputError as error:
            if len(batch) == 1:
                raise InputError(f"{batch[0][1].origin}: {error}") from None
        return [result for job in batch for result in naming_the_fault([job])]

    # With two batches under way, the template and the library work while Python reads and writes.
    with ThreadPoolExecutor(2) as encoder:
        running: Future[list[Any]] | None = None
        for batch in batches:
            previous, running = running, encoder.submit(naming_the_fault, batch)
            if previous:
                yield from previous.result()
        if running:
            yield from running.result()
