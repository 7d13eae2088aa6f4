"""The entries that a user's inputs stand for: whole texts, texts in archives, and rows."""

import collections
import dataclasses
import functools
import hashlib
import itertools
import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import ClassVar

from gptmesh import storage
from gptmesh.config.messages import show
from gptmesh.config.value_types import MEDIA_FIELDS
from gptmesh.data.readers import containers
from gptmesh.data.readers.containers import READERS, Source, Table, Wanted, format_suffix
from gptmesh.data.readers.examples import Example, example_of
from gptmesh.data.readers.inputs import Inputs, TextFiles, find_files, some_of
from gptmesh.data.readers.layout import Layout, Reading, layout_of
from gptmesh.data.readers.row import Row, fold
from gptmesh.data.token_files import SUFFIXES as TOKEN_SUFFIXES
from gptmesh.errors import InputError, option, setting
from gptmesh.text_files import OnProgress, open_input, read_blocks
from gptmesh.tokenizer.formatting import Formatting
from gptmesh.tokenizer.messages import Message
from gptmesh.tokenizer.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

# As a label, each may mark a bad answer, or name a class.
_DOUBTFUL = {"0", "0.0", "-1", "-1.0", "no", "n", "f"}
_DOUBTFUL |= {"negative", "bad", "wrong", "incorrect", "undesirable", "rejected"}
_GOOD = {"true", "1", "1.0", "yes", "good", "correct", "desirable", "chosen"}


@dataclasses.dataclass(frozen=True)
class Document:
    shape: ClassVar[str] = "text"

    origin: str  # The file, and the line if it holds many documents.
    whole: Callable[[], Iterable[str]]  # Reads the text anew, in blocks. It may be too large.
    is_row: bool = False
    is_alone: bool = False  # In its file.


Entry = Document | Example
Data = Inputs | Sequence[Source] | TextFiles


class EntryReader:
    """Reads files, and keeps count of how, and of what it leaves out."""

    def __init__(
        self, reading: Reading, note: Callable[[str], None], on_progress: OnProgress | None = None
    ) -> None:
        self._reading, self.n_rejected = reading, 0
        self._wanted = Wanted(reading.is_header, reading.needs, note, on_progress)
        self.layouts: dict[str, dict[str, None]] = collections.defaultdict(dict)  # And their files.
        self._optional_fields: dict[str, str] = {}  # The role of each.
        self._unused_fields: dict[str, None] = {}

    def read(self, source: Source) -> Iterator[Entry]:
        if isinstance(source, Table) or containers.has_rows(source):
            entries = (entry for _, entry in self.rows(source) if entry)
            firsts = list(itertools.islice(entries, 2))
            if len(firsts) == 1 and isinstance(firsts[0], Document):
                firsts = [dataclasses.replace(firsts[0], is_alone=True)]
            return itertools.chain(firsts, entries)
        return self._in_archive(source) if containers.is_archive(source) else self._whole(source)

    def rows(self, source: Source) -> Iterator[tuple[Row, Entry | None]]:
        """Each row with its entry, which is None for an empty or a bad one."""
        layout, names = None, dict[str, None]()
        has_verdicts = functools.cache(functools.partial(self._has_verdicts, source))
        for row in containers.read_rows(source, self._wanted):
            # A file of prompts may mix texts and conversations.
            if layout is None or self._reading.wants_prompts:
                layout = layout_of(row, self._reading)
                self.layouts[layout.describe()][str(source)] = None
            names |= dict.fromkeys(row.names)
            extras = self._extras(row, layout)
            entry = _entry(row, layout, extras)
            if not entry and self._reading.is_header([*filter(row.is_filled, row.names)]):
                raise _of_another_shape(row, layout, "is empty")
            # Beside a lone prompt, a label is for a reward to read.
            is_rated = "label" in extras and (not self._reading.wants_prompts or last_answer(entry))
            if entry and is_rated and _is_bad(row, layout, entry, has_verdicts):
                self.n_rejected, entry = self.n_rejected + 1, None
            yield row, entry
        if layout:
            for name in filter(None, layout.columns.values()):
                if name not in names:
                    fix = f"Correct {option('columns')}."
                    raise InputError(f"{source}: has no field {show(name)}. {fix}")
            used = {"", *layout.fields.values(), *layout.optional}
            self._unused_fields |= {name: None for name in names if name not in used}

    def log_layouts(self) -> None:
        """One line says what was read as what."""
        also = ", ".join(f"{x}={json.dumps(name)}" for name, x in self._optional_fields.items())
        ending = f", with {also}." if also else "."
        if self._unused_fields and not self._reading.wants_prompts:
            ending += f" Not used: {some_of([*map(show, self._unused_fields)], 20)}."
        for layout, files in self.layouts.items():
            logger.info("%s: read as %s%s", some_of([*files], 1), layout, ending)

    def _extras(self, row: Row, layout: Layout) -> dict[str, list[str]]:
        """The optional fields that the row fills, by role."""
        for name in filter(row.is_filled, row.names.keys() & MEDIA_FIELDS):
            if name not in layout.columns and name not in layout.fields.values():
                raise row.error(
                    f'has "{name}", but gptmesh reads text alone. Remove such rows or, if their '
                    f"text makes sense without, add {option('columns', f'{name}=')}"
                )
        for name in layout.fields.values():
            if name not in row.names:
                raise _of_another_shape(row, layout, f"has no field {show(name)}")
        extras: dict[str, list[str]] = {}
        for name in filter(row.is_filled, filter(row.names.__contains__, layout.optional)):
            extras.setdefault(role := layout.optional[name], []).append(name)
            self._optional_fields[name] = role
        return extras

    def _has_verdicts(self, source: Source, boolean: bool) -> bool:
        """Whether some label differs from its row's answer: then labels rate answers."""
        layout, kind = None, {"true", "false"} if boolean else _DOUBTFUL | _GOOD - {"true"}
        for row in containers.read_rows(source, self._wanted._replace(on_progress=None)):
            layout = layout or layout_of(row, self._reading)
            label, entry = fold(str(row.get("label"))), _entry(row, layout, {})
            if entry and label in kind and label != _answer(entry):
                return True
        return False

    def _whole(self, path: str) -> Iterator[Document]:
        if format_suffix(path) in (".pdf", ".rtf"):  # Their markup may pass for plain text.
            raise InputError(f"{path}: is a formatted document. Save its text as a .txt file.")
        blocks = functools.partial(read_blocks, path, self._wanted.on_progress)
        try:
            start = list(itertools.islice(blocks(), 2))
        except InputError:
            if not path.endswith(TOKEN_SUFFIXES):
                raise
            raise InputError(
                f"{path}: holds token ids, which are read in place. Give "
                f"{setting('datasets', path)} {setting('tokenizer', 'NAME')} instead."
            ) from None
        if start and self._reading.columns and self._starts_with_header(start[0]):
            raise InputError(
                f"{path}: seems to be a table, but is read as one text under this name. "
                f"Give it its suffix ({', '.join(READERS)})."
            )
        if start:  # A file of one block is not opened again.
            yield Document(path, blocks if start[1:] else start.copy, is_alone=True)

    def _in_archive(self, path: str) -> Iterator[Document]:
        tables = []
        for name, origin, text in containers.read_archive(path, self._wanted.on_progress):
            is_table = format_suffix(name) in (".csv", ".tsv")
            if (is_table or self._reading.columns) and self._starts_with_header(text):
                raise InputError(f"{origin}: has rows of documents. Unpack the archive.")
            if text:
                tables += [name] * is_table
                yield Document(origin, [text].copy)
        if tables:
            self._wanted.note(
                f"{path}: {len(tables):,} table(s), such as {show(tables[0])}, are each read as "
                "one plain text. For a document a row, unpack the archive."
            )

    def _starts_with_header(self, text: str) -> bool:
        cells = re.split(r'[,;\t|"]', text.lstrip().partition("\n")[0])
        return self._reading.is_header(set(map(fold, cells)))


def _of_another_shape(row: Row, layout: Layout, fault: str) -> InputError:
    fix = "Keep each shape in a file of its own."
    return row.error(f"{fault}, though the file is read as {layout.describe()}. {fix}")


def _entry(row: Row, layout: Layout, extras: dict[str, list[str]]) -> Entry | None:
    if "text" in layout.fields:
        text = row.string(layout.fields["text"])
        return Document(row.origin, [text].copy, is_row=True) if text else None
    if "completion" in layout.fields and all(row.get(x) == "" for x in layout.fields.values()):
        return None
    return example_of(row, layout, extras)


def _is_bad(row: Row, layout: Layout, entry: Entry, has_verdicts: Callable[[bool], bool]) -> bool:
    named = layout.columns.get("label")
    label = fold(str(row.get(named or "label")))
    may_be_bad = label == "false" or label in _DOUBTFUL
    if named and not may_be_bad and label not in _GOOD:
        raise row.error(f"its label is {show(label)}. Make it true or false.")
    if named or not may_be_bad:
        return may_be_bad
    if label == _answer(entry) and not has_verdicts(label == "false"):
        return False
    if label in _DOUBTFUL:
        raise row.error(
            f'its "label" is {label}, which may mark a bad answer or name a class. Add '
            f"{option('columns', 'label=label')} to leave such rows out, or "
            f"{option('columns', 'label=')} to keep all."
        )
    return True


def last_answer(entry: Entry | None) -> Message | None:
    """The assistant's turn that the row ends with, if it does."""
    turns = entry.answers[0] if isinstance(entry, Example) and entry.answers else []
    return turns[-1] if turns and turns[-1]["role"] == "assistant" else None


def _answer(entry: Entry) -> str | None:
    return fold(turn["content"]) if (turn := last_answer(entry)) else None


class DataFiles:
    """A command's data. Notes are logged last, so that refused input gets only its error."""

    def __init__(
        self,
        data: Data,
        reading: Reading,
        tokenizer: Tokenizer | None = None,
        to_score: bool = False,
    ) -> None:
        """With `to_score`, a data set's folder gives a held-out split, not its training split."""
        has_template = bool(tokenizer and tokenizer.has_chat_template)
        self.reading = dataclasses.replace(reading, has_template=has_template)
        found = data if isinstance(data, TextFiles) else find_files(data, self._fault_of, to_score)
        self.main, self.validation, self.notes = found.text, found.validation, found.notes
        self._tokenizer, self._reader = tokenizer, EntryReader(self.reading, self.notes.append)
        self._first: Entry | None = None

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        """The stored bytes of each file."""
        return {
            str(x): sum(map(len, x.lines)) if isinstance(x, Table) else storage.size(x)
            for x in self.main + self.validation
        }

    def digest(self) -> str:
        content = hashlib.sha256()
        for number, source in enumerate(self.main + self.validation):
            digest = hashlib.sha256(b"validation" if number >= len(self.main) else b"")
            if isinstance(source, Table):
                digest.update("".join(source.lines).encode())
            else:
                with open_input(source) as file:
                    while block := file.read(1 << 20):
                        digest.update(block)
            content.update(digest.digest())
        return content.hexdigest()

    def entries(self, sources: Sequence[Source] = ()) -> Iterator[Entry]:
        """Of `main`, unless others are given. There is at least one, and all have one shape."""
        sources, found, reader = sources or self.main, False, self._reader
        for entry in (entry for source in sources for entry in reader.read(source)):
            found, self._first = True, self._first or entry
            if entry.shape != self._first.shape:
                raise InputError(
                    f"{entry.origin}: is read as {entry.shape}, but {self._first.origin} as "
                    f"{self._first.shape}. To mix them, prepare each apart, and list the folders "
                    'in "datasets".'
                )
            if self._tokenizer and self.reading.special_tokens_in_text is None:
                self._require_unformatted(entry)
            yield entry
        if not found:
            beside = f", apart from {self._rejected}" if reader.n_rejected else ""
            raise InputError(
                f"{sources[0]}: found 0 documents with text in {len(sources):,} file(s){beside}. "
                "Give files that have some."
            )

    def start_over(self, on_progress: OnProgress | None) -> None:
        self._reader = EntryReader(self.reading, self.notes.append, on_progress)

    def log_notes(self) -> None:
        self._reader.log_layouts()
        if self._reader.n_rejected:
            self.notes.append(f"left out {self._rejected}. They are examples of what not to say.")
        if self.reading.columns and self.reading.needs_columns and not self._reader.layouts:
            self.notes.append(
                f"{self.main[0]}: has no fields, so {option('columns')} has no effect. If "
                f"this is a table, give the file its suffix ({', '.join(READERS)})."
            )
        for note in dict.fromkeys(self.notes):
            logger.warning("%s", note)

    @property
    def _rejected(self) -> str:
        return f'{self._reader.n_rejected:,} row(s) whose "label" is false'

    @functools.cached_property
    def _formatting(self) -> Formatting:
        return Formatting(self._tokenizer, self.reading.new_tokens)

    def _require_unformatted(self, entry: Entry) -> None:
        if isinstance(entry, Document) and not entry.is_row:
            found = self._formatting.in_file(entry.whole())
        elif isinstance(entry, Document) or entry.is_plain:
            found = self._formatting.in_text("".join(entry.whole()))
        else:
            found = self._formatting.in_turns(entry.prompt, entry.answers)
        if found:
            raise InputError(
                f"{entry.origin}: holds {show(found)}, which may be meant as tokens. Set "
                '"special_tokens_in_text" to true if it is (for strings), or to false '
                "if that is only text."
            )

    def _fault_of(self, path: str) -> InputError | None:
        try:
            next(EntryReader(self.reading, lambda _: None).rows(path), None)
        except InputError as error:
            return error
        return None
