"""The entries of one file: a whole text, the texts in an archive, or the rows of a table."""

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import ClassVar

from gptmesh.config.messages import show
from gptmesh.config.value_types import MEDIA_FIELDS
from gptmesh.data.readers.archives import MAYBE_ROWS, is_archive, read_archive
from gptmesh.data.readers.containers import READERS, Row, Source, Table, Wanted, fold
from gptmesh.data.readers.examples import Example, example_of
from gptmesh.data.readers.formats import ADVICE_BY_SUFFIX, format_suffix, has_rows, is_plain_text
from gptmesh.data.readers.layout import Layout, Reading, layout_of
from gptmesh.errors import InputError
from gptmesh.text_files import OnProgress, read_blocks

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


class EntryReader:
    """Reads files, and keeps count of how, and of what it leaves out."""

    def __init__(
        self, reading: Reading, note: Callable[[str], None], on_progress: OnProgress | None = None
    ) -> None:
        self._reading, self._on_progress = reading, on_progress
        self._wanted = Wanted(reading.is_header, reading.needs, note, on_progress)
        self.layouts: dict[str, dict[str, None]] = collections.defaultdict(dict)  # And their files.
        self.optional_fields: dict[str, str] = {}  # The role of each.
        self.unused_fields: dict[str, None] = {}
        self.n_rejected, self.wants_prompts = 0, reading.wants_prompts

    def read(self, source: Source) -> Iterator[Entry]:
        if isinstance(source, Table) or has_rows(source):
            entries = (entry for _, entry in self.rows(source) if entry)
            firsts = list(itertools.islice(entries, 2))
            if len(firsts) == 1 and isinstance(firsts[0], Document):
                firsts = [dataclasses.replace(firsts[0], is_alone=True)]
            yield from itertools.chain(firsts, entries)
        elif is_archive(source):
            yield from self._in_archive(source)
        elif (advice := ADVICE_BY_SUFFIX.get(format_suffix(source))) and not is_plain_text(source):
            raise InputError(f"{source}: {advice}")
        elif start := next(read_blocks(source), ""):
            if self._reading.columns and self._starts_with_header(start):
                raise InputError(
                    f"{source}: seems to be a table, but is read as one text under this name. "
                    f"Give it its suffix ({', '.join(READERS)})."
                )
            if advice:
                self._wanted.note(f"{source}: is read as plain text, despite its suffix.")
            blocks = functools.partial(read_blocks, source, self._on_progress)
            yield Document(source, blocks, is_alone=True)

    def rows(self, source: Source) -> Iterator[tuple[Row, Entry | None]]:
        """Each row with its entry, which is None for an empty or a bad one."""
        layout, names = None, dict[str, None]()
        has_verdicts = functools.cache(functools.partial(self._has_verdicts, source))
        for row in _rows_in(source, self._wanted):
            # A file of prompts may mix texts and conversations.
            if layout is None or self.wants_prompts:
                layout = layout_of(row, self._reading)
                self.layouts[layout.describe()][str(source)] = None
            names |= dict.fromkeys(row.names)
            extras = self._extras(row, layout)
            entry = _entry(row, layout, extras)
            if not entry and self._reading.is_header([*filter(row.is_filled, row.names)]):
                raise _of_another_shape(row, layout, "is empty")
            if entry and "label" in extras and _is_bad(row, layout, entry, has_verdicts):
                self.n_rejected, entry = self.n_rejected + 1, None
            yield row, entry
        if layout:
            for name in filter(None, layout.columns.values()):
                if name not in names:
                    raise InputError(f"{source}: has no field {show(name)}. Correct --columns.")
            used = {"", *layout.fields.values(), *layout.optional}
            self.unused_fields |= {name: None for name in names if name not in used}

    def _extras(self, row: Row, layout: Layout) -> dict[str, list[str]]:
        """The optional fields that the row fills, by role."""
        for name in filter(row.is_filled, row.names.keys() & MEDIA_FIELDS):
            if name not in layout.columns and name not in layout.fields.values():
                raise InputError(
                    f'{row.origin}: has "{name}", but gptmesh reads text alone. Remove such rows '
                    f"or, if their text makes sense without, add --columns {name}="
                )
        for name in layout.fields.values():
            if name not in row.names:
                raise _of_another_shape(row, layout, f"has no field {show(name)}")
        extras: dict[str, list[str]] = {}
        for name in filter(row.is_filled, filter(row.names.__contains__, layout.optional)):
            extras.setdefault(role := layout.optional[name], []).append(name)
            self.optional_fields[name] = role
        return extras

    def _has_verdicts(self, source: Source, boolean: bool) -> bool:
        """Whether some label differs from its row's answer: then labels rate answers."""
        rows = _rows_in(source, self._wanted._replace(on_progress=None))
        layout = None
        for row in rows:
            layout = layout or layout_of(row, self._reading)
            label, entry = _label(row, "label"), _entry(row, layout, {})
            kind = {"true", "false"} if boolean else _DOUBTFUL | _GOOD - {"true"}
            if entry and label in kind and label != _answer(entry):
                return True
        return False

    def _in_archive(self, path: str) -> Iterator[Document]:
        tables = []
        for name, origin, text in read_archive(path, self._on_progress):
            suffix = format_suffix(name)
            is_table = suffix in MAYBE_ROWS and suffix != ".json"
            if (is_table or self._reading.columns) and self._starts_with_header(text):
                raise InputError(f"{origin}: has rows of documents. Unpack the archive.")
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


def _rows_in(source: Source, wanted: Wanted) -> Iterator[Row]:
    if isinstance(source, Table):
        return source.read()
    return READERS[format_suffix(source)](source, wanted)


def _of_another_shape(row: Row, layout: Layout, fault: str) -> InputError:
    return InputError(
        f"{row.origin}: {fault}, though the file is read as {layout.describe()}. Keep each shape "
        "in a file of its own."
    )


def _entry(row: Row, layout: Layout, extras: dict[str, list[str]]) -> Entry | None:
    if "text" in layout.fields:
        text = row.string(layout.fields["text"])
        return Document(row.origin, [text].copy, is_row=True) if text else None
    if "completion" in layout.fields and all(row.get(x) == "" for x in layout.fields.values()):
        return None
    return example_of(row, layout, extras)


def _is_bad(row: Row, layout: Layout, entry: Entry, has_verdicts: Callable[[bool], bool]) -> bool:
    named = layout.columns.get("label")
    label = _label(row, named or "label")
    may_be_bad = label == "false" or label in _DOUBTFUL
    if named and not may_be_bad and label not in _GOOD:
        raise InputError(f"{row.origin}: its label is {show(label)}. Make it true or false.")
    if named or not may_be_bad:
        return may_be_bad
    if label == _answer(entry) and not has_verdicts(label == "false"):
        return False
    if label in _DOUBTFUL:
        raise InputError(
            f'{row.origin}: its "label" is {label}, which may mark a bad answer or name a class. '
            "Add --columns label=label to leave such rows out, or --columns label= to keep all."
        )
    return True


def _label(row: Row, key: str) -> str:
    return fold(str(row.get(key)))


def _answer(entry: Entry) -> str | None:
    turns = entry.answers[0] if isinstance(entry, Example) else []
    return fold(turns[-1]["content"]) if turns else None
