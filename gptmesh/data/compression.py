"""Recognises a compressed stream by its first bytes, and reads it as a plain one."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from typing import Any

import zstandard

SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
DAMAGE = (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError, zstandard.ZstdError)

_ZSTD_FRAME = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # Data, or skippable.
_ZSTD_FEED = 1024  # Bytes at a time. They expand 32,768-fold at most, which bounds memory.


def decompressed(file: io.BufferedReader) -> Any:
    """A buffered binary stream. Reading a damaged one raises one of `DAMAGE`."""
    head = file.peek(10)
    if head.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    if _ZSTD_FRAME.match(head):
        return io.BufferedReader(_ZstdReader(file))
    if head.startswith(b"\xfd7zXZ\x00"):
        return lzma.LZMAFile(file)
    if re.match(rb"BZh\d1AY&SY", head):
        return bz2.BZ2File(file)
    return file


class _ZstdReader(io.RawIOBase):
    """The library's own stream reader takes a cut-off file for a whole one."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file = file
        self._decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)
        self._frame = self._decompressor.decompressobj()
        self._ready = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            if self._frame.eof:
                data = self._frame.unused_data or self._file.read(_ZSTD_FEED)
                if not data:
                    return 0
                self._frame = self._decompressor.decompressobj()
            elif not (data := self._file.read(_ZSTD_FEED)):
                raise EOFError("the file ends inside a frame")
            self._ready = memoryview(self._frame.decompress(data))
        count = min(len(buffer), len(self._ready))
        buffer[:count] = self._ready[:count]
        self._ready = self._ready[count:]
        return count
