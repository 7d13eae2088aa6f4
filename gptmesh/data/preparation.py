"""Turns raw text into a prepared folder: records, the tokenizer and, last, `dataset.json`."""

import collections
import contextlib
import dataclasses
import itertools
import math
import os
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from tqdm import tqdm

from gptmesh import ownership, storage
from gptmesh.config import read_json_object
from gptmesh.config.keys.data import READING_KEYS
from gptmesh.data.encoding import encode_documents, encode_examples, template_digest, trained_turns
from gptmesh.data.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    TOKENIZER,
    UNFINISHED,
    Manifest,
    Part,
    parse_manifest,
    require_not_unfinished,
)
from gptmesh.data.part_writer import PartWriter
from gptmesh.data.readers.documents import Data, DataFiles, Document, Entry
from gptmesh.data.readers.examples import Example
from gptmesh.data.readers.inputs import TextFiles, files_of_version_1
from gptmesh.data.readers.layout import Reading
from gptmesh.errors import InputError, RunError, option
from gptmesh.publishing import require_empty
from gptmesh.tokenizer.builders import chars_tokenizer
from gptmesh.tokenizer.chat import with_chat_template
from gptmesh.tokenizer.loading import load_tokenizer
from gptmesh.tokenizer.new_tokens import missing_markers, with_new_tokens
from gptmesh.tokenizer.tokenizer import Tokenizer

_LONG_TEXT = 4096  # Characters.
_DROPPED = "dropped {} example(s) with no answer to train on, or two equal ones, such as {}."


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All that decides the tokens, beside the data and the tokenizer."""

    reading: Reading = dataclasses.field(default_factory=Reading)
    chat_template: str | None = None  # A template's text.
    adds_tokens: bool = True  # Whether the tokenizer gains the tokens and markers that it lacks.
    to_score: bool = False  # A data set's folder gives a held-out split, not its training split.


def prepare(
    inputs: Data,
    output: str | os.PathLike[str],
    tokenizer: str | Tokenizer,
    eval_fraction: float = 0.0,
    recipe: Recipe = Recipe(),
    *,
    fraction_is_fallback: bool = False,
) -> Manifest:
    """Fills the new or empty folder `output`. After an error it is as it was before.

    `tokenizer` may be "chars", or anything that `load_tokenizer` takes. Beside a validation split,
    `eval_fraction` is an error, unless `fraction_is_fallback`.
    """
    folder = os.fspath(output)
    if not 0 <= eval_fraction < 1:
        raise InputError(f"the eval fraction is {eval_fraction}. Make it 0 or more, and below 1.")
    require_not_unfinished(folder)
    require_empty(folder)
    files, chosen = _open(inputs, tokenizer, recipe)
    if files.validation and eval_fraction and not fraction_is_fallback:
        raise InputError(
            f"{files.validation[0]}: is the validation split, so {option('eval_fraction')} has no "
            "effect. Drop it, or name the training files alone."
        )
    source = _describe_source(files, chosen, eval_fraction) | {"chars": tokenizer == "chars"}
    eos_id, bos_id = chosen.eos_id, chosen.bos_id
    with _filling(folder), _progress_bar(files, "encoding"), contextlib.ExitStack() as stack:
        writers = {
            part: stack.enter_context(contextlib.closing(PartWriter(folder, part, eos_id, bos_id)))
            for part in ("train", "eval")
        }
        entries: Iterator[tuple[str, Any]] = divide(files, eval_fraction)
        first = next(entries)
        entries, shape = itertools.chain([first], entries), first[1].shape
        if shape == Document.shape:
            for part, starts, tokens in encode_documents(entries, chosen, files.reading):
                if starts:
                    writers[part].start_document()
                writers[part].add(tokens)
        else:
            source |= _write_examples(entries, writers, chosen, files)
        parts = writers["train"].finish(), writers["eval"].finish()
        if shape == Document.shape:
            _check_text_parts(*parts, files, eval_fraction)
        chosen.save(storage.join(folder, TOKENIZER))
        manifest = Manifest(chosen.n_vocab, eos_id, *parts, source, bos_id, shape=shape)
        manifest.write(folder)
    files.log_notes()
    return manifest


def prepare_once(
    inputs: Data,
    folder: str | os.PathLike[str],
    tokenizer: str | Tokenizer,
    eval_fraction: float = 0.0,
    recipe: Recipe = Recipe(),
    *,
    replace: bool = False,
) -> Manifest:
    """`prepare`, unless `folder` was already made from the same content with the same settings.

    It clears away an attempt that was killed, so only one process at a time may call it.
    With `replace`, it also clears away what was made from anything else, or by older rules.
    Without, a run goes on with the tokens that it has, by whatever rules they were made.
    """
    folder = os.fspath(folder)
    if storage.exists(path := storage.join(folder, MANIFEST)):
        manifest = parse_manifest(read_json_object(path), path)
        is_outdated, made_from = manifest.format_version < FORMAT_VERSION, manifest.source
        if manifest.format_version == 1 and not replace and not isinstance(inputs, TextFiles):
            inputs = files_of_version_1(inputs)
        files, chosen = _open(inputs, tokenizer, recipe)
        wanted = _describe_source(files, chosen, eval_fraction)
        if "chat_template" in made_from:
            wanted["chat_template"] = template_digest(chosen)
        if is_outdated:  # Older formats recorded fewer settings, under other names.
            wanted["text_key"] = files.reading.columns.get("text", "text")
            wanted |= {"preferred_shape": "preferences"} if files.reading.wants_pairs else {}
            wanted = {key: value for key, value in wanted.items() if key in made_from}
        changed = [key for key, value in wanted.items() if made_from.get(key) != value]
        if changed and not replace:
            what = " and ".join(changed).replace("_", " ")
            raise InputError(
                f"{folder}: was prepared with a different {what}. To go on, give the same, or the "
                f"run folder with no {option('data')}. For other data, start afresh with "
                f"{option('new', True)}, or fine-tune this run with init_from."
            )
        if not (replace and (changed or is_outdated or chosen.bos_id != manifest.bos_id)):
            return manifest
    discard_prepared(folder)
    return prepare(inputs, folder, tokenizer, eval_fraction, recipe, fraction_is_fallback=True)


def discard_prepared(folder: str) -> None:
    """Marked as unfinished meanwhile, so that what a kill leaves is cleared the next time."""
    if storage.exists(storage.join(folder, MANIFEST)):
        ownership.replace(storage.join(folder, UNFINISHED), b"", ownership.EMPTY)
    if ownership.is_own(storage.join(folder, UNFINISHED), ownership.EMPTY):
        ownership.remove_within(folder, ownership.PREPARED)


def _open(inputs: Data, tokenizer: str | Tokenizer, recipe: Recipe) -> tuple[DataFiles, Tokenizer]:
    reading, template = recipe.reading, recipe.chat_template

    def completed(given: str | Tokenizer) -> Tokenizer:
        loaded = load_tokenizer(given) if isinstance(given, str) else given
        if recipe.adds_tokens:
            return with_new_tokens(loaded, template, reading.new_tokens)
        return loaded if template is None else with_chat_template(loaded, template)

    # The characters are known only once the files are read, which needs the template.
    chosen = completed("bytes" if tokenizer == "chars" else tokenizer)
    files = DataFiles(inputs, reading, chosen, recipe.to_score)
    may_add = recipe.adds_tokens and template is None and chosen.has_chat_template
    if may_add and _teaches_template(files) and (markers := missing_markers(chosen)):
        chosen = with_new_tokens(chosen, None, markers)
        files = DataFiles(inputs, reading, chosen, recipe.to_score)
    if tokenizer == "chars":
        with _progress_bar(files, "characters"):
            entries = files.entries(files.main + files.validation)
            blocks = (block for entry in entries for block in entry.whole())
            chosen = completed(chars_tokenizer(itertools.chain(template or "", blocks)))
    return files, chosen


def _teaches_template(files: DataFiles) -> bool:
    """Conversations do, and so does text that has been through the template already."""
    shape = next(files.entries()).shape
    is_formatted = bool(files.reading.special_tokens_in_text) and shape != "preferences"
    return shape == "conversations" or is_formatted


def _describe_source(files: DataFiles, tokenizer: Tokenizer, fraction: float) -> dict[str, Any]:
    source = {"text": files.digest(), "eval_fraction": fraction, "tokenizer": tokenizer.fingerprint}
    keys = (*READING_KEYS, "chat_template_kwargs", "wants_pairs")
    return source | {key: getattr(files.reading, key) for key in keys}


def divide(files: DataFiles, fraction: float) -> Iterator[tuple[str, Entry]]:
    """Pairs each entry with "train" or "eval", without counting them first.

    Rows are held out whole, evenly spaced. A text gives its tail instead, if it is alone in its
    file, or is long and much of the data.
    """
    entries, size = files.entries(), sum(files.sizes.values())
    if files.validation or not fraction:
        yield from (("train", entry) for entry in entries)
        if files.validation:
            yield from (("eval", entry) for entry in files.entries(files.validation))
        return
    share = Fraction(str(fraction))  # As written: in binary, 0.1 is a little more than a tenth.
    n_rows = n_held_out = 0
    owed = Fraction(0)  # In characters.
    for entry, following in itertools.pairwise(itertools.chain(entries, [None])):
        assert entry
        if isinstance(entry, Document):
            length = sum(map(len, entry.whole()))
            if entry.is_alone or length > max(_LONG_TEXT, size / 4) or not (n_rows or following):
                # Small files add up their shares until one gives a tail, so that most stay whole.
                owed, most = owed + share * length, max(share, Fraction(1, 2)) * length
                is_due = not following or owed >= min(float(most), _LONG_TEXT, fraction * size / 2)
                tail = math.ceil(min(owed, most)) if is_due else 0
                owed -= tail
                yield "train", _between(entry, 0, length - tail)
                if tail:
                    yield "eval", _between(entry, length - tail, length)
                continue
        # The first row is trained on and the second held out, so that neither part is empty.
        held_out = n_held_out * share.denominator < n_rows * share.numerator
        n_rows, n_held_out = n_rows + 1, n_held_out + held_out
        yield "eval" if held_out else "train", entry


def _between(document: Document, first: int, last: int) -> Document:
    def blocks() -> Iterator[str]:
        start, end = first, last
        for block in document.whole():
            if end <= 0:
                return
            yield block[max(start, 0) : end]
            start, end = start - len(block), end - len(block)

    return Document(document.origin, blocks)


def _write_examples(
    examples: Iterator[tuple[str, Example]],
    writers: dict[str, PartWriter],
    tokenizer: Tokenizer,
    files: DataFiles,
) -> dict[str, Any]:
    """Returns the entries that they add to the manifest's `source`."""
    n_trained, template = 0, dict[str, Any]()
    counts, firsts = collections.Counter[str](), dict[str, str]()
    for part, example, records in encode_examples(examples, tokenizer, files.reading):
        if not (example.is_plain or template):
            template["chat_template"] = template_digest(tokenizer)
        if records:
            try:
                writers[part].add_example(records)
            except InputError as error:
                raise InputError(f"{example.origin}: {error}") from None
            n_trained += part == "train"
        for remark in _remarks(example, len(records)):
            counts[remark] += 1
            firsts.setdefault(remark, example.origin)
    if not n_trained:
        raise InputError(
            f"{firsts[_DROPPED]}: has no answer to train on, nor has any other training row. Give "
            'turns whose "role" is "assistant", and preferences whose answers differ.'
        )
    files.notes += [x.format(f"{n:,}", firsts[x]) for x, n in counts.items()]
    return {"n_dropped": counts[_DROPPED], **template}


def _remarks(example: Example, n_records: int) -> Iterator[str]:
    if not n_records:
        yield _DROPPED
        return
    if n_records > len(example.answers):
        yield (
            "{} conversation(s), such as {}, are cut into several examples, since the model is "
            "shown its earlier turns otherwise than it writes them."
        )
    turns = example.prompt + example.answers[0]
    if not example.prompt and turns[0]["role"] == "assistant":
        yield "{} conversation(s), such as {}, open with an answer, which is not trained."
    trained = (turns[i] for i in trained_turns(example, example.answers[0]))
    if any(not (x["content"].strip() or x.keys() & {"tool_calls", "thinking"}) for x in trained):
        yield (
            "{} conversation(s) have an empty answer, such as {}. They teach the model to say "
            "nothing, so fill or remove them unless that is meant."
        )


def _check_text_parts(train: Part, validation: Part, files: DataFiles, fraction: float) -> None:
    if not train.n_tokens or (fraction and not validation.n_tokens):
        raise InputError(
            f"{files.main[0]}: gives {train.n_tokens:,} training and {validation.n_tokens:,} "
            "validation tokens. Give more text."
        )
    share = validation.n_tokens / (train.n_tokens + validation.n_tokens)
    if not files.validation and not fraction / 2 <= share <= fraction * 2:
        files.notes.append(
            f"{share:.1%} of the tokens are held out, not {fraction:.1%}, because rows "
            "are held out whole. For another share, give validation data of your own."
        )


@contextlib.contextmanager
def _progress_bar(files: DataFiles, label: str) -> Iterator[None]:
    """For one pass over the files. Counts their stored bytes, and shows on a terminal only."""
    *starts, total = itertools.accumulate(files.sizes.values(), initial=0)
    start_of = dict(zip(files.sizes, starts, strict=True))
    with tqdm(desc=label, total=total, unit="B", unit_scale=True, disable=None, leave=False) as bar:
        files.start_over(lambda path, position: bar.update(start_of[path] + position - bar.n))
        yield


@contextlib.contextmanager
def _filling(folder: str) -> Iterator[None]:
    """Flags the folder as unfinished meanwhile, and removes what was written after an error."""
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
