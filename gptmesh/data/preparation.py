"""Turns raw text into a prepared folder: records, the tokenizer and, last, `dataset.json`."""

import contextlib
import hashlib
import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

from tqdm import tqdm

from gptmesh import storage
from gptmesh.config import read_json_object
from gptmesh.data.documents import Inputs, documents_in, find_text_files
from gptmesh.data.encoding import encode_documents
from gptmesh.data.holdout import hold_out
from gptmesh.data.manifest import (
    INDEXES,
    MANIFEST,
    RECORD_FILE_NAME,
    TOKENIZER,
    UNFINISHED,
    Manifest,
    Part,
    is_unfinished,
    parse_manifest,
    require_not_unfinished,
)
from gptmesh.data.part_writer import PartWriter
from gptmesh.data.text_files import OnProgress, open_input
from gptmesh.data.tokenizer import Tokenizer
from gptmesh.data.tokenizer_builders import chars_tokenizer
from gptmesh.data.tokenizer_loading import load_tokenizer
from gptmesh.errors import InputError, RunError

RECORD_TOKENS = 2049  # What GPT-Neo's trainer expects at its usual context of 2,048.

_log = logging.getLogger(__name__)


def prepare(
    inputs: Inputs,
    output: str | os.PathLike[str],
    tokenizer: str | Tokenizer,
    eval_fraction: float = 0.0,
    *,
    text_key: str = "text",
    record_tokens: int = RECORD_TOKENS,
) -> Manifest:
    """Fills the new or empty folder `output`. After an error it is as it was before.

    `tokenizer` may be "chars", or anything that `load_tokenizer` takes. `eval_fraction` is a
    share of the documents, or of a lone document's characters.
    """
    folder = os.fspath(output)
    if not 0 <= eval_fraction < 1:
        raise InputError(f"the eval fraction is {eval_fraction}. Make it 0 or more, and below 1.")
    if record_tokens < 1:
        raise InputError(f"a record cannot hold {record_tokens} tokens. Make it 1 or more.")
    require_not_unfinished(folder)
    storage.require_empty(folder)
    files = find_text_files(inputs)
    source = _describe_source(files, eval_fraction, text_key)
    chosen = _choose_tokenizer(tokenizer, files, text_key)
    source |= {"tokenizer": chosen.fingerprint, "chars": tokenizer == "chars"}
    with _filling(folder):
        parts = _write_records(files, folder, chosen, eval_fraction, text_key, record_tokens)
        chosen.save(storage.join(folder, TOKENIZER))
        manifest = Manifest(chosen.n_vocab, chosen.eos_id, *parts, source)
        manifest.write(folder)
    return manifest


def prepare_once(
    inputs: Inputs,
    folder: str | os.PathLike[str],
    tokenizer: str | Tokenizer,
    eval_fraction: float = 0.0,
    *,
    text_key: str = "text",
    replace: bool = False,
) -> Manifest:
    """`prepare`, unless `folder` was already made from the same content with the same settings.

    It clears away an attempt that was killed, so only one process at a time may call it.
    With `replace`, it also clears away what was made from anything else.
    """
    folder = os.fspath(folder)
    path = storage.join(folder, MANIFEST)
    if not storage.exists(path):
        if is_unfinished(folder):
            _remove_own_files(folder)
        return prepare(inputs, folder, tokenizer, eval_fraction, text_key=text_key)
    manifest = parse_manifest(read_json_object(path), path)
    files = find_text_files(inputs)
    wanted = _describe_source(files, eval_fraction, text_key)
    if tokenizer != "chars":
        wanted["tokenizer"] = _choose_tokenizer(tokenizer, files, text_key).fingerprint
    elif not manifest.source.get("chars"):
        wanted["tokenizer"] = "chars"
    if changed := [key for key, value in wanted.items() if manifest.source.get(key) != value]:
        if replace:
            storage.write_bytes(storage.join(folder, UNFINISHED), b"")
            storage.remove(path)
            return prepare_once(inputs, folder, tokenizer, eval_fraction, text_key=text_key)
        raise InputError(
            f"{folder}: was prepared with a different {' and '.join(changed).replace('_', ' ')}. "
            "Give the same data and settings to go on. For other data, start afresh with --new, "
            "or fine-tune this run with init_from."
        )
    return manifest


def _describe_source(files: Sequence[str], eval_fraction: float, text_key: str) -> dict[str, Any]:
    content = hashlib.sha256()
    for path in files:
        digest = hashlib.sha256()
        with open_input(path) as file:
            while block := file.read(1 << 20):
                digest.update(block)
        content.update(digest.digest())
    return {"text": content.hexdigest(), "eval_fraction": eval_fraction, "text_key": text_key}


def _choose_tokenizer(tokenizer: str | Tokenizer, files: Sequence[str], text_key: str) -> Tokenizer:
    if isinstance(tokenizer, Tokenizer):
        return tokenizer
    if tokenizer != "chars":
        return load_tokenizer(tokenizer)
    with _progress_bar(files, "characters") as on_progress:
        documents = documents_in(files, text_key, on_progress)
        return chars_tokenizer(block for document in documents for block in document.whole())


def _write_records(
    files: Sequence[str],
    folder: str,
    tokenizer: Tokenizer,
    eval_fraction: float,
    text_key: str,
    record_tokens: int,
) -> tuple[Part, Part]:
    writers = {
        part: PartWriter(folder, part, tokenizer.eos_id, record_tokens)
        for part in ("train", "eval")
    }
    try:
        with _progress_bar(files, "encoding") as on_progress:
            documents = hold_out(documents_in(files, text_key, on_progress), eval_fraction)
            for part, starts_document, tokens in encode_documents(documents, tokenizer):
                if starts_document:
                    writers[part].start_document()
                writers[part].add(tokens)
        train, validation = writers["train"].finish(), writers["eval"].finish()
    finally:
        for writer in writers.values():
            writer.abandon()
    if not train.n_tokens or (eval_fraction and not validation.n_tokens):
        raise InputError(
            f"{files[0]}: gives {train.n_tokens:,} training and {validation.n_tokens:,} "
            "validation tokens. Give more text."
        )
    share = validation.n_tokens / (train.n_tokens + validation.n_tokens)
    if not eval_fraction / 2 <= share <= eval_fraction * 2:
        _log.warning(
            f"{share:.1%} of the tokens are held out, not {eval_fraction:.1%}, because documents "
            "are held out whole. Join the text into one file to hold out its tail."
        )
    return train, validation


@contextlib.contextmanager
def _progress_bar(files: Sequence[str], label: str) -> Iterator[OnProgress]:
    """Counts the files' stored bytes, and shows on a terminal only."""
    *starts, total = itertools.accumulate(map(storage.size, files), initial=0)
    start_of = dict(zip(files, starts, strict=True))
    with tqdm(desc=label, total=total, unit="B", unit_scale=True, disable=None, leave=False) as bar:
        yield lambda path, position: bar.update(start_of[path] + position - bar.n)


@contextlib.contextmanager
def _filling(folder: str) -> Iterator[None]:
    """Flags the folder as unfinished meanwhile, and takes everything back after an error."""
    existed, flag = storage.exists(folder), storage.join(folder, UNFINISHED)
    try:
        storage.make_dirs(folder)
        storage.open_binary(flag, "wb").close()
    except OSError as error:
        raise InputError(
            f"{folder}: cannot be written ({error.strerror}). Choose another folder."
        ) from None
    try:
        yield
    except BaseException as error:
        with contextlib.suppress(OSError):
            _remove_own_files(folder)
            if not existed and not storage.list_dir(folder):
                storage.remove(folder)
        if isinstance(error, OSError):
            raise RunError(
                f"{folder}: writing failed ({error.strerror}). Make room, or choose another folder."
            ) from None
        raise
    storage.remove(flag)


def _remove_own_files(folder: str) -> None:
    for name in storage.list_dir(folder):
        # The prefixes also catch a file that was being written when the process died.
        if RECORD_FILE_NAME.fullmatch(name) or name.startswith((TOKENIZER, MANIFEST)):
            storage.remove(storage.join(folder, name))
    storage.remove(storage.join(folder, INDEXES))
    storage.remove(storage.join(folder, UNFINISHED))
