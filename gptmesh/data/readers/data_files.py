"""The entries that a user's inputs stand for, as every command reads them."""

import dataclasses
import functools
import hashlib
import json
import logging
from collections.abc import Iterator, Sequence

from gptmesh import storage
from gptmesh.config.messages import show
from gptmesh.data.readers.containers import READERS, Source, Table
from gptmesh.data.readers.documents import Document, Entry, EntryReader
from gptmesh.data.readers.inputs import Inputs, TextFiles, find_files
from gptmesh.data.readers.layout import Reading
from gptmesh.errors import InputError
from gptmesh.text_files import OnProgress, open_input
from gptmesh.tokenizer.formatting import Formatting
from gptmesh.tokenizer.tokenizer import Tokenizer

Data = Inputs | Sequence[Source] | TextFiles

_log = logging.getLogger(__name__)


class DataFiles:
    """Notes about the files are logged last, so that refused input gets only its error."""

    def __init__(
        self,
        data: Data,
        reading: Reading,
        tokenizer: Tokenizer | None = None,
        to_score: bool = False,
    ) -> None:
        """With `to_score`, a data set's folder gives a held-out split, not its training split."""
        has_template = bool(tokenizer and tokenizer.has_chat_template)
        self.reading = reading = dataclasses.replace(reading, has_template=has_template)
        tables = [x for x in data if isinstance(x, Table)] if isinstance(data, Sequence) else []
        if not isinstance(data, TextFiles):
            data = TextFiles() if tables else find_files(data, self._fault_of, to_score)  # type: ignore[arg-type]
        self.main: list[Source] = [*tables, *data.text]
        self.validation: list[Source] = [*data.validation]
        self.notes, self._tokenizer = data.notes, tokenizer
        self._reader = EntryReader(reading, self.notes.append)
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
        log_layouts(self._reader)
        if self._reader.n_rejected:
            self.notes.append(f"left out {self._rejected}. They are examples of what not to say.")
        if self.reading.columns and self.reading.needs_columns and not self._reader.layouts:
            self.notes.append(
                f"{self.main[0]}: has no fields, so --columns or --text-key has no effect. If "
                f"this is a table, give the file its suffix ({', '.join(READERS)})."
            )
        for note in dict.fromkeys(self.notes):
            _log.warning("%s", note)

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


def log_layouts(reader: EntryReader) -> None:
    """One line says what was read as what."""
    also = ", ".join(f"{x}={json.dumps(name)}" for name, x in reader.optional_fields.items())
    unused = [*map(show, reader.unused_fields)]
    ending = f", with {also}." if also else "."
    if unused and not reader.wants_prompts:
        ending += f" Not used: {', '.join(unused[:20])}{' and others' if unused[20:] else ''}."
    for layout, files in reader.layouts.items():
        others = f" and {len(files) - 1:,} more" if len(files) > 1 else ""
        _log.info("%s%s: read as %s%s", next(iter(files)), others, layout, ending)
