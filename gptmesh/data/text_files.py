"""Text files as people save them: compressed or not, UTF-8 or UTF-16, with any line ending."""

import codecs
import contextlib
import io
import json
from collections.abc import Callable, Iterator
from typing import Any, cast

from gptmesh import storage
from gptmesh.data import compression
from gptmesh.errors import InputError

MAX_HELD_CHARACTERS = 1 << 26  # Of a line of JSON, or of a file that is read whole.
_BLOCK_CHARACTERS = 1 << 16
_ENCODING_BY_MARK = {  # UTF-32 comes first, since one of its marks begins like UTF-16's.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}

OnProgress = Callable[[str, int], None]  # Is told a file's name, and how many bytes have been read.


def read_text(path: str) -> str:
    """The whole text, with "\\n" for every line ending and no byte order mark."""
    blocks = []
    for block in read_blocks(path):
        blocks.append(block)
        if len(blocks) * _BLOCK_CHARACTERS > MAX_HELD_CHARACTERS:
            raise InputError(
                f"{path}: is past the limit of {MAX_HELD_CHARACTERS:,} characters for a file that "
                "is read whole. Check that it is the right one."
            )
    return "".join(blocks)


def read_blocks(path: str, on_progress: OnProgress | None = None) -> Iterator[str]:
    """`read_text`, a little at a time."""
    with _open_text(path) as (text, raw):
        line = 1
        while block := text.read(_BLOCK_CHARACTERS):
            _require_decoded(block, path, line)
            line += block.count("\n")
            if on_progress:
                on_progress(path, raw.tell())
            yield block


def read_json_lines(
    path: str, on_progress: OnProgress | None = None
) -> Iterator[tuple[int, dict[str, Any]]]:
    """The line number, from 1, and the object of each line that is not blank."""
    with _open_text(path) as (text, raw):
        for number, line in enumerate(iter(lambda: text.readline(MAX_HELD_CHARACTERS), ""), 1):
            if len(line) == MAX_HELD_CHARACTERS:
                raise InputError(
                    f"{path}, line {number}: reaches the limit of {MAX_HELD_CHARACTERS:,} "
                    "characters. Split it, or save that document as a .txt file."
                )
            _require_decoded(line, path, number)
            if on_progress:
                on_progress(path, raw.tell())
            # Files that were joined keep their marks inside, and DOS ends a file with Ctrl-Z.
            if content := line.lstrip("\ufeff").strip().rstrip("\x1a"):
                yield number, _parse_object(content, f"{path}, line {number}")


@contextlib.contextmanager
def open_input(path: str) -> Iterator[io.BufferedReader]:
    """Opens a user's file, so that any failure to read it is an `InputError` that names it."""
    try:
        with storage.open_binary(path) as file:
            if not file.seekable():
                raise InputError(f"{path}: is a pipe, which can be read only once. Save it first.")
            yield cast(io.BufferedReader, file)
    except compression.DAMAGE as error:
        raise InputError(f"{path}: damaged or cut off ({error}). Get a whole copy.") from None
    except OSError as error:
        raise InputError(
            f"{path}: cannot be read ({error.strerror or error}). Check the name and the file."
        ) from None


@contextlib.contextmanager
def _open_text(path: str) -> Iterator[tuple[io.TextIOWrapper, io.BufferedReader]]:
    with open_input(path) as raw:
        content = compression.decompressed(raw, path)
        encoding = detect_encoding(content.peek(1024)[:1024], path)
        # Bad bytes become lone surrogates, so that their line can be named.
        errors = "surrogateescape" if encoding == "utf-8-sig" else "surrogatepass"
        try:
            with io.TextIOWrapper(content, encoding, errors) as text:
                yield text, raw
        except UnicodeDecodeError as error:
            raise InputError(
                f"{path}: not valid {encoding.upper()} ({error.reason}). Save it as UTF-8."
            ) from None


def detect_encoding(head: bytes, path: str) -> str:
    for mark, encoding in _ENCODING_BY_MARK.items():
        if head.startswith(mark):
            return encoding
    if b"\0" in head:
        raise InputError(
            f"{path}: holds zero bytes, so it is not text, or is UTF-16 with no byte order mark. "
            "Unpack it if it is an archive, or save it as UTF-8."
        )
    return "utf-8-sig"


def _require_decoded(text: str, path: str, first_line: int) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line = first_line + text.count("\n", 0, error.start)
        raise InputError(f"{path}, line {line}: not valid UTF-8. Save the file as UTF-8.") from None


def _parse_object(line: str, where: str) -> dict[str, Any]:
    fix = 'Write one object a line, such as {"text": "..."}.'
    if not line.startswith("{"):
        raise InputError(f"{where}: not a JSON object. {fix}")
    try:
        return dict(json.loads(line, strict=False))
    except json.JSONDecodeError as error:
        raise InputError(
            f"{where}: not valid JSON ({error.msg}: column {error.colno}). {fix}"
        ) from None
    except (ValueError, RecursionError):
        raise InputError(f"{where}: nested too deeply, or a number is too long. {fix}") from None
