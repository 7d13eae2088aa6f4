"""The rows of JSON, CSV, Parquet and Arrow files, and the texts in tar archives."""

import contextlib
import csv
import functools
import itertools
import json
import posixpath
import re
import tarfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from gptmesh import storage, text_files
from gptmesh.config.messages import show
from gptmesh.data.readers.row import Row, fold
from gptmesh.errors import InputError, option, wrong_type
from gptmesh.text_files import COMPRESSED, MAX_HELD_CHARACTERS, OnProgress, open_input

JSON_LINES = (".jsonl", ".ndjson", ".jsonlines")
_SEPARATORS = ",\t;|"
_LINES_SEARCHED_FOR_HEADER = 20


class Table:
    """Rows that a program gave in place of a file."""

    def __init__(self, name: str, rows: Iterable[Any]) -> None:
        self._name = name
        self.lines = [self._as_json(number, row) for number, row in enumerate(rows)]

    def __str__(self) -> str:
        return self._name

    def _as_json(self, number: int, row: Any) -> str:
        if not isinstance(row, dict):
            raise wrong_type(f"{self}[{number}]", row, "a dict of fields, as the first row is")
        text_files.require_shallow(row, f"{self}[{number}]")
        try:  # A field that JSON cannot hold, such as a date, is refused only if it is used.
            return json.dumps(row, default=lambda x: x.tolist() if hasattr(x, "tolist") else {})
        except TypeError as error:
            raise InputError(f"{self}[{number}]: {error}. Name each field by a string.") from None


Source = str | Table


class Wanted(NamedTuple):
    """What a reader is told by its caller. Names are compared after `fold`."""

    is_header: Callable[[set[str]], bool]  # Whether columns of these names can give a document.
    is_needed: Callable[[str], bool]  # The values of other columns may be given as None.
    note: Callable[[str], None]
    on_progress: OnProgress | None = None


def format_suffix(path: str) -> str:
    """The suffix that tells the format: ".jsonl" for "a.JSONL.gz"."""
    stem, suffix = posixpath.splitext(path.lower())
    return posixpath.splitext(stem)[1] if suffix in COMPRESSED else suffix


def has_rows(source: Source) -> bool:
    return isinstance(source, Table) or format_suffix(source) in READERS


def read_rows(source: Source, wanted: Wanted) -> Iterator[Row]:
    if isinstance(source, Table):
        return (Row(f"{source}[{i}]", json.loads(line)) for i, line in enumerate(source.lines))
    return READERS[format_suffix(source)](source, wanted)


def _json_rows(path: str, wanted: Wanted) -> Iterator[Row]:
    for line, fields in text_files.read_json_objects(path, wanted.on_progress):
        yield Row(f"{path}, line {line}", fields)


class _Header(NamedTuple):
    n_lines_above: int
    names: list[str]
    dialect: dict[str, Any]

    @property
    def width(self) -> int:
        return sum(bool(name.strip()) for name in self.names)


def _table_rows(path: str, wanted: Wanted, separator: str) -> Iterator[Row]:
    """CSV and TSV. `separator` is the one that the suffix suggests."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_HELD_CHARACTERS))
    lines = text_files.read_blocks(path, wanted.on_progress, by_line=True)
    head = list(itertools.islice(lines, _LINES_SEARCHED_FOR_HEADER))
    if not (header := _find_header(path, head, separator, wanted)):
        head.append(next((line for line in lines if line.strip()), ""))
        if head[-1].strip():
            raise InputError(f"{path}: begins with empty rows. Put the header on the first line.")
        return
    names, skipped = header.names, header.n_lines_above
    reader = csv.reader(itertools.chain(head[skipped:], lines), strict=True, **header.dialect)
    origin = f"{path}, line {skipped + 1}"
    try:
        for cells in reader:
            # Files that were joined repeat their header, and DOS ends a file with Ctrl-Z.
            if _has_content(cells) and [cells[0].lstrip("\ufeff"), *cells[1:]] != names:
                # With one column, a separator at the end is more likely the text's own comma.
                spare = cells[len(names) :]
                if len(cells) < len(names) or any(spare) or (spare and len(names) == 1):
                    raise InputError(
                        f"{origin}: has {len(cells):,} cell(s), and the header {len(names):,}. Put "
                        f"quotes around a text that holds {header.dialect['delimiter']!r} or a "
                        "line break, and remove what is not a row of the table."
                    )
                yield Row(origin, dict(zip(names, cells, strict=False)))
            origin = f"{path}, line {skipped + reader.line_num + 1}"
    except csv.Error as error:
        raise InputError(
            f"{origin}: not valid CSV ({error}). Put quotes around a text that holds quotes, and "
            "double those inside it."
        ) from None


def _has_content(cells: Iterable[str]) -> bool:
    return any(cell.strip().strip("\x1a") for cell in cells)


def _possible_headers(head: Sequence[str], usual: str) -> Iterator[_Header]:
    """Each line that is not empty, under each separator."""
    stated = re.fullmatch(r'"?sep=(.)"?[,;\t]*\s*', head[0], re.IGNORECASE) if head else None
    for number, line in itertools.islice(enumerate(head), bool(stated), None):
        for separator in stated[1] if stated else dict.fromkeys(usual + _SEPARATORS):
            dialect: dict[str, Any] = {"delimiter": separator}
            dialect["skipinitialspace"] = f"{separator} " in line
            with contextlib.suppress(csv.Error, ValueError):
                names = next(csv.reader([line], **dialect))
                if _has_content(cell.strip(_SEPARATORS) for cell in names):
                    yield _Header(number, names, dialect)


def _find_header(path: str, head: Sequence[str], usual: str, wanted: Wanted) -> _Header | None:
    """The first line that names the text's column. None if all are empty."""
    possible = list(_possible_headers(head, usual))
    fitting = [line for line in possible if wanted.is_header(set(map(fold, line.names)))]
    # With none that fits, the first row is refused, and the message lists the likeliest names.
    likely = fitting or [line for line in possible if line.width > 1] or possible
    if not likely:
        return None
    number = likely[0].n_lines_above
    header = max((line for line in likely if line.n_lines_above == number), key=lambda x: x.width)
    above = [line for line in possible if line.n_lines_above < number]
    for line in above if fitting else ():
        same_table = header.width == 1 or line.dialect["delimiter"] == header.dialect["delimiter"]
        if same_table and line.width >= max(2, header.width):  # A title has fewer cells.
            raise InputError(
                f"{path}: line {number + 1} names the text's column, but line "
                f"{line.n_lines_above + 1} may be the header. Remove the lines above the header, "
                f"or name the column with {option('columns')}."
            )
    if above:
        wanted.note(f"{path}: the header is on line {number + 1}. What is above it is left out.")
    needed = [name for name in map(fold, header.names) if wanted.is_needed(name)]
    if twice := [name for name in needed if needed.count(name) > 1]:
        raise InputError(f'{path}, line {number + 1}: has two columns "{twice[0]}". Rename one.')
    return header


def _parquet_batches(file: Any, path: str, wanted: Wanted) -> Iterator[tuple[list[str], Any]]:
    """Each batch of rows, with the names of all the file's columns."""
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(
        file, page_checksum_verification=True, pre_buffer=False, buffer_size=1 << 20
    )
    names, size = table.schema_arrow.names, storage.size(path)
    for group in map(table.metadata.row_group, range(table.num_row_groups)):
        text_files.require_plausible_expansion(group.total_byte_size, size, path)
    needed = [name for name in names if wanted.is_needed(fold(name))]
    # Few rows at a time, since each may be a copy of one long value.
    for batch in table.iter_batches(8, columns=needed or names[:1], use_threads=False):
        yield names, batch


def _arrow_batches(file: Any) -> Iterator[tuple[list[str], Any]]:
    import pyarrow.ipc

    if file.peek(6).startswith(b"ARROW1"):
        table = pyarrow.ipc.open_file(file)
        stored = map(table.get_batch, range(table.num_record_batches))
    else:  # The streaming format, which `datasets` saves.
        stored = pyarrow.ipc.open_stream(file)
    for batch in stored:
        batch.validate(full=True)  # Arrow trusts a file's offsets, and would crash on bad ones.
        yield batch.schema.names, batch


def _columnar_rows(path: str, wanted: Wanted, kind: str) -> Iterator[Row]:
    import pyarrow  # Slow to load, so only for the files that need it.

    faults = UnicodeDecodeError, KeyError, OSError, OverflowError, MemoryError
    with open_input(path) as file:
        batches = _arrow_batches(file) if kind == "Arrow" else _parquet_batches(file, path, wanted)
        numbers, n_unpacked, size = itertools.count(1), 0, storage.size(path)
        try:
            for names, batch in batches:
                n_unpacked += batch.nbytes
                text_files.require_plausible_expansion(n_unpacked, size, path)
                if wanted.on_progress:
                    wanted.on_progress(path, file.tell())
                needed = {name: batch[name] for name in names if wanted.is_needed(fold(name))}
                for name, column in needed.items():
                    if column.type == pyarrow.float32():  # Or 0.1 would be 0.10000000149011612.
                        needed[name] = column.cast(pyarrow.string()).cast(pyarrow.float64())
                for row in range(batch.num_rows):
                    values = {name: without_nulls(x[row].as_py()) for name, x in needed.items()}
                    yield Row(f"{path}, row {next(numbers)}", dict.fromkeys(names) | values)
        except (pyarrow.ArrowException, *faults) as error:
            cause = str(error) or "a batch of rows is larger than the memory"
            raise InputError(f"{path}: not valid {kind} ({cause}). Get a whole copy.") from None


def without_nulls(value: Any) -> Any:
    """Arrow gives every object the fields of all the objects in its column."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [*map(without_nulls, value)] if isinstance(value, list) else value


READERS: dict[str, Callable[[str, Wanted], Iterator[Row]]] = {
    **dict.fromkeys((*JSON_LINES, ".json"), _json_rows),
    ".csv": functools.partial(_table_rows, separator=","),
    ".tsv": functools.partial(_table_rows, separator="\t"),
    ".parquet": functools.partial(_columnar_rows, kind="Parquet"),
    **dict.fromkeys((".arrow", ".feather"), functools.partial(_columnar_rows, kind="Arrow")),
}
# Among texts, such as source code, a .json, .csv or .tsv file may be just another text.
_NOT_PLAIN_TEXT = (*(READERS.keys() - {".json", ".csv", ".tsv"}), *COMPRESSED)


def is_archive(path: str) -> bool:
    """By a tar header's magic word, since OpenWebText's archives are named `.xz` alone."""
    with open_input(path) as raw:
        header = text_files.decompressed(raw, path).read(tarfile.BLOCKSIZE)
    return header.startswith(b"ustar", 257) and b"\0" in header


def read_archive(path: str, on_progress: OnProgress | None) -> Iterator[tuple[str, str, str]]:
    """The name, the origin and the text of each file in it that is not hidden."""
    with open_input(path) as raw:
        content = text_files.decompressed(raw, path)
        try:
            with tarfile.open(fileobj=content, mode="r|", bufsize=tarfile.BLOCKSIZE) as archive:
                while member := archive.next():
                    archive.members.clear()  # type: ignore[attr-defined]  # Bounds memory.
                    parts = set(member.name.split("/")) - {".", ".."}
                    if member.isfile() and not any(map(is_hidden, parts)):
                        origin = f"{path}, file {show(member.name)}"
                        yield member.name, origin, _read_member(archive, member, origin)
                    if on_progress:
                        on_progress(path, raw.tell())
        except tarfile.TarError as error:
            raise EOFError(error) from None  # `open_input` names the file.
        # `tarfile` takes a damaged header for the end. A true end is followed by zeros.
        rest = iter(lambda: content.read(1 << 16), b"")
        if not content.peek(1) or any(block.strip(b"\0") for block in rest):
            raise EOFError("a file's header is corrupt, or the end marker is missing")


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _read_member(archive: Any, member: tarfile.TarInfo, origin: str) -> str:
    if member.size > MAX_HELD_CHARACTERS:
        fault = f"is over the limit of {MAX_HELD_CHARACTERS:,} bytes for a file in an archive"
        raise InputError(f"{origin}: {fault}. Unpack the archive.")
    if member.name.lower().endswith(_NOT_PLAIN_TEXT):
        raise InputError(f"{origin}: is not plain text. Unpack the archive.")
    return text_files.decode_text(archive.extractfile(member).read(), origin)
