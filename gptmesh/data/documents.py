"""The documents in a user's files, folders and patterns."""

import dataclasses
import functools
import itertools
import logging
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from gptmesh import storage
from gptmesh.data import compression
from gptmesh.data.archives import is_archive, read_archive
from gptmesh.data.text_files import OnProgress, open_input, read_blocks, read_json_lines
from gptmesh.errors import InputError

Inputs = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

JSON_LINES = (".jsonl", ".ndjson", ".jsonlines")
_TAKEN_FROM_FOLDERS = (".txt", ".text", ".md", *JSON_LINES, ".parquet", ".tar", ".tgz")

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Document:
    origin: str  # The file, and the line if it holds many documents.
    blocks: Callable[[], Iterable[str]]  # Reads the text anew. It may be too large to hold.
    prompt: str = ""  # Stands before the text, and is not trained on.

    def whole(self) -> Iterator[str]:
        return itertools.chain([self.prompt], self.blocks())


def read_documents(inputs: Inputs, text_key: str = "text") -> Iterator[str]:
    """Each document that is not empty. A prompt and its completion come as one text."""
    return ("".join(found.whole()) for found in documents_in(find_text_files(inputs), text_key))


def find_text_files(inputs: Inputs) -> list[str]:
    """The files that `inputs` name, each once: in the order given, and by name within each."""
    names = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    if not names:
        raise InputError("no input was given. Name a text file, a folder or a pattern.")
    files: dict[str, str] = {}
    for name in names:
        matches = storage.glob(os.path.expanduser(name))
        if not matches:
            raise InputError(f"{name}: no file has this name or matches it. Check the path.")
        for match in matches:
            for path in _text_files_under(match) if storage.is_dir(match) else [match]:
                files.setdefault(_identity(path), path)
    return list(files.values())


def documents_in(
    files: Sequence[str], text_key: str, on_progress: OnProgress | None = None
) -> Iterator[Document]:
    """The documents that are not empty. It is an error if there is none."""
    documents = (found for path in files for found in _in_file(path, text_key, on_progress))
    first = next(documents, None)
    if first is None:
        raise InputError(
            f"{files[0]}: found 0 documents with text in {len(files):,} file(s). "
            "Give files that are not empty."
        )
    return itertools.chain([first], documents)


def format_suffix(path: str) -> str:
    """The suffix that tells the format: ".jsonl" for "a.JSONL.gz"."""
    stem, suffix = posixpath.splitext(path.lower())
    return posixpath.splitext(stem)[1] if suffix in compression.SUFFIXES else suffix


def _identity(path: str) -> str:
    """The same for every name and link that leads to one file or folder."""
    return path if storage.is_remote(path) else os.path.realpath(path)


def _text_files_under(folder: str) -> list[str]:
    taken: list[str] = []
    others: list[str] = []
    for path in _walk(folder, set()):
        # A plain .json file in a folder is usually a description; a compressed one is data.
        packed_json = format_suffix(path) == ".json" and not path.lower().endswith(".json")
        (taken if packed_json or format_suffix(path) in _TAKEN_FROM_FOLDERS else others).append(
            path
        )
    fix = "Name other files by a pattern, such as " + storage.join(folder, "*")
    if not taken:
        raise InputError(
            f"{folder}: holds 0 text files ({', '.join(_TAKEN_FROM_FOLDERS)}) and "
            f"{len(others):,} others. {fix}"
        )
    if others:
        _log.warning("left out %d file(s) by suffix, such as %s. %s", len(others), others[0], fix)
    return taken


def _walk(folder: str, visited: set[str]) -> Iterator[str]:
    if _identity(folder) in visited:
        return
    visited.add(_identity(folder))
    try:
        names = storage.list_dir(folder)
    except OSError as error:
        raise InputError(f"{folder}: cannot be listed ({error.strerror}). Check it.") from None
    for name in names:
        if not name.startswith(".") and name != "__MACOSX":
            path = storage.join(folder, name)
            yield from _walk(path, visited) if storage.is_dir(path) else [path]


def _in_file(path: str, text_key: str, on_progress: OnProgress | None) -> Iterator[Document]:
    suffix = format_suffix(path)
    if suffix in (*JSON_LINES, ".json"):
        for number, fields in read_json_lines(path, on_progress):
            yield from _in_fields(fields, text_key, f"{path}, line {number}")
    elif suffix == ".parquet":
        for number, fields in enumerate(_parquet_rows(path, text_key, on_progress), 1):
            yield from _in_fields(fields, text_key, f"{path}, row {number}")
    elif is_archive(path):
        for origin, text in read_archive(path, on_progress):
            yield Document(origin, [text].copy)
    elif any(read_blocks(path)):
        yield Document(path, functools.partial(read_blocks, path, on_progress))


def _in_fields(fields: dict[str, Any], text_key: str, origin: str) -> Iterator[Document]:
    if text_key == "text" and "prompt" in fields and "completion" in fields:
        prompt, text = _string(fields, "prompt", origin), _string(fields, "completion", origin)
    else:
        prompt, text = "", _string(fields, text_key, origin)
    if prompt or text:
        yield Document(origin, lambda: [text], prompt)


def _string(fields: dict[str, Any], key: str, origin: str) -> str:
    if key not in fields:
        present = ", ".join(repr(name[:40]) for name in itertools.islice(fields, 10)) or "none"
        raise InputError(
            f'{origin}: has no field "{key}" (its fields: {present}). '
            "Name the field that holds the text with --text-key."
        )
    value = fields[key]
    if not isinstance(value, str):
        kind = "null" if value is None else f"of type {type(value).__name__}"
        raise InputError(f'{origin}: "{key}" is {kind}. Make it a string, or remove the entry.')
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f'{origin}: "{key}" holds half a character, {value[error.start]!r}. Remove it.'
        ) from None
    return value


def _parquet_rows(
    path: str, text_key: str, on_progress: OnProgress | None
) -> Iterator[dict[str, Any]]:
    import pyarrow  # Slow to load, so only for the files that need it.
    import pyarrow.parquet

    with open_input(path) as file:
        try:
            table = pyarrow.parquet.ParquetFile(
                file, page_checksum_verification=True, pre_buffer=False, buffer_size=1 << 20
            )
            names, n_unpacked, size = table.schema_arrow.names, 0, storage.size(path)
            for group in map(table.metadata.row_group, range(table.num_row_groups)):
                compression.require_plausible_expansion(group.total_byte_size, size, path)
            # With none of these, all are read, so that the message can list them.
            wanted = [name for name in names if name in (text_key, "prompt", "completion")]
            # Few rows at a time, since each may be a copy of one long value.
            for batch in table.iter_batches(
                batch_size=8, columns=wanted or names, use_threads=False
            ):
                n_unpacked += batch.nbytes
                compression.require_plausible_expansion(n_unpacked, size, path)
                if on_progress:
                    on_progress(path, file.tell())
                yield from batch.to_pylist()
        except (pyarrow.ArrowException, UnicodeDecodeError) as error:
            raise InputError(f"{path}: not valid Parquet ({error}). Get a whole copy.") from None
