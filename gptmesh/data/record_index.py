"""Where each record of a file lies and what it holds: found in one pass, then kept in a cache."""

import array
import contextlib
import dataclasses
import hashlib
import os
import struct
from typing import IO

import numpy as np
from numpy.typing import NDArray

from gptmesh import storage
from gptmesh.data.example import unmark
from gptmesh.data.records import read_record
from gptmesh.data.text_files import open_input

SMALLEST_CACHED_FILE = 1 << 20  # A smaller file is read about as fast as its index.
_VERSION = 1
_SAMPLE_BYTES = 1 << 16
_HEADER = struct.Struct("<32sqq")  # The file's SHA-256, its largest id, its number of records.


@dataclasses.dataclass(frozen=True)
class RecordIndex:
    sha256: str
    largest_id: int
    offsets: NDArray[np.int64]  # In bytes, for each record.
    lengths: NDArray[np.int64]  # In tokens, for each record.
    eos_positions: NDArray[np.int64]  # In tokens, from the start of the file.


def load_index(path: str, eos_id: int, cache_dir: str | None) -> RecordIndex:
    with open_input(path) as file:
        size = storage.size(path)
        if cache_dir is None or size < SMALLEST_CACHED_FILE:
            return _scan(file, path, size, eos_id)
        cached = storage.join(cache_dir, f"{_cache_key(file, path, size, eos_id)}.index")
        with contextlib.suppress(OSError):
            if storage.exists(cached) and (index := _from_bytes(storage.read_bytes(cached))):
                return index
        index = _scan(file, path, size, eos_id)
    with contextlib.suppress(OSError):  # A cache that cannot be written only costs time.
        storage.make_dirs(cache_dir)
        storage.write_bytes(cached, _to_bytes(index))
    return index


def _scan(file: IO[bytes], path: str, size: int, eos_id: int) -> RecordIndex:
    offsets, lengths, eos_positions = (array.array("q") for _ in range(3))
    digest = hashlib.sha256()
    offset, n_tokens, largest_id = 0, 0, -1
    file.seek(0)
    while offset < size:
        marked, stored = read_record(file, path, len(offsets))
        tokens = unmark(marked)
        digest.update(stored)
        offsets.append(offset)
        lengths.append(len(tokens))
        eos_positions.extend((np.flatnonzero(tokens == eos_id) + n_tokens).tolist())
        largest_id = max(largest_id, int(tokens.max(initial=-1)))
        offset += len(stored)
        n_tokens += len(tokens)
    columns = (np.array(column, np.int64) for column in (offsets, lengths, eos_positions))
    return RecordIndex(digest.hexdigest(), largest_id, *columns)


def _cache_key(file: IO[bytes], path: str, size: int, eos_id: int) -> str:
    """Tells files apart without reading them through."""
    stamp = path if storage.is_remote(path) else os.fstat(file.fileno()).st_mtime_ns
    digest = hashlib.sha256(repr((_VERSION, size, stamp, eos_id)).encode())
    for start in (0, max(0, size - _SAMPLE_BYTES)):
        file.seek(start)
        digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:32]


def _to_bytes(index: RecordIndex) -> bytes:
    header = _HEADER.pack(bytes.fromhex(index.sha256), index.largest_id, len(index.offsets))
    columns = np.concatenate([index.offsets, index.lengths, index.eos_positions])
    body = header + columns.astype("<i8").tobytes()
    return body + hashlib.sha256(body).digest()


def _from_bytes(data: bytes) -> RecordIndex | None:
    """None if the index is damaged."""
    body, checksum = data[:-32], data[-32:]
    if len(body) < _HEADER.size or hashlib.sha256(body).digest() != checksum:
        return None
    sha256, largest_id, n_records = _HEADER.unpack_from(body)
    columns = np.split(np.frombuffer(body, "<i8", offset=_HEADER.size), [n_records, 2 * n_records])
    return RecordIndex(sha256.hex(), largest_id, *columns)
