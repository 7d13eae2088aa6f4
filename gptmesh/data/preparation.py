"""Turns raw text into a prepared folder: records, the tokenizer and, last, `dataset.json`."""

import contextlib
import hashlib
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any, cast

from tqdm import tqdm

from gptmesh import ownership, storage
from gptmesh.config import read_json_object
from gptmesh.data.encoding import ExampleEncoder, encode_documents, template_digest
from gptmesh.data.holdout import hold_out
from gptmesh.data.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    TOKENIZER,
    UNFINISHED,
    Manifest,
    Part,
    is_unfinished,
    parse_manifest,
    require_not_unfinished,
)
from gptmesh.data.part_writer import PartWriter
from gptmesh.data.readers.conversations import Conversation
from gptmesh.data.readers.data_files import find_text_files, texts_in
from gptmesh.data.readers.documents import Document, Entry, documents_in
from gptmesh.data.readers.inputs import Inputs, TextFiles, files_of_version_1
from gptmesh.errors import InputError, RunError
from gptmesh.publishing import require_empty
from gptmesh.text_files import OnProgress, open_input
from gptmesh.tokenizer.builders import chars_tokenizer
from gptmesh.tokenizer.loading import load_tokenizer
from gptmesh.tokenizer.new_tokens import with_new_tokens
from gptmesh.tokenizer.tokenizer import Tokenizer

RECORD_TOKENS = 2049  # What GPT-Neo's trainer expects at its usual context of 2,048.


def prepare(
    inputs: Inputs,
    output: str | os.PathLike[str],
    tokenizer: str | Tokenizer,
    eval_fraction: float = 0.0,
    *,
    text_key: str = "text",
    record_tokens: int = RECORD_TOKENS,
    fraction_is_fallback: bool = False,
    chat_template: str | None = None,
    preferred_shape: str = "text",
    to_score: bool = False,
    new_tokens: Sequence[str] = (),
) -> Manifest:
    """Fills the new or empty folder `output`. After an error it is as it was before.

    `tokenizer` may be "chars", or anything that `load_tokenizer` takes. `eval_fraction` is a
    share of the documents, or of a lone document's characters. Beside a validation split it is an
    error, unless `fraction_is_fallback`. `chat_template` is a template's text. With `to_score`, a
    data set's folder gives a held-out split, not its training split.
    """
    folder = os.fspath(output)
    if not 0 <= eval_fraction < 1:
        raise InputError(f"the eval fraction is {eval_fraction}. Make it 0 or more, and below 1.")
    if record_tokens < 1:
        raise InputError(f"a record cannot hold {record_tokens} tokens. Make it 1 or more.")
    require_not_unfinished(folder)
    require_empty(folder)
    files = find_text_files(inputs, text_key, to_score)
    if files.validation and eval_fraction and not fraction_is_fallback:
        raise InputError(
            f"{files.validation[0]}: is the validation split, so --eval-fraction has no effect. "
            "Drop it, or name the training files alone."
        )
    source = _describe_source(files, eval_fraction, text_key)
    chosen = _choose_tokenizer(
        tokenizer, files, text_key, chat_template, preferred_shape, new_tokens
    )
    source |= {"tokenizer": chosen.fingerprint, "chars": tokenizer == "chars"}
    source |= {} if preferred_shape == "text" else {"preferred_shape": preferred_shape}
    with _filling(folder), _progress_bar(files, "encoding") as on_progress:
        entries = _divide(files, eval_fraction, text_key, on_progress, preferred_shape)
        first = next(entries)
        entries, shape = itertools.chain([first], entries), first[1].shape
        with _part_writers(folder, chosen, record_tokens) as writers:
            if shape == Document.shape:
                _write_text(cast(Iterator[tuple[str, Document]], entries), writers, chosen)
            else:
                source |= _write_examples(entries, writers, chosen, files)
            parts = writers["train"].finish(), writers["eval"].finish()
        if shape == Document.shape:
            _check_text_parts(*parts, files, eval_fraction)
        chosen.save(storage.join(folder, TOKENIZER))
        manifest = Manifest(
            chosen.n_vocab, chosen.eos_id, *parts, source, chosen.bos_id, shape=shape
        )
        manifest.write(folder)
    files.log_notes()
    return manifest


def prepare_once(
    inputs: Inputs,
    folder: str | os.PathLike[str],
    tokenizer: str | Tokenizer,
    eval_fraction: float = 0.0,
    *,
    text_key: str = "text",
    replace: bool = False,
    chat_template: str | None = None,
    preferred_shape: str = "text",
    to_score: bool = False,
    new_tokens: Sequence[str] = (),
) -> Manifest:
    """`prepare`, unless `folder` was already made from the same content with the same settings.

    It clears away an attempt that was killed, so only one process at a time may call it.
    With `replace`, it also clears away what was made from anything else, or by older rules.
    Without, a run goes on with the tokens that it has, by whatever rules they were made.
    """
    folder = os.fspath(folder)
    path = storage.join(folder, MANIFEST)

    def prepare_anew() -> Manifest:
        if is_unfinished(folder):
            ownership.remove_within(folder, ownership.PREPARED)
        return prepare(
            inputs,
            folder,
            tokenizer,
            eval_fraction,
            text_key=text_key,
            fraction_is_fallback=True,
            chat_template=chat_template,
            preferred_shape=preferred_shape,
            to_score=to_score,
            new_tokens=new_tokens,
        )

    if not storage.exists(path):
        return prepare_anew()
    manifest = parse_manifest(read_json_object(path), path)
    is_outdated = manifest.format_version < FORMAT_VERSION
    files = (
        TextFiles(files_of_version_1(inputs))
        if is_outdated and not replace
        else find_text_files(inputs, text_key, to_score)
    )
    wanted = _describe_source(files, eval_fraction, text_key)
    wanted["preferred_shape"] = None if preferred_shape == "text" else preferred_shape
    has_template = "chat_template" in manifest.source
    if tokenizer != "chars" or has_template:
        chosen = _choose_tokenizer(
            tokenizer, files, text_key, chat_template, preferred_shape, new_tokens
        )
        wanted["tokenizer"] = chosen.fingerprint
        wanted["chat_template"] = template_digest(chosen) if has_template else None
        is_outdated |= chosen.bos_id != manifest.bos_id
    elif not manifest.source.get("chars"):
        wanted["tokenizer"] = "chars"
    changed = [key for key, value in wanted.items() if manifest.source.get(key) != value]
    if replace and (changed or is_outdated):
        discard_prepared(folder)
        return prepare_anew()
    if changed:
        raise InputError(
            f"{folder}: was prepared with a different {' and '.join(changed).replace('_', ' ')}. "
            "Give the same data and settings to go on. For other data, start afresh with --new, "
            "or fine-tune this run with init_from."
        )
    return manifest


def discard_prepared(folder: str) -> None:
    """Marked as unfinished meanwhile, so that what a kill leaves is cleared the next time."""
    if storage.exists(storage.join(folder, MANIFEST)):
        ownership.replace(storage.join(folder, UNFINISHED), b"", ownership.EMPTY)
    if ownership.is_own(storage.join(folder, UNFINISHED), ownership.EMPTY):
        ownership.remove_within(folder, ownership.PREPARED)


def _describe_source(files: TextFiles, eval_fraction: float, text_key: str) -> dict[str, Any]:
    content = hashlib.sha256()
    for number, path in enumerate(files.text + files.validation):
        digest = hashlib.sha256(b"validation" if number >= len(files.text) else b"")
        with open_input(path) as file:
            while block := file.read(1 << 20):
                digest.update(block)
        content.update(digest.digest())
    return {"text": content.hexdigest(), "eval_fraction": eval_fraction, "text_key": text_key}


def _choose_tokenizer(
    tokenizer: str | Tokenizer,
    files: TextFiles,
    text_key: str,
    chat_template: str | None,
    preferred_shape: str,
    new_tokens: Sequence[str],
) -> Tokenizer:
    if tokenizer == "chars":
        with _progress_bar(files, "characters") as on_progress:
            both = TextFiles(files.text + files.validation)
            texts = texts_in(both, text_key, on_progress, preferred_shape)
            blocks = itertools.chain.from_iterable(texts)
            tokenizer = chars_tokenizer(itertools.chain(chat_template or "", blocks))
    elif not isinstance(tokenizer, Tokenizer):
        tokenizer = load_tokenizer(tokenizer)
    return with_new_tokens(tokenizer, chat_template, new_tokens)


def _divide(
    files: TextFiles, eval_fraction: float, text_key: str, on_progress: OnProgress, preferred: str
) -> Iterator[tuple[str, Entry]]:
    """Pairs each document with "train" or "eval"."""

    def read(paths: list[str], like: Entry | None = None) -> Iterator[Entry]:
        return documents_in(paths, text_key, on_progress, files.notes.append, preferred, like)

    entry = None
    for part, entry in hold_out(read(files.text), 0 if files.validation else eval_fraction):
        yield part, entry
    if files.validation:
        yield from zip(itertools.repeat("eval"), read(files.validation, like=entry))


@contextlib.contextmanager
def _part_writers(
    folder: str, tokenizer: Tokenizer, record_tokens: int
) -> Iterator[dict[str, PartWriter]]:
    writers = {
        part: PartWriter(folder, part, tokenizer.eos_id, tokenizer.bos_id, record_tokens)
        for part in ("train", "eval")
    }
    try:
        yield writers
    finally:
        for writer in writers.values():
            writer.abandon()


def _write_text(
    documents: Iterator[tuple[str, Document]], writers: dict[str, PartWriter], tokenizer: Tokenizer
) -> None:
    for part, starts_document, tokens in encode_documents(documents, tokenizer):
        if starts_document:
            writers[part].start_document()
        writers[part].add(tokens)


def _write_examples(
    examples: Iterator[tuple[str, Any]],
    writers: dict[str, PartWriter],
    tokenizer: Tokenizer,
    files: TextFiles,
) -> dict[str, Any]:
    """Gives what the manifest's `source` says of them."""
    encode, dropped, silent, n_trained = ExampleEncoder(tokenizer), [], [], 0
    for part, example in examples:
        if records := encode(example):
            try:
                writers[part].add_example(records)
            except InputError as error:
                raise InputError(f"{example.origin}: {error}") from None
            n_trained += part == "train"
            if isinstance(example, Conversation) and example.trains_an_empty_answer:
                silent.append(example.origin)
        else:
            dropped.append(example.origin)
    if not n_trained:
        raise InputError(
            f"{dropped[0]}: has no answer to train on, nor has any other training row. Give "
            'conversations with a turn whose "role" is "assistant".'
        )
    if dropped:
        files.notes.append(
            f"dropped {len(dropped):,} example(s) with no answer to train on, such as {dropped[0]}."
        )
    if silent:
        files.notes.append(
            f"{len(silent):,} conversation(s) have an empty answer, such as {silent[0]}. They "
            "teach the model to say nothing, so fill or remove them unless that is meant."
        )
    template = {"chat_template": template_digest(tokenizer)} if encode.used_template else {}
    return {"n_dropped": len(dropped), **template}


def _check_text_parts(
    train: Part, validation: Part, files: TextFiles, eval_fraction: float
) -> None:
    if not train.n_tokens or (eval_fraction and not validation.n_tokens):
        raise InputError(
            f"{files.text[0]}: gives {train.n_tokens:,} training and {validation.n_tokens:,} "
            "validation tokens. Give more text."
        )
    share = validation.n_tokens / (train.n_tokens + validation.n_tokens)
    if not files.validation and not eval_fraction / 2 <= share <= eval_fraction * 2:
        files.notes.append(
            f"{share:.1%} of the tokens are held out, not {eval_fraction:.1%}, because documents "
            "are held out whole. Join the text into one file to hold out its tail."
        )


@contextlib.contextmanager
def _progress_bar(files: TextFiles, label: str) -> Iterator[OnProgress]:
    """Counts the files' stored bytes, and shows on a terminal only."""
    paths = files.text + files.validation
    *starts, total = itertools.accumulate(map(storage.size, paths), initial=0)
    start_of = dict(zip(paths, starts, strict=True))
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
            (ownership.remove_within if existed else ownership.remove)(folder, ownership.PREPARED)
        if isinstance(error, OSError):
            raise RunError(
                f"{folder}: writing failed ({error.strerror}). Make room, or choose another folder."
            ) from None
        raise
    ownership.remove(flag, ownership.EMPTY)
