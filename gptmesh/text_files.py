"""Text files as people save them: compressed or not, UTF-8 or UTF-16, with any line ending."""

import codecs
import contextlib
import io
import itertools
import json
import re
from collections.abc import Callable, Generator, Iterator
from typing import Any, cast

from gptmesh import compression, storage
from gptmesh.errors import InputError

MAX_ROW_NESTING = 100
MAX_HELD_CHARACTERS = 1 << 26  # Of a line, of a JSON object, or of a file that is read whole.
_BLOCK_CHARACTERS = 1 << 16
_TOO_DEEP = "nested too deeply, or a number is too long."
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


def read_lines(path: str, on_progress: OnProgress | None = None) -> Generator[str, None, None]:
    """Each line, with its "\\n"."""
    with _open_text(path) as (text, raw):
        for number, line in enumerate(iter(lambda: text.readline(MAX_HELD_CHARACTERS), ""), 1):
            if len(line) == MAX_HELD_CHARACTERS:
                raise _too_long(f"{path}, line {number}")
            _require_decoded(line, path, number)
            if on_progress:
                on_progress(path, raw.tell())
            yield line


def read_json_lines(
    path: str, on_progress: OnProgress | None = None
) -> Iterator[tuple[int, dict[str, Any]]]:
    """The line number, from 1, and the object of each line that is not blank."""
    for number, line in enumerate(read_lines(path, on_progress), 1):
        # Files that were joined keep their marks inside, and DOS ends a file with Ctrl-Z.
        if content := line.lstrip("\ufeff").strip().rstrip("\x1a"):
            yield number, _parse_object(content, f"{path}, line {number}")


def read_json_objects(
    path: str, on_progress: OnProgress | None = None
) -> Iterator[tuple[int, dict[str, Any]]]:
    """The first line and the value of each object: in an array, or one after another."""
    cursor = _JsonCursor(path, read_blocks(path, on_progress))
    while cursor.peek():
        if not cursor.take("["):
            yield cursor.read_object()
        elif not cursor.take("]"):
            yield cursor.read_object()
            while cursor.take(","):
                yield cursor.read_object()
            if not cursor.take("]"):
                raise cursor.fault("a comma or ] is missing")


class _JsonCursor:
    """Holds one object's text at a time, since an array may be larger than the memory."""

    _SPACE = re.compile(r"[ \t\n\ufeff\x1a]*")
    _DECODER = json.JSONDecoder(strict=False)

    def __init__(self, path: str, blocks: Iterator[str]) -> None:
        self._path, self._blocks, self._text, self._position, self._line = path, blocks, "", 0, 1

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            space = self._SPACE.match(self._text, self._position)
            assert space
            self._move_to(space.end())
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._position += found
        return found

    def read_object(self) -> tuple[int, dict[str, Any]]:
        if (first := self.peek()) in ("", "]"):
            raise self.fault("the array ends in a comma" if first else "it is cut off")
        where, line = f"{self._path}, line {self._line}", self._line
        if first != "{":
            start = self._text[self._position : self._position + 20]
            raise _no_object(where, start, 'Write each row as {"text": "..."}.')
        while True:
            try:
                fields, end = self._DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                if len(self._text) - self._position >= MAX_HELD_CHARACTERS:
                    raise _too_long(where) from None
                # No escape, literal or exponent is so long that its start lies further back.
                may_go_on = error.pos > len(self._text) - 16 or "Unterminated" in error.msg
                if not (may_go_on and self._read_more()):
                    self._move_to(error.pos)
                    raise self.fault(error.msg.removesuffix(" at")) from None
            except (ValueError, RecursionError):
                raise InputError(f"{where}: {_TOO_DEEP} Correct it.") from None
            else:
                require_shallow(fields, where)
                self._move_to(end)
                return line, fields

    def fault(self, what: str) -> InputError:
        return InputError(
            f"{self._path}, line {self._line}: not valid JSON ({what}). Correct it, or get a "
            "whole copy."
        )

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """As much again as is held, so that a long object is parsed only a few times."""
        n_blocks = max(1, (len(self._text) - self._position) // _BLOCK_CHARACTERS)
        if more := "".join(itertools.islice(self._blocks, n_blocks)):
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)


def is_nested_past(levels: int, value: Any) -> bool:
    containers = [value]
    for _ in range(levels):
        items = (x.values() if isinstance(x, dict) else x for x in containers if _is_container(x))
        if not (containers := list(filter(_is_container, itertools.chain.from_iterable(items)))):
            return False
    return True


def _is_container(value: Any) -> bool:
    return isinstance(value, (dict, list, tuple))


def require_shallow(value: Any, where: str) -> None:
    """Code that walks a row recurses, and Python's parser takes far deeper ones than that can."""
    if is_nested_past(MAX_ROW_NESTING, value):
        raise InputError(f"{where}: is nested past {MAX_ROW_NESTING} levels. Check its brackets.")


def _no_object(where: str, text: str, fix: str) -> InputError:
    if text.startswith(("//", "/*", "#", "```")):
        fix = "Remove it: JSON has no comments or code fences."
    return InputError(f"{where}: not a JSON object, but {text.splitlines()[0][:20]!r}. {fix}")


def _too_long(where: str) -> InputError:
    return InputError(
        f"{where}: reaches the limit of {MAX_HELD_CHARACTERS:,} characters. Split it, or save "
        "that document as a .txt file."
    )


@contextlib.contextmanager
def open_input(path: str) -> Iterator[io.BufferedReader]:
    """Opens a user's file, so that any failure to read it is an `InputError` that names it."""
    try:
        with storage.open_binary(path) as file:
            if not file.seekable():
                raise InputError(f"{path}: is a pipe, which can be read only once. Save it first.")
            yield cast(io.BufferedReader, file)
    except EOFError as error:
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
        raise _no_object(where, line, fix)
    try:
        fields = dict(json.loads(line, strict=False))
    except json.JSONDecodeError as error:
        raise InputError(
            f"{where}: not valid JSON ({error.msg}: column {error.colno}). {fix}"
        ) from None
    except (ValueError, RecursionError):
        raise InputError(f"{where}: {_TOO_DEEP} {fix}") from None
    if line.count("[") + line.count("{") > MAX_ROW_NESTING:  # Counting is far quicker.
        require_shallow(fields, where)
    return fields


def decode_text(content: bytes, origin: str) -> str:
    """`read_text`, for bytes that are no file."""
    try:
        text = content.decode(detect_encoding(content[:1024], origin))
    except UnicodeDecodeError:
        raise InputError(f"{origin}: not valid UTF-8. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
