"""Encodes a stream of documents on all cores, in order and in bounded memory.

Conversations and preferences are encoded one by one.
"""

import functools
import hashlib
import json
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gptmesh.data.example import Tokens
from gptmesh.data.readers.conversations import Conversation, Preference
from gptmesh.data.readers.documents import Document
from gptmesh.errors import InputError
from gptmesh.tokenizer.pieces import Piece, cut_for_tokenizer
from gptmesh.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from gptmesh.tokenizer.chat import ChatTemplate

BATCH_CHARACTERS = 1 << 20
_BATCH_PIECES = 1 << 13


class Encoded(NamedTuple):
    part: str
    starts_document: bool
    tokens: Tokens  # Those of a prompt are marked.


class _Job(NamedTuple):
    part: str
    starts_document: bool
    origin: str
    piece: Piece
    prompt: str = ""  # Stands before the piece, which is then the whole completion.


def encode_documents(
    documents: Iterable[tuple[str, Document]], tokenizer: Tokenizer
) -> Iterator[Encoded]:
    """The tokens of (part, document) pairs, a piece at a time."""
    # With two batches under way, the library's threads have work while Python reads and writes.
    with ThreadPoolExecutor(2) as encoder:
        running: Future[list[Encoded]] | None = None
        for batch in _batches(_jobs(documents, tokenizer)):
            previous, running = running, encoder.submit(_encode, batch, tokenizer)
            if previous:
                yield from previous.result()
        if running:
            yield from running.result()


def _jobs(documents: Iterable[tuple[str, Document]], tokenizer: Tokenizer) -> Iterator[_Job]:
    for part, document in documents:
        if document.prompt:
            completion = Piece("".join(document.blocks()), 0)
            yield _Job(part, True, document.origin, completion, document.prompt)
            continue
        for number, piece in enumerate(cut_for_tokenizer(document.blocks(), tokenizer.encode)):
            yield _Job(part, number == 0, document.origin, piece)


def _batches(jobs: Iterable[_Job]) -> Iterator[list[_Job]]:
    batch: list[_Job] = []
    n_characters = 0
    for job in jobs:
        batch.append(job)
        n_characters += len(job.prompt) + len(job.piece.text)
        if n_characters >= BATCH_CHARACTERS or len(batch) == _BATCH_PIECES:
            yield batch
            batch, n_characters = [], 0
    if batch:
        yield batch


def _encode(batch: list[_Job], tokenizer: Tokenizer) -> list[Encoded]:
    try:
        arrays = iter(tokenizer.encode_to_arrays([j.piece.text for j in batch if not j.prompt]))
        pairs = iter(tokenizer.encode_pairs([(j.prompt, j.piece.text) for j in batch if j.prompt]))
    except InputError:
        for job in batch:  # Once more, one by one, to name the document at fault.
            try:
                tokenizer.encode(job.prompt + job.piece.text)
            except InputError as error:
                raise InputError(f"{job.origin}: {error}") from None
        raise
    encoded = []
    for job in batch:
        if job.prompt:
            ids, n_prompt = next(pairs)
            tokens = np.array(ids, np.int32)
            tokens[:n_prompt] = ~tokens[:n_prompt]
        else:
            tokens = next(arrays)[job.piece.n_repeated :]
        encoded.append(Encoded(job.part, job.starts_document, tokens))
    return encoded


def template_digest(tokenizer: Tokenizer) -> str | None:
    template = tokenizer.settings.tokenizer_config.get("chat_template")
    return hashlib.sha256(json.dumps(template).encode()).hexdigest() if template else None


class ExampleEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.used_template = False

    def __call__(self, example: Conversation | Preference) -> list[Tokens]:
        """The marked tokens of a conversation, or of each side of a preference.

        There are none if nothing in it can be trained on.
        """
        try:
            if isinstance(example, Conversation):
                return self._conversation(example)
            return self._preference(example)
        except InputError as error:
            raise InputError(f"{example.origin}: {error}") from None

    @functools.cached_property
    def _template(self) -> "ChatTemplate":
        from gptmesh.tokenizer.chat import ChatTemplate  # Text needs no Jinja.

        self.used_template = True
        return ChatTemplate.of(self._tokenizer)

    def _conversation(self, example: Conversation) -> list[Tokens]:
        if not any(message["role"] == "assistant" for message in example.messages):
            return []
        ids, trained = self._template.encode_for_training(
            example.messages, example.tools, first_trained_turn=example.first_trained_turn
        )
        trained[:1] = False  # Nothing stands before it to predict it from.
        if not trained.any():
            return []
        # What follows the last trained token has no effect on the loss.
        return [np.where(trained, ids, ~ids)[: len(ids) - int(trained[::-1].argmax())]]

    def _preference(self, example: Preference) -> list[Tokens]:
        """As in TRL, the answers begin where either side's ids leave the prompt's own."""
        tokenizer, answers = self._tokenizer, (example.chosen, example.rejected)
        if example.is_plain:
            texts = [example.prompt + x.removesuffix(tokenizer.eos_token) for x in ("", *answers)]
            prompt, *sides = (
                np.array(tokenizer.with_bos(tokenizer.encode(x)), "i4") for x in texts
            )
            sides = [np.append(side, np.int32(tokenizer.eos_id)) for side in sides]
        else:
            encode, asked, tools = self._template.encode, example.prompt, example.tools
            prompt = np.array(encode(asked, tools, True), np.int32)
            sides = [np.array(encode(asked + x, tools), np.int32) for x in answers]
        n_prompt = min(_shared_length(prompt, side) for side in sides)
        if not n_prompt:
            n_prompt, sides = 1, [np.insert(side, 0, tokenizer.start_id) for side in sides]
        if min(map(len, sides)) == n_prompt:
            return []
        for side in sides:
            side[:n_prompt] = ~side[:n_prompt]
        return sides


def _shared_length(first: Tokens, second: Tokens) -> int:
    differs = first[: len(second)] != second[: len(first)]
    return int(differs.argmax()) if differs.any() else len(differs)
