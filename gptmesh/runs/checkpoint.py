"""One checkpoint: a folder of slices of arrays, which any layout can read back.

`manifest.json` is written last, and says where each slice lies and what its checksum is. A folder
without one is an unfinished save, so nothing rests on renaming a folder. Each process of a job
writes a file of its own, and the chief the manifest. With adapters, the frozen weights lie in the
run's base, a folder of the same format.
"""

import dataclasses
import json
import math
import os
import time
import weakref
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

import numpy as np

from gptmesh import ownership, storage
from gptmesh.cluster import machine
from gptmesh.cluster.members import ALONE, Cluster
from gptmesh.config import Config
from gptmesh.config.run_folder import with_later_keys
from gptmesh.errors import InputError, RunError, require_known_version
from gptmesh.mesh.regions import Region, in_bands, overlap, shape_of, within
from gptmesh.model.weights import Shape, Weights, weight_specs, whole
from gptmesh.runs.narrow_arrays import Encoding, decode, encode, encoded_size, integer_encodings
from gptmesh.tokenizer import Tokenizer
from gptmesh.tokenizer.settings import SENTENCEPIECE_FILE, Settings
from gptmesh.version import __version__

FORMAT_VERSION = 4
MANIFEST = "manifest.json"
TOKENIZER = "tokenizer.json"
BASE_FOLDER = "frozen-base"
_ARRAYS = "arrays-{:d}.bin"  # One for each writer.
_CACHE_SHARE = 0.25  # The share of free memory that may cache verified weights.

Piece = tuple[str, Region, np.ndarray]
_Index = dict[str, list[dict[str, Any]]]


class DamagedCheckpoint(InputError):
    """A checkpoint that was finished once, and no longer reads."""


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A point to start from: weights (and any slots), their step, and what hooks remember."""

    weights: Weights
    step: int = 0
    memory: Mapping[str, Any] = dataclasses.field(default_factory=dict)


def base_path(model_path: str) -> str:
    # A level down, so that it can be replaced while the folder above is locked.
    return storage.join(model_path, BASE_FOLDER, "weights")


def write_checkpoint(
    folder: str,
    pieces: Iterable[Piece],
    *,
    config: Config,
    step: int = 0,
    tokenizer: Tokenizer | None = None,
    memory: Mapping[str, Any] = {},
    writers: Cluster = ALONE,
    base: int | None = None,
) -> None:
    """The writers' `pieces` must cover each array. A save that fails is never finished.

    Several writers need a folder that was cleared before any began. They coordinate only
    through its files, so this can run beside training. `base` is the digest of the run's base, if
    that holds the frozen weights.
    """
    if writers.size == 1:
        ownership.make_room(folder, ownership.CHECKPOINT)
    try:
        storage.make_dirs(folder)
        arrays = _write_arrays(folder, writers.index, pieces, integer_encodings(config))
        if not writers.is_chief:
            index = storage.join(folder, f"arrays-{writers.index}.json")
            storage.write_bytes(index, json.dumps(arrays).encode())
            return
        for other in range(1, writers.size):
            index = storage.join(folder, f"arrays-{other}.json")
            while not storage.exists(index):  # If that writer dies, so does this process.
                time.sleep(0.02)
            for name, parts in storage.read_json(index).items():
                arrays.setdefault(name, []).extend(parts)
            ownership.remove(index, ownership.FILE)
        manifest = {
            "gptmesh_version": __version__,
            "step": step,
            "saved_at": time.time(),
            "config": config.to_dict(),
            "memory": memory,
            "arrays": arrays,
        }
        if base is not None:
            manifest["base"] = base
        if tokenizer:
            content = tokenizer.to_json().encode()
            storage.write_bytes(storage.join(folder, TOKENIZER), content)
            manifest["tokenizer_crc32"] = zlib.crc32(content)
            manifest["tokenizer_settings"] = tokenizer.settings.to_dict()
            if content := tokenizer.settings.sentencepiece or b"":
                storage.write_bytes(storage.join(folder, SENTENCEPIECE_FILE), content)
                manifest["sentencepiece_crc32"] = zlib.crc32(content)
        crc32 = _checksum(manifest, FORMAT_VERSION)
        stamped = {"format_version": FORMAT_VERSION, "crc32": crc32, **manifest}
        storage.write_bytes(storage.join(folder, MANIFEST), json.dumps(stamped).encode())
    except BaseException as error:
        if writers.size == 1:
            ownership.remove(folder, ownership.CHECKPOINT)
        if isinstance(error, OSError):
            error.filename = error.filename or folder
        raise


def _write_arrays(
    folder: str, writer: int, pieces: Iterable[Piece], integers: Mapping[str, Encoding]
) -> _Index:
    arrays: _Index = {}
    offset = 0
    with storage.open_binary(storage.join(folder, _ARRAYS.format(writer)), "wb") as file:
        for name, region, value in _in_bands(pieces):
            if not np.isfinite(value).all():
                raise RunError(f'"{name}" is not finite, so it was not saved. Lower "lr".')
            content, encoding = encode(value, region, integers.get(name))
            file.write(content)
            bounds, crc32 = [[part.start, part.stop] for part in region], zlib.crc32(content)
            piece = {"bounds": bounds, "writer": writer, "offset": offset, "crc32": crc32}
            arrays.setdefault(name, []).append({**piece, **encoding})
            offset += content.nbytes
        storage.sync(file)
    return arrays


def _in_bands(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """A piece is read and checked whole, so large ones are cut up."""
    for name, region, value in pieces:
        for band in in_bands(region):
            yield name, band, np.asarray(value[within(band, region)])


def _checksum(manifest: Mapping[str, Any], version: int) -> int:
    """From version 2 on it covers the version, so that a damaged one cannot pass for another."""
    return zlib.crc32(json.dumps(manifest if version == 1 else [version, manifest]).encode())


def _region_of(piece: Mapping[str, Any]) -> Region:
    return tuple(slice(*bounds) for bounds in piece["bounds"])


class Checkpoint:
    """Reads the manifest at once, and each slice when it is asked for."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._files: dict[str, IO[bytes]] = {}
        # Verified pieces by file and offset, each cached until no element of it is left unread.
        self._cache: dict[tuple[str, int], tuple[bytes, int]] = {}
        self._manifest = self._read_manifest()
        self.step: int = self._manifest["step"]
        self.saved_at: float = self._manifest["saved_at"]
        self.memory: dict[str, Any] = self._manifest["memory"]
        self.has_base = "base" in self._manifest
        self._arrays: _Index = {}
        if self.has_base:
            # By name and not through "..", since `checkpoints` may be a link to another disk.
            base = Checkpoint(base_path(os.path.dirname(os.path.dirname(folder.rstrip("/")))))
            if base.digest != self._manifest["base"]:
                raise DamagedCheckpoint(f"{base.folder}: is not the base of {folder}.")
            self._arrays = base._arrays
        for name, pieces in self._manifest["arrays"].items():
            self._arrays[name] = [
                piece | {"path": storage.join(folder, _ARRAYS.format(piece["writer"]))}
                for piece in pieces
            ]
        self.shapes: dict[str, Shape] = {
            name: tuple(
                max(stop for _, stop in axis)
                for axis in zip(*(piece["bounds"] for piece in pieces), strict=True)
            )
            for name, pieces in self._arrays.items()
        }

    @property
    def digest(self) -> int:
        """A checksum of its own arrays' offsets and checksums."""
        return zlib.crc32(json.dumps(self._manifest["arrays"]).encode())

    @property
    def config(self) -> Config:
        return Config.from_dict(with_later_keys(self._manifest["config"]), self.folder)

    def tokenizer(self) -> Tokenizer | None:
        if "tokenizer_crc32" not in self._manifest:
            return None
        path = storage.join(self.folder, TOKENIZER)
        content = self._read(path, 0, -1, self._manifest["tokenizer_crc32"])
        config = self.config
        # Version 1 has no settings, and its runs added no BOS token.
        settings = Settings.from_dict(self._manifest.get("tokenizer_settings", {}))
        if (crc32 := self._manifest.get("sentencepiece_crc32")) is not None:
            path = storage.join(self.folder, SENTENCEPIECE_FILE)
            settings = dataclasses.replace(settings, sentencepiece=self._read(path, 0, -1, crc32))
        tokenizer = Tokenizer.from_json(content.decode(), config.eos_id, settings)
        return tokenizer.with_context(max(settings.context, config.n_ctx))

    def snapshot(self) -> Snapshot:
        return Snapshot(self, self.step, self.memory)

    def read(self, name: str, region: Region | None = None) -> np.ndarray:
        region = region or whole(self.shapes[name])
        result = np.empty([part.stop - part.start for part in region], np.float32)
        for piece in self._arrays[name]:
            held = _region_of(piece)
            if (both := overlap(region, held)) is not None:
                result[within(both, region)] = self._take(piece, within(both, held))
        return result

    def verify(self, readers: Cluster = ALONE, weights_only: bool = False) -> None:
        """Raises `DamagedCheckpoint` unless this reader's share of it reads.

        `weights_only` skips the optimizer's state, and caches what it reads if memory allows.
        """
        self.tokenizer()
        names, room = weight_specs(self.config) if weights_only else self._arrays, 0.0
        if weights_only and readers.size == 1:  # A rank verifies other pieces than it loads.
            room = _CACHE_SHARE * (machine.usable_memory() - machine.memory_in_use())
        pieces = [piece for name in names for piece in self._arrays.get(name, ())]
        for piece in pieces[readers.index :: readers.size]:
            content, size = self._read_piece(piece), math.prod(shape_of(_region_of(piece)))
            room -= len(content)
            if size and room >= 0:
                self._cache[piece["path"], piece["offset"]] = content, size

    def _take(self, piece: Mapping[str, Any], part: Region) -> np.ndarray:
        key = piece["path"], piece["offset"]
        cached = self._cache.pop(key, None)
        content, unread = cached or (self._read_piece(piece), 0)
        if (unread := unread - math.prod(shape_of(part))) > 0:
            self._cache[key] = content, unread
        return decode(content, _region_of(piece), piece)[part]

    def _read_piece(self, piece: Mapping[str, Any]) -> bytes:
        size = encoded_size(_region_of(piece), piece)
        return self._read(piece["path"], piece["offset"], size, piece["crc32"])

    def _read(self, path: str, offset: int, size: int, crc32: int) -> bytes:
        try:
            if path not in self._files:
                # Kept open, so that it stays readable if a trainer prunes it meanwhile.
                self._files[path] = storage.open_binary(path)
                weakref.finalize(self, self._files[path].close)
            self._files[path].seek(offset)
            content = self._files[path].read(size)
        except FileNotFoundError:
            raise DamagedCheckpoint(f"{path}: is missing.") from None
        if zlib.crc32(content) != crc32:
            fault = "cut short" if len(content) < size else "corrupt"
            raise DamagedCheckpoint(f"{path}: is {fault}.")
        return content

    def _read_manifest(self) -> dict[str, Any]:
        path = storage.join(self.folder, MANIFEST)
        try:
            manifest = dict(json.loads(storage.read_bytes(path)))
            version, crc32 = manifest.pop("format_version"), manifest.pop("crc32")
        except (FileNotFoundError, ValueError, KeyError, TypeError, RecursionError):
            raise DamagedCheckpoint(f"{path}: is missing, cut short or corrupt.") from None
        if is_numbered := type(version) is int and version >= 1:
            require_known_version(path, version, FORMAT_VERSION)
        if not is_numbered or crc32 != _checksum(manifest, version):
            raise DamagedCheckpoint(f"{path}: is corrupt.")
        return manifest
