"""The documents that a user's inputs stand for."""

import itertools
from collections.abc import Iterator

from gptmesh.data.readers.containers import READERS
from gptmesh.data.readers.documents import TEXT_KEY, DocumentReader, documents_in
from gptmesh.data.readers.formats import has_rows
from gptmesh.data.readers.inputs import Inputs, TextFiles, find_files
from gptmesh.errors import InputError
from gptmesh.text_files import OnProgress


def find_text_files(inputs: Inputs, text_key: str, to_score: bool = False) -> TextFiles:
    found = find_files(inputs, lambda path: _fault(path, text_key), to_score)
    if text_key != TEXT_KEY and not any(map(has_rows, found.text + found.validation)):
        found.notes.append(
            f"{found.text[0]}: has no fields, so --text-key has no effect. Drop it or, if this is "
            f"a table, give the file its suffix ({', '.join(READERS)})."
        )
    return found


def texts_in(
    files: TextFiles,
    text_key: str,
    on_progress: OnProgress | None = None,
    preferred_shape: str = "text",
) -> Iterator[Iterator[str]]:
    """The blocks of each document, after its prompt if it has one."""
    documents = documents_in(files.text, text_key, on_progress, files.notes.append, preferred_shape)
    return (document.whole() for document in documents)


def read_documents(
    inputs: Inputs, text_key: str = TEXT_KEY, limit: int | None = None
) -> Iterator[str]:
    """The texts to score. A prompt and its completion come as one text."""
    files = find_text_files(inputs, text_key, to_score=True)
    texts = map("".join, itertools.islice(texts_in(files, text_key), limit))
    first = list(itertools.islice(texts, 1))  # So that a bad file is refused at once.

    def all_texts() -> Iterator[str]:
        yield from itertools.chain(first, texts)
        files.log_notes()

    return all_texts()


def _fault(path: str, text_key: str) -> InputError | None:
    try:
        next(DocumentReader(text_key, lambda _: None).read(path), None)
    except InputError as error:
        return error
    return None
