"""Text files as people save them: compressed or not, UTF-8 or UTF-16, with any line ending."""

import bz2
import codecs
import contextlib
import gzip
import io
import itertools
import json
import lzma
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, cast

from gptmesh import storage
from gptmesh.errors import InputError

COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
MAX_EXPANSION = 500  # Text shrinks to a third or so, and to a twentieth at the very best.
FREE_EXPANSION_BYTES = 1 << 23
MAX_ROW_NESTING = 100
MAX_HELD_CHARACTERS = 1 << 26  # Of a line, of a JSON object, or of a file that is read whole.
_BLOCK_CHARACTERS = _BLOCK_BYTES = 1 << 16
_HEAD_BYTES = 10  # Enough to tell the compressed formats apart, and shorter than any whole archive.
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


def read_blocks(
    path: str, on_progress: OnProgress | None = None, by_line: bool = False
) -> Iterator[str]:
    """`read_text`, a little or a line at a time."""
    with open_input(path) as raw:
        content, line = decompressed(raw, path), 1
        encoding = _encoding_of(content.peek(1024), path)
        # Bad bytes become lone surrogates, which `encode` finds, so that their line can be named.
        errors = "surrogateescape" if encoding == "utf-8-sig" else "surrogatepass"
        try:
            with io.TextIOWrapper(content, encoding, errors) as text:
                read = text.readline if by_line else text.read
                while block := read(MAX_HELD_CHARACTERS if by_line else _BLOCK_CHARACTERS):
                    if len(block) == MAX_HELD_CHARACTERS:
                        raise _too_long(f"{path}, line {line}")
                    block.encode()
                    line += block.count("\n")
                    if on_progress:
                        on_progress(path, raw.tell())
                    yield block
        except UnicodeEncodeError as error:
            line += block.count("\n", 0, error.start)
            raise InputError(f"{path}, line {line}: not valid UTF-8. Save it as UTF-8.") from None
        except UnicodeDecodeError:
            raise InputError(f"{path}: not valid {encoding.upper()}. Save it as UTF-8.") from None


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
            fault = f"at {text[start : start + 20]!r}" if token else "it is cut off"
            raise _not_json(f"{path}, line {line}", fault)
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
                fault = "nested too deeply, or a number is too long"
                raise _not_json(f"{path}, line {line}", fault) from None
            # Counting brackets is far quicker than walking the object.
            if text.count("[", start, end) + text.count("{", start, end) > MAX_ROW_NESTING:
                require_shallow(fields, f"{path}, line {line}")
            yield line, fields
        line, start, state = line + text.count("\n", start, end), end, _GRAMMAR[state][token]


def _not_json(where: str, fault: str) -> InputError:
    return InputError(
        f'{where}: not valid JSON rows ({fault}). Write each as an object, like {{"text": "a"}}, '
        "one a line or all in one array, with no comments or code fences."
    )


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


def _encoding_of(head: bytes, path: str) -> str:
    for mark, encoding in _ENCODING_BY_MARK.items():
        if head.startswith(mark):
            return encoding
    if b"\0" in head[:1024]:
        raise InputError(
            f"{path}: holds zero bytes, so it is not text, or is UTF-16 with no byte order mark. "
            "Unpack an archive, save a spreadsheet or a database as CSV, and a text as UTF-8."
        )
    return "utf-8-sig"


def decode_text(content: bytes, origin: str) -> str:
    """`read_text`, for bytes that are no file."""
    try:
        text = content.decode(_encoding_of(content, origin))
    except UnicodeDecodeError:
        raise InputError(f"{origin}: not valid UTF-8. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def decompressed(file: io.BufferedReader, path: str) -> io.BufferedReader:
    """Tells the format by its first bytes. Reading a damaged or cut stream raises `EOFError`."""
    head = file.peek(_HEAD_BYTES)
    for magic, reader in _DECOMPRESSORS.items():
        if re.match(magic, head):
            return io.BufferedReader(_Checked(reader(file), file, path), _BLOCK_BYTES)
    if len(head) < _HEAD_BYTES and path.lower().endswith(COMPRESSED):
        raise EOFError(f"it has {len(head)} bytes")
    return file  # Whatever its name: a browser may unpack a download and keep the suffix.


def require_plausible_expansion(unpacked: int, packed: int, path: str) -> None:
    if unpacked > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * packed):
        raise InputError(
            f"{path}: unpacks to over {MAX_EXPANSION} times its size, as no real text does. "
            "If it is the right file, save it uncompressed."
        )


class _Checked(io.RawIOBase):
    """Gives all codecs' errors one type, and stops a decompression bomb."""

    def __init__(self, content: Any, file: io.BufferedReader, path: str) -> None:
        self._content, self._file, self._path, self._n_read = content, file, path, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._content.read(len(buffer))
        except Exception as error:
            if isinstance(error, MemoryError) or getattr(error, "errno", None):
                raise  # The machine failed, and the file may be whole.
            raise EOFError(error) from None
        self._n_read += len(data)
        require_plausible_expansion(self._n_read, self._file.tell(), self._path)
        buffer[: len(data)] = data
        return len(data)


class _Streams:
    """Concatenated bzip2 or xz streams.

    `bz2.open` and `lzma.open` take a damaged later stream for trailing junk, and drop it silently.
    """

    def __init__(self, file: io.BufferedReader, new_stream: Callable[[], Any]) -> None:
        self._file, self._new_stream, self._stream = file, new_stream, new_stream()

    def read(self, size: int) -> bytes:
        while True:
            data = b""
            if self._stream.eof:
                data = self._stream.unused_data
                while not (data := data.lstrip(b"\0")):  # Xz allows zeros between streams.
                    if not (data := self._file.read(_BLOCK_BYTES)):
                        return b""
                self._stream = self._new_stream()
            elif self._stream.needs_input and not (data := self._file.read(_BLOCK_BYTES)):
                raise EOFError("the file ends inside a stream")
            if content := self._stream.decompress(data, size):
                return content


def _zstd_reader(file: io.BufferedReader) -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    # Large dumps are made with `zstd --long=31`, which the default limit refuses.
    return zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31})


_DECOMPRESSORS: dict[bytes, Callable[[io.BufferedReader], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _zstd_reader,  # A data or a skippable frame.
    rb"\xfd7zXZ\x00": lambda file: _Streams(file, lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ)),
    rb"BZh\d(1AY&SY|\x17rE8P\x90)": lambda file: _Streams(file, bz2.BZ2Decompressor),
}
