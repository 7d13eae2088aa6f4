"""Recognises a compressed stream by its first bytes, and reads it as a plain one."""

import bz2
import gzip
import io
import lzma
import re
import sys
from collections.abc import Callable
from typing import Any

from gptmesh.errors import InputError

SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
MAX_EXPANSION = 500  # Text shrinks to a third or so, and to a twentieth at the very best.
FREE_EXPANSION_BYTES = 1 << 23

_HEAD_BYTES = 10  # Enough to tell the formats apart, and shorter than any whole archive.
_BLOCK_BYTES = 1 << 16


def decompressed(file: io.BufferedReader, path: str) -> io.BufferedReader:
    """Reading a damaged or cut stream raises `EOFError`."""
    head = file.peek(_HEAD_BYTES)
    for magic, reader in _READERS.items():
        if re.match(magic, head):
            return io.BufferedReader(_Checked(reader(file), file, path), _BLOCK_BYTES)
    if len(head) < _HEAD_BYTES and path.lower().endswith(SUFFIXES):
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


_READERS: dict[bytes, Callable[[io.BufferedReader], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _zstd_reader,  # A data or a skippable frame.
    rb"\xfd7zXZ\x00": lambda file: _Streams(file, lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ)),
    rb"BZh\d(1AY&SY|\x17rE8P\x90)": lambda file: _Streams(file, bz2.BZ2Decompressor),
}
