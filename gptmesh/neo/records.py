"""Writes TFRecords as GPT-Neo's `create_tfrecords.py` does, so that either trainer reads them."""

import contextlib
import dataclasses
import functools
import glob
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from tqdm import tqdm

from gptmesh import compression, ownership, storage
from gptmesh.data.encoding import encode_documents
from gptmesh.data.example import Tokens
from gptmesh.data.readers.data_files import DataFiles
from gptmesh.data.readers.documents import Document, Entry
from gptmesh.data.readers.inputs import TextFiles
from gptmesh.data.readers.layout import Reading
from gptmesh.data.records import encode_record
from gptmesh.errors import InputError
from gptmesh.publishing import new_draft
from gptmesh.tokenizer.tokenizer import Tokenizer

INPUT_SUFFIXES = (".txt", ".jsonl", ".parquet", ".tar", ".tgz", *compression.SUFFIXES)


@dataclasses.dataclass(frozen=True)
class RecordOptions:
    name: str
    records_per_file: int
    minimum_size: int  # Documents of fewer tokens are left out.
    chunk_size: int | None  # A record holds one token more. None makes each document a record.
    separator: Sequence[int]  # Follows each document, in chunks.
    fix_text: bool


@dataclasses.dataclass
class Counts:
    documents: int = 0
    short_documents: int = 0
    records: int = 0
    tokens: int = 0
    spare_tokens: int = 0  # Those after the last whole chunk.
    files: int = 0


def files_in(folder: str, suffixes: tuple[str, ...]) -> list[str]:
    """Those directly in the folder, as GPT-Neo's scripts take them."""
    if not storage.is_dir(folder):
        raise InputError(f"{folder}: no such folder. Name the folder that holds the text.")
    names = [name for name in storage.list_dir(folder) if not name.startswith(".")]
    paths = [storage.join(folder, name) for name in names if name.lower().endswith(suffixes)]
    files = [path for path in paths if not storage.is_dir(path)]
    if not files:
        raise InputError(
            f"{folder}: none of its {len(names):,} files ends in {', '.join(suffixes)}. "
            "Name the folder that holds the text."
        )
    return files


def records_pattern(folder: str, name: str) -> str:
    """Matches the files of this name, and not those of `name_val` beside them."""
    if storage.is_remote(folder):
        return storage.join(folder, f"{name}_[0-9]*.tfrecords")
    return glob.escape(os.path.join(os.path.abspath(folder), name)) + "_[0-9]*.tfrecords"


def write_records(
    files: Sequence[str], folder: str, tokenizer: Tokenizer, options: RecordOptions
) -> Counts:
    """Adds `NAME_<number>_<records>.tfrecords` to the folder. A failure adds nothing."""
    for name in storage.list_dir(folder):
        # Either name's pattern may match the other's files, as `wiki`'s does `wiki_2023`'s.
        theirs = re.sub(r"_\d+_\d+\.tfrecords$", "", name)
        ours_matches = re.fullmatch(rf"{re.escape(options.name)}_\d.*\.tfrecords", name)
        if ours_matches or (theirs != name and re.match(rf"{re.escape(theirs)}_\d", options.name)):
            raise InputError(f"{folder}: already holds {name}. Choose another --name or folder.")
    for token in options.separator:
        if token >= tokenizer.n_vocab:
            raise InputError(
                f"--separator holds {token}, but the tokenizer has {tokenizer.n_vocab:,} ids. "
                f"Leave it out to use end-of-text, {tokenizer.eos_id}."
            )
    counts = Counts()
    data = DataFiles(TextFiles(list(files)), Reading())
    found = map(_text_only, data.entries())
    documents = _long_enough(
        map(_fixed, found) if options.fix_text else found, tokenizer, options.minimum_size, counts
    )
    if options.chunk_size is None:
        records: Iterator[Tokens] = (np.concatenate(list(pieces)) for pieces in documents)
    else:
        separator = [np.array(options.separator, np.int32)]
        stream = (piece for pieces in documents for piece in itertools.chain(pieces, separator))
        records = _chunks(stream, options.chunk_size + 1, counts)
    with tqdm(records, "encoding", unit=" records", disable=None, leave=False) as progress:
        _write_files(iter(progress), folder, options, counts)
    if not counts.records:
        needs = f", and a record takes {options.chunk_size + 1:,}" if options.chunk_size else ""
        raise InputError(
            f"{files[0]}: gives no record. {counts.short_documents:,} documents are under "
            f"--minimum_size ({options.minimum_size:,} tokens); the other {counts.documents:,} "
            f"have {counts.spare_tokens:,} tokens{needs}. Give more text, or lower the sizes."
        )
    data.log_notes()
    return counts


def _text_only(entry: Entry) -> Document:
    if entry.shape not in ("text", "completions"):
        raise InputError(
            f"{entry.origin}: GPT-Neo's records cannot hold {entry.shape}. Use `gptmesh prepare`."
        )
    return Document(entry.origin, entry.whole)


def _fixed(document: Document) -> Document:
    import ftfy

    fix = functools.partial(ftfy.fix_text, normalization="NFKC")
    return Document(document.origin, lambda: [fix("".join(document.whole()))])


def _long_enough(
    documents: Iterable[Document], tokenizer: Tokenizer, minimum: int, counts: Counts
) -> Iterator[Iterator[Tokens]]:
    """Each document's tokens in pieces, so that a long one is never held whole."""
    numbered = ((str(number), document) for number, document in enumerate(documents))
    for _, encoded in itertools.groupby(
        encode_documents(numbered, tokenizer, Reading()), lambda x: x.part
    ):
        pieces, first, size = (piece.tokens for piece in encoded), [], 0
        for piece in pieces:
            first.append(piece)
            size += len(piece)
            if size >= max(1, minimum):
                counts.documents += 1
                yield itertools.chain(first, pieces)
                break
        else:
            counts.short_documents += 1


def _chunks(stream: Iterable[Tokens], length: int, counts: Counts) -> Iterator[Tokens]:
    held: list[Tokens] = []
    for piece in stream:
        held.append(piece)
        counts.spare_tokens += len(piece)
        if counts.spare_tokens >= length:
            tokens = np.concatenate(held)
            counts.spare_tokens %= length
            whole, rest = np.split(tokens, [len(tokens) - counts.spare_tokens])
            held = [rest]
            yield from whole.reshape(-1, length)


def _write_files(
    records: Iterator[Tokens], folder: str, options: RecordOptions, counts: Counts
) -> None:
    """The files get their names only at the end, so a killed run leaves none that is read."""
    names: dict[str, str] = {}
    try:
        for number, first in enumerate(records):
            storage.make_dirs(folder)
            draft, before = new_draft(folder, f"{options.name}_{number}"), counts.records
            names[draft] = ""
            rest = itertools.islice(records, options.records_per_file - 1)
            with storage.open_binary(draft, "wb") as file:
                for record in itertools.chain([first], rest):
                    file.write(encode_record(record))
                    counts.records += 1
                    counts.tokens += len(record)
                storage.sync(file)
            # GPT-Neo's trainer reads the number of records from the name.
            names[draft] = f"{options.name}_{number}_{counts.records - before}.tfrecords"
    except BaseException:
        with contextlib.suppress(OSError):  # The first error is the one to report.
            for draft in names:
                ownership.remove(draft, ownership.FILE)
        raise
    for draft, name in names.items():
        ownership.move(draft, storage.join(folder, name))
    counts.files = len(names)
