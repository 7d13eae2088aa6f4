"""The documents in a user's files: a whole text, a text in an archive, or a row of a table."""

import dataclasses
import functools
import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import ClassVar

from gptmesh.config.messages import show
from gptmesh.data.readers import conversations
from gptmesh.data.readers.archives import MAYBE_ROWS, is_archive, read_archive
from gptmesh.data.readers.containers import READERS, Reading, Row, fold
from gptmesh.data.readers.conversations import (
    ALPACA,
    PREFERENCE,
    TURN_LISTS,
    Conversation,
    Preference,
)
from gptmesh.data.readers.formats import ADVICE_BY_SUFFIX, format_suffix, is_plain_text
from gptmesh.errors import InputError
from gptmesh.text_files import OnProgress, read_blocks

TEXT_KEY = "text"  # The default, which also takes rows of every other known shape.

_PAIR = {"prompt", "completion"}
_GOOD_LABELS = {"true", "1", "1.0", "yes", "good", "correct", "desirable", "chosen", "none", ""}
_BAD_LABELS = {"false", "bad", "incorrect", "wrong", "undesirable", "rejected"}
_ZERO_LABELS = {"0", "0.0", "no"}  # Bad too, unless other labels show that they name classes.
_VERDICTS = _GOOD_LABELS | _BAD_LABELS | _ZERO_LABELS
_SIGNS_OF_TURNS = [*({key} for key in TURN_LISTS), ALPACA, PREFERENCE]

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Document:
    shape: ClassVar[str] = "text"

    origin: str  # The file, and the line if it holds many documents.
    blocks: Callable[[], Iterable[str]]  # Reads the text anew. It may be too large to hold.
    prompt: str = ""  # Stands before the text, and is not trained on.

    def whole(self) -> Iterator[str]:
        return itertools.chain([self.prompt], self.blocks())


Entry = Document | Conversation | Preference


def documents_in(
    files: Sequence[str],
    text_key: str,
    on_progress: OnProgress | None = None,
    note: Callable[[str], None] = _log.warning,
    preferred_shape: str = Document.shape,
    like: Entry | None = None,
) -> Iterator[Entry]:
    """The documents that are not empty, all of one shape: that of `like`, or of the first.

    It is an error if there is none.
    """
    reader = DocumentReader(text_key, note, on_progress, preferred_shape)
    found = False
    for path in files:
        for document in reader.read(path):
            found, like = True, like or document
            if document.shape != like.shape:
                raise InputError(
                    f"{document.origin}: is read as {document.shape}, but {like.origin} as "
                    f"{like.shape}. Keep each shape in files of its own; to mix them, prepare "
                    'each apart and list the folders in "datasets".'
                )
            yield document
    rejected = f'{reader.n_rejected:,} row(s) whose "label" is false'
    if not found:
        beside = f", apart from {rejected}" if reader.n_rejected else ""
        raise InputError(
            f"{files[0]}: found 0 documents with text in {len(files):,} file(s){beside}. "
            "Give files that have some."
        )
    if reader.n_rejected:
        where = files[0] + (f" and {len(files) - 1:,} more" if files[1:] else "")
        note(f"{where}: left out {rejected}. They are examples of what not to say.")


class DocumentReader:
    def __init__(
        self,
        text_key: str,
        note: Callable[[str], None],
        on_progress: OnProgress | None = None,
        preferred_shape: str = Document.shape,
    ) -> None:
        """`preferred_shape` decides for a row that has the fields of several."""
        self._text_key, self._on_progress, self._preferred = text_key, on_progress, preferred_shape
        self._has_noted_turns = self._has_noted_label = False
        needed = {fold(text_key), *_PAIR, "label"}
        needed |= conversations.FIELDS if text_key == TEXT_KEY else {"system", "tools"}
        self._reading = Reading(self._is_header, needed.__contains__, note, on_progress)
        self.n_rejected = 0

    def read(self, path: str) -> Iterator[Entry]:
        suffix = format_suffix(path)
        if suffix in READERS:
            yield from filter(None, map(self._from_row, self._good_rows(path)))
        elif is_archive(path):
            yield from self._in_archive(path)
        elif suffix in ADVICE_BY_SUFFIX and not is_plain_text(path):
            raise InputError(f"{path}: {ADVICE_BY_SUFFIX[suffix]}")
        elif start := next(read_blocks(path), ""):
            if self._text_key != TEXT_KEY and self._starts_with_header(start):
                raise InputError(
                    f"{path}: seems to be a table, but --text-key has no effect on a file of this "
                    f"name. Give it its suffix ({', '.join(READERS)})."
                )
            if suffix in ADVICE_BY_SUFFIX:
                self._reading.note(f"{path}: is read as plain text, despite its suffix.")
            yield Document(path, functools.partial(read_blocks, path, self._on_progress))

    def _in_archive(self, path: str) -> Iterator[Document]:
        tables = []
        for name, origin, text in read_archive(path, self._on_progress):
            suffix = format_suffix(name)
            is_table = suffix in MAYBE_ROWS and suffix != ".json"
            if (is_table or self._text_key != TEXT_KEY) and self._starts_with_header(text):
                raise InputError(f"{origin}: has rows of documents. Unpack the archive.")
            tables += [name] * is_table
            yield Document(origin, [text].copy)
        if tables:
            self._reading.note(
                f"{path}: {len(tables):,} table(s), such as {show(tables[0])}, are each read as "
                "one plain text. For a document a row, unpack the archive."
            )

    def _starts_with_header(self, text: str) -> bool:
        cells = re.split(r'[,;\t|"]', text.lstrip().partition("\n")[0])
        return self._is_header(set(map(fold, cells)))

    def _good_rows(self, path: str) -> Iterator[Row]:
        """Leaves out completions that are labelled as what not to say."""

        @functools.cache
        def has_classes() -> bool:
            rows = READERS[format_suffix(path)](path, quiet)
            return any(_label(row) not in _VERDICTS for row in rows)

        quiet = dataclasses.replace(self._reading, note=lambda _: None, on_progress=None)
        for row in READERS[format_suffix(path)](path, self._reading):
            label = _label(row)
            if label in _BAD_LABELS or (label in _ZERO_LABELS and not has_classes()):
                self.n_rejected += 1
                continue
            if label not in _VERDICTS and not self._has_noted_label:
                self._has_noted_label = True
                self._reading.note(
                    f'{row.origin}: "label" is {label[:40]!r}, which is neither true nor false, so '
                    "such rows are used. To leave out a bad answer, label it false."
                )
            yield row

    def _is_header(self, names: set[str]) -> bool:
        has_shape = any(names >= sign for sign in (_PAIR, *_SIGNS_OF_TURNS))
        return fold(self._text_key) in names or (self._text_key == TEXT_KEY and has_shape)

    def _from_row(self, row: Row) -> Entry | None:
        """The one place where a row's shape is decided."""
        names = set(map(fold, row.fields))
        if self._text_key != TEXT_KEY:
            return _from_field(self._with_spelled_turns(row, self._text_key), self._text_key)
        # A field in its exact spelling comes before any in another letter case.
        has_pair = (row.fields.keys() if TEXT_KEY in row.fields else names) >= _PAIR
        if any(names >= sign for sign in _SIGNS_OF_TURNS):
            has_text = any(map(row.is_filled, ["completion"] if has_pair else [TEXT_KEY]))
            if has_text and self._preferred == Document.shape:
                self._note_turns(row)
            elif entry := self._from_turns(row, names, has_text):
                return entry
        if not has_pair:
            return _from_field(self._with_spelled_turns(row, TEXT_KEY), TEXT_KEY)
        row = self._with_spelled_turns(row, "prompt", "completion")
        has_turns = any(conversations.holds_messages(row, key) for key in _PAIR)
        if has_turns or (self._preferred == Conversation.shape and any(map(row.is_filled, _PAIR))):
            return conversations.from_completion(row)
        prompt, text = row.string("prompt"), row.string("completion")
        return Document(row.origin, [text].copy, prompt) if prompt or text else None

    def _from_turns(self, row: Row, names: set[str], has_text: bool) -> Entry | None:
        is_preference = names >= PREFERENCE and any(map(row.is_filled, PREFERENCE))
        # Beside a preference, "messages" repeats the chosen side, and other turns are the prompt.
        if is_preference and (
            self._preferred == Preference.shape or not (has_text or row.is_filled("messages"))
        ):
            return conversations.from_preference(row)
        if key := next(filter(row.is_filled, TURN_LISTS), None):
            return conversations.from_turns(row, key)
        if names >= ALPACA and any(map(row.is_filled, ALPACA)):
            return conversations.from_alpaca(row)
        if TEXT_KEY in names or names >= _PAIR:
            return None
        empty = next(min(sign) for sign in _SIGNS_OF_TURNS if names >= sign)
        raise InputError(f'{row.origin}: "{empty}" is empty. Fill it, or remove the row.')

    def _with_spelled_turns(self, row: Row, *keys: str) -> Row:
        """A string that spells messages fits two shapes, unless a list stands beside it."""
        parsed = conversations.as_cells_if_spelled(row, *keys)
        if parsed is row or self._preferred != Document.shape:
            return parsed
        if any(conversations.holds_messages(row, key) for key in keys):
            return parsed
        self._note_turns(row)
        return row

    def _note_turns(self, row: Row) -> None:
        if not self._has_noted_turns:
            self._has_noted_turns = True
            self._reading.note(
                f"{row.origin}: its text is used, though the row may be read as a conversation "
                'or a preference. For that, set "preferred_shape" (--preferred-shape when '
                "preparing data)."
            )


def _from_field(row: Row, key: str) -> Entry | None:
    if conversations.holds_messages(row, key):
        return conversations.from_turns(row, key)
    if not row.has(key):
        raise InputError(f"{row.origin}: {_without_field(row, key)}")
    return Document(row.origin, [text].copy) if (text := row.string(key)) else None


def _label(row: Row) -> str:
    """Empty, unless it stands beside a prompt and a completion."""
    is_labelled = set(map(fold, row.fields)) >= {*_PAIR, "label"}
    return fold(str(row.get("label"))) if is_labelled else ""


def _without_field(row: Row, key: str) -> str:
    fields = row.fields
    if key == TEXT_KEY and "input_ids" in map(fold, fields):
        return "holds token ids, which are not read. Give the text that they were made from."
    fix = "Name the field that holds the text or the messages with --text-key."
    if conversations.is_message(row):
        fix = 'It is one message. Write each conversation as one row, {"messages": [...]}.'
    for needed in (ALPACA, PREFERENCE, _PAIR) if key == TEXT_KEY else ():
        if len(missing := needed - set(map(fold, fields))) == 1:
            fix = f'Add "{missing.pop()}", or name the field that holds the text with --text-key.'
    for name, value in fields.items():
        first = value[0] if isinstance(value, list) and value else None
        if isinstance(first, dict) and any(first.keys() >= x for x in ({key}, *_SIGNS_OF_TURNS)):
            fix = f"The rows seem to be under {show(name)}. Save that list alone as the file."
    present = ", ".join(repr(name[:40]) for name in itertools.islice(fields, 10)) or "none"
    return f'has no field "{key}" (its fields: {present}). {fix}'
