"""Encodes a stream of documents or examples on all cores, in order and in bounded memory."""

import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from gptmesh.data.readers.documents import Document
from gptmesh.data.readers.examples import Example
from gptmesh.data.readers.layout import Reading
from gptmesh.data.records import Tokens
from gptmesh.errors import InputError
from gptmesh.tokenizer.chat import ChatTemplate, Conversation
from gptmesh.tokenizer.pieces import Piece, cut_for_tokenizer
from gptmesh.tokenizer.tokenizer import Tokenizer

BATCH_CHARACTERS = 1 << 20
_BATCH_PIECES = 1 << 13
_BATCH_EXAMPLES = 128

Encoded = tuple[str, bool, Tokens]  # The part, whether a document starts here, and a piece of it.
T = TypeVar("T", bound=tuple[Any, ...])


def encode_documents(
    documents: Iterable[tuple[str, Document]], tokenizer: Tokenizer, reading: Reading
) -> Iterator[Encoded]:
    """The tokens of (part, document) pairs, a piece at a time."""
    tokenizer = tokenizer.for_text(reading.special_tokens_in_text)

    def encode(batch: list[tuple[str, Document, int, Piece]]) -> Iterable[Encoded]:
        arrays = tokenizer.encode_to_arrays([piece.text for *_, piece in batch])
        for (part, _, number, piece), tokens in zip(batch, arrays, strict=True):
            spells_bos = not number and len(tokens) and tokens[0] == tokenizer.bos_id
            yield part, not number, tokens[piece.n_repeated + bool(spells_bos) :]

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


def encode_examples(
    examples: Iterable[tuple[str, Example]], tokenizer: Tokenizer, reading: Reading
) -> Iterator[tuple[str, Example, list[Tokens]]]:
    """Adds to each (part, example) its records: none if it teaches nothing, and for a preference
    one for each side. Tokens that are not trained are marked."""
    tokenizer = tokenizer.for_text(reading.special_tokens_in_text)
    template = functools.cache(lambda: ChatTemplate.of(tokenizer, reading.chat_template_kwargs))

    def encode(batch: list[tuple[str, Example]]) -> Iterable[tuple[str, Example, Any]]:
        conversations = [
            Conversation(x.prompt + answer, trained_turns(x, answer), x.tools, x.variables)
            for _, x in batch
            for answer in (() if x.is_plain else x.answers)
        ]
        templated = iter(template().encode_for_training(conversations) if conversations else ())
        plain = _joined([example for _, example in batch if example.is_plain], tokenizer)
        for part, example in batch:
            sides = [next(plain if example.is_plain else templated) for _ in example.answers]
            yield part, example, sides[0] if len(sides) == 1 else _as_pair(*sides)

    batches = _batches(examples, lambda job: sum(map(len, job[1].whole())), _BATCH_EXAMPLES)
    return _in_order(encode, batches)


def _as_pair(chosen: list[Tokens], rejected: list[Tokens]) -> list[Tokens]:
    if chosen[1:] or rejected[1:]:
        raise InputError(
            "the chat template rewrites an answer's earlier turns, so the answer cannot be "
            "scored as a whole. Move all but its last turn into the prompt."
        )
    differ = chosen and rejected and not np.array_equal(chosen[0], rejected[0])
    return [*chosen, *rejected] if differ else []


def _joined(examples: list[Example], tokenizer: Tokenizer) -> Iterator[list[Tokens]]:
    """As in TRL, both answers begin at the first token where either differs from the prompt."""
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
