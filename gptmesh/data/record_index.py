"""Where each record of a file lies and what it holds: found in one pass, then kept in a cache."""

import array
import contextlib
import dataclasses
import hashlib
import logging
import os
import posixpath
import struct
from collections.abc import Sequence
from typing import IO

import numpy as np
from numpy.typing import NDArray

from gptmesh import storage
from gptmesh.data.example import Tokens, unmark, unscored_edges
from gptmesh.data.manifest import INDEXES, RecordFile
from gptmesh.data.records import read_record
from gptmesh.data.token_files import TokenFile
from gptmesh.text_files import open_input

SMALLEST_CACHED_FILE = 1 << 17  # Naming a smaller file's index would read the whole file.
_VERSION = 2
_SAMPLE_BYTES = 1 << 16
_SCANNED_TOKENS = 1 << 22  # Of a token file, at a time.
# The file's SHA-256, its largest id, and its numbers of records and of end-of-text tokens.
_HEADER = struct.Struct("<32sqqq")

# The folders where indexes are looked for, in order, and kept. With none, files are read through.
Caches = str | Sequence[str] | None

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class RecordIndex:
    sha256: str
    largest_id: int
    offsets: NDArray[np.int64]  # In bytes, for each record.
    lengths: NDArray[np.int64]  # In tokens, for each record.
    eos_positions: NDArray[np.int64]  # In tokens, from the start of the file.
    unscored_edges: NDArray[np.int64]  # Likewise: the start and end of each run of marked tokens.


class IndexBuilder:
    """Takes a file's records in order, as they are written or read."""

    def __init__(self, eos_id: int) -> None:
        self.n_records = self.n_bytes = self.n_tokens = 0
        self._eos_id, self._largest_id, self._digest = eos_id, -1, hashlib.sha256()
        self._columns = [array.array("q") for _ in range(4)]
        self._offsets, self._lengths, self._eos_positions, self._unscored_edges = self._columns

    def add(self, marked: Tokens, stored: bytes) -> None:
        tokens = unmark(marked)
        self._digest.update(stored)
        self._offsets.append(self.n_bytes)
        self._lengths.append(len(tokens))
        eos_at = (tokens == self._eos_id).nonzero()[0] + self.n_tokens
        self._eos_positions.extend(eos_at.tolist())
        self._unscored_edges.extend((unscored_edges(marked) + self.n_tokens).tolist())
        self._largest_id = max(self._largest_id, int(tokens.max(initial=-1)))
        self.n_records += 1
        self.n_bytes += len(stored)
        self.n_tokens += len(tokens)

    def finish(self) -> RecordIndex:
        arrays = (np.array(column, np.int64) for column in self._columns)
        return RecordIndex(self._digest.hexdigest(), self._largest_id, *arrays)


def user_caches() -> list[str]:
    """The folder that all of this user's runs share; none for a user without a home."""
    if chosen := os.environ.get("GPTMESH_CACHE"):
        return [storage.join(os.path.expanduser(chosen), INDEXES)]
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [os.path.join(base, "gptmesh", INDEXES)] if os.path.isabs(base) else []


def load_indexes(files: Sequence[RecordFile], eos_id: int, caches: Caches) -> list[RecordIndex]:
    """Says so if more than a little must be read through."""
    found = [_find(file, eos_id, caches) for file in files]
    missing = [file.path for file, index in zip(files, found, strict=True) if index is None]
    if missing and (size := sum(map(storage.size, missing))) >= SMALLEST_CACHED_FILE:
        others = f" and {len(missing) - 1:,} more" if missing[1:] else ""
        logger.info("Indexing %s%s: %s MB to read.", missing[0], others, f"{size / 1e6:,.1f}")
    # Each is looked for again, since another run may be indexing the same files.
    return [index or _load(file, eos_id, caches) for file, index in zip(files, found, strict=True)]


def _load(file: RecordFile, eos_id: int, caches: Caches) -> RecordIndex:
    if index := _find(file, eos_id, caches):
        return index
    name = _cache_name(file, eos_id) if caches else None
    with open_input(file.path) as stream:
        if isinstance(file, TokenFile):
            index = _scan_token_file(stream, file, eos_id)
        else:
            index = _scan(stream, file.path, storage.size(file.path), eos_id)
    if name and name == _cache_name(file, eos_id):  # Else it changed while it was read.
        _store(index, name, _folders(caches))
    return index


def store_beside(path: str, eos_id: int, index: RecordIndex) -> None:
    """For a file that has just been prepared, so that no run needs to read it through."""
    if name := _cache_name(RecordFile(path, index.sha256), eos_id):
        _store(index, name, [_folder_beside(path)])


def _find(file: RecordFile, eos_id: int, caches: Caches) -> RecordIndex | None:
    name = _cache_name(file, eos_id) if caches else None
    if name is None:
        return None
    if file.sha256 and (index := _read(_folder_beside(file.path), name, file.sha256)):
        return index
    folders = _folders(caches)
    for number, folder in enumerate(folders):
        if index := _read(folder, name, file.sha256):
            # A job's other machines see the run's folder, and not this one's own cache.
            _store(index, name, folders[:number])
            return index
    return None


def _folders(caches: Caches) -> Sequence[str]:
    return [caches] if isinstance(caches, str) else caches or []


def _folder_beside(path: str) -> str:
    return storage.join(posixpath.dirname(path), INDEXES)


def _read(folder: str, name: str, sha256: str | None) -> RecordIndex | None:
    try:
        index = _from_bytes(storage.read_bytes(storage.join(folder, name)))
    except OSError:
        return None
    return index if index and sha256 in (None, index.sha256) else None


def _store(index: RecordIndex, name: str, folders: Sequence[str]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):  # A cache that cannot be written only costs time.
            storage.make_dirs(folder)
            storage.write_bytes(storage.join(folder, name), _to_bytes(index))


def _scan(file: IO[bytes], path: str, size: int, eos_id: int) -> RecordIndex:
    builder = IndexBuilder(eos_id)
    while builder.n_bytes < size:
        builder.add(*read_record(file, path, builder.n_records))
    return builder.finish()


def _scan_token_file(stream: IO[bytes], file: TokenFile, eos_id: int) -> RecordIndex:
    edges = file.record_edges()
    digest, largest_id, eos_at = hashlib.sha256(edges.tobytes()), -1, []
    stream.seek(file.header_bytes)
    for start in range(0, file.n_tokens, _SCANNED_TOKENS):
        ids = file.read(stream, min(_SCANNED_TOKENS, file.n_tokens - start))
        digest.update(ids.data)
        largest_id = max(largest_id, int(ids.max()))
        eos_at.append(np.flatnonzero(ids == eos_id) + start)
    columns = file.offset(edges[:-1]), np.diff(edges), np.concatenate(eos_at), np.zeros(0, np.int64)
    return RecordIndex(digest.hexdigest(), largest_id, *columns)


def _cache_name(file: RecordFile, eos_id: int) -> str | None:
    """Tells files apart without reading them through. None for one too small to cache."""
    with open_input(file.path) as stream:
        size = storage.size(file.path)
        if size < SMALLEST_CACHED_FILE:
            return None
        digest = hashlib.sha256(repr((_VERSION, size, _stamp(file, stream), eos_id)).encode())
        if isinstance(file, TokenFile):
            digest.update(repr((file.dtype, file.documents and file.documents[1])).encode())
        for start in (0, max(0, size - _SAMPLE_BYTES)):
            stream.seek(start)
            digest.update(stream.read(_SAMPLE_BYTES))
    return f"{digest.hexdigest()[:32]}.index"


def _stamp(file: RecordFile, stream: IO[bytes]) -> object:
    if storage.is_remote(file.path):
        return file.path, storage.modified_at(file.path)
    status = os.fstat(stream.fileno())
    # Tools copy modification times. Without a digest to go by, use ctime, which they cannot set.
    return status.st_mtime_ns if file.sha256 else (status.st_mtime_ns, status.st_ctime_ns)


def _to_bytes(index: RecordIndex) -> bytes:
    counts = len(index.offsets), len(index.eos_positions)
    header = _HEADER.pack(bytes.fromhex(index.sha256), index.largest_id, *counts)
    columns = [index.offsets, index.lengths, index.eos_positions, index.unscored_edges]
    body = header + np.concatenate(columns).astype("<i8").tobytes()
    return body + hashlib.sha256(body).digest()


def _from_bytes(data: bytes) -> RecordIndex | None:
    """None if the index is damaged."""
    body, checksum = data[:-32], data[-32:]
    if len(body) < _HEADER.size or hashlib.sha256(body).digest() != checksum:
        return None
    sha256, largest_id, n_records, n_eos = _HEADER.unpack_from(body)
    edges = np.cumsum([n_records, n_records, n_eos])
    columns = np.split(np.frombuffer(body, "<i8", offset=_HEADER.size), edges)
    return RecordIndex(sha256.hex(), largest_id, *columns)
