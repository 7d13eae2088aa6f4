"""Encodes a stream of documents on all cores, in order and in bounded memory."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from gptmesh.data.documents import Document
from gptmesh.data.example import Tokens
from gptmesh.data.pieces import Piece, cut_for_tokenizer
from gptmesh.data.tokenizer import Tokenizer
from gptmesh.errors import InputError

BATCH_CHARACTERS = 1 << 20
_BATCH_PIECES = 1 << 13


class Encoded(NamedTuple):
    part: str
    starts_document: bool
    tokens: Tokens  # Those of a prompt are marked.


class _Job(NamedTuple):
    part: str
    starts_document: bool
    is_prompt: bool
    origin: str
    piece: Piece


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
        first = True
        for is_prompt, blocks in ((True, [document.prompt]), (False, document.blocks())):
            for piece in cut_for_tokenizer(blocks, tokenizer):
                yield _Job(part, first, is_prompt, document.origin, piece)
                first = False


def _batches(jobs: Iterable[_Job]) -> Iterator[list[_Job]]:
    batch: list[_Job] = []
    n_characters = 0
    for job in jobs:
        batch.append(job)
        n_characters += len(job.piece.text)
        if n_characters >= BATCH_CHARACTERS or len(batch) == _BATCH_PIECES:
            yield batch
            batch, n_characters = [], 0
    if batch:
        yield batch


def _encode(batch: list[_Job], tokenizer: Tokenizer) -> list[Encoded]:
    try:
        arrays = tokenizer.encode_to_arrays([job.piece.text for job in batch])
    except InputError:
        for job in batch:  # Once more, one by one, to name the document at fault.
            try:
                tokenizer.encode(job.piece.text)
            except InputError as error:
                raise InputError(f"{job.origin}: {error}") from None
        raise
    encoded = []
    for job, ids in zip(batch, arrays, strict=True):
        tokens = ids[job.piece.n_repeated :]
        encoded.append(Encoded(job.part, job.starts_document, ~tokens if job.is_prompt else tokens))
    return encoded
