"""Text files as people save them: compressed or not, UTF-8 or UTF-16, with any line ending."""

import codecs
import contextlib
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, cast

from gptmesh import compression, storage
from gptmesh.errors import InputError

MAX_ROW_NESTING = 100
MAX_HELD_CHARACTERS = 1 << 26  # Of a line, of a JSON object, or of a file that is read whole.
_BLOCK_CHARACTERS = 1 << 16
_NESTED = (dict, list, tuple)
_DECODER = json.JSONDecoder(strict=False)
# Files that were joined keep their byte order marks inside, and DOS ends a file with Ctrl-Z.
_NOT_SPACE = re.compile(r"[^\s\ufeff\x1a]")
# What may come next in a file of JSON objects, and the state that it leads to. "" is the end.
_GRAMMAR = {
    "top": {"{": "top", "[": "array", "": "top"},
    "array": {"{": "element", "]": "top"},
    "element": {",": "comma", "]": "top"},
    "comma": {"{": "element"},
}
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


def read_lines(path: str, on_progress: OnProgress | None = None) -> Iterator[str]:
    """Each line, with its "\\n"."""
    with _open_text(path) as (text, raw):
        for number, line in enumerate(iter(lambda: text.readline(MAX_HELD_CHARACTERS), ""), 1):
            if len(line) == MAX_HELD_CHARACTERS:
                raise _too_long(f"{path}, line {number}")
            _require_decoded(line, path, number)
            if on_progress:
                on_progress(path, raw.tell())
            yield line


def read_json_objects(
    path: str, on_progress: OnProgress | None = None
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object with the line on which it starts: in an array, or one after another.

    Python's parser reads one object at a time, since an array may be larger than the memory.
    Streaming parsers built on yajl, such as ijson, refuse NaN and silently change half an emoji.
    """
    blocks, text, start, line, state = read_blocks(path, on_progress), "", 0, 1, "top"

    def read_more() -> bool:
        """Doubles what is held, so that a long object is parsed only a few times."""
        nonlocal text, start
        if (held := len(text) - start) >= MAX_HELD_CHARACTERS:
            raise _too_long(f"{path}, line {line}")
        n_blocks = min(held, MAX_HELD_CHARACTERS - held) // _BLOCK_CHARACTERS + 1
        if more := "".join(itertools.islice(blocks, n_blocks)):
            text, start = text[start:] + more, 0
        return bool(more)

    while True:
        found = _NOT_SPACE.search(text, start)
        end = found.start() if found else len(text)
        line, start = line + text.count("\n", start, end), end
        if not found and read_more():
            continue
        token, end = text[start : start + 1], start + 1
        if token not in _GRAMMAR[state]:
            raise _unexpected(f"{path}, line {line}", text[start : start + 20], state)
        if not token:
            return
        if token == "{":
            try:
                fields, end = _DECODER.raw_decode(text, start)
            except json.JSONDecodeError as error:
                # A block may end inside a string, or inside a shorter token such as -Infinity.
                if (error.pos > len(text) - 16 or "Unterminated" in error.msg) and read_more():
                    continue
                last = line + text.count("\n", start, error.pos)
                near = f"{text[error.pos :][:20]!r}" + f" on line {last}" * (last > line)
                fault = f"{error.msg.removesuffix(' at')} at {near}"
                raise _not_json(f"{path}, line {line}", fault) from None
            except (ValueError, RecursionError):
                raise InputError(
                    f"{path}, line {line}: nested too deeply, or a number is too long. Correct it."
                ) from None
            # Counting brackets is far quicker than walking the object.
            if text.count("[", start, end) + text.count("{", start, end) > MAX_ROW_NESTING:
                require_shallow(fields, f"{path}, line {line}")
            yield line, fields
        line, start, state = line + text.count("\n", start, end), end, _GRAMMAR[state][token]


def _unexpected(where: str, text: str, state: str) -> InputError:
    if not text:
        return _not_json(where, "it is cut off")
    if state == "element":
        return _not_json(where, "a comma or ] is missing")
    if state == "comma" and text[0] == "]":
        return _not_json(where, "the array ends in a comma")
    fix = 'Write each row as {"text": "..."}, one a line or all in one array.'
    if text.startswith(("//", "/*", "#", "```")):
        fix = "Remove it: JSON has no comments or code fences."
    return InputError(f"{where}: not a JSON object, but {text.splitlines()[0]!r}. {fix}")


def _not_json(where: str, fault: str) -> InputError:
    return InputError(f"{where}: not valid JSON ({fault}). Correct it, or get a whole copy.")


def is_nested_past(levels: int, value: Any) -> bool:
    values = [value]
    for _ in range(levels):
        lists = (x.values() if isinstance(x, dict) else x for x in values if isinstance(x, _NESTED))
        if not (values := [x for items in lists for x in items if isinstance(x, _NESTED)]):
            return False
    return True


def require_shallow(value: Any, where: str) -> None:
    """Python's parser accepts rows so deep that the code which walks them overflows the stack."""
    if is_nested_past(MAX_ROW_NESTING, value):
        raise InputError(f"{where}: is nested past {MAX_ROW_NESTING} levels. Check its brackets.")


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
        encoding = _encoding_of(content.peek(1024)[:1024], path)
        # Bad bytes become lone surrogates, so that their line can be named.
        errors = "surrogateescape" if encoding == "utf-8-sig" else "surrogatepass"
        try:
            with io.TextIOWrapper(content, encoding, errors) as text:
                yield text, raw
        except UnicodeDecodeError as error:
            raise InputError(
                f"{path}: not valid {encoding.upper()} ({error.reason}). Save it as UTF-8."
            ) from None


def _encoding_of(head: bytes, path: str) -> str:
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


def decode_text(content: bytes, origin: str) -> str:
    """`read_text`, for bytes that are no file."""
    try:
        text = content.decode(_encoding_of(content[:1024], origin))
    except UnicodeDecodeError:
        raise InputError(f"{origin}: not valid UTF-8. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
