"""`dataset.json`, the file that describes a prepared folder and marks it as finished."""

import dataclasses
import json
import re
import zlib
from typing import Any

from gptmesh import ownership, storage
from gptmesh.errors import InputError, require_known_version

MANIFEST = "dataset.json"
TOKENIZER = "tokenizer.json"
INDEXES = "indexes"
UNFINISHED = "unfinished"  # Stands in a folder while it is being prepared.
FORMAT_VERSION = 3
_FILE_NAME = re.compile(r"(train|eval)-\d+\.tfrecords")


@dataclasses.dataclass(frozen=True)
class RecordFile:
    path: str
    sha256: str | None = None


@dataclasses.dataclass(frozen=True)
class Part:
    """The training or the validation part."""

    n_documents: int
    n_tokens: int
    files: dict[str, str]  # The SHA-256 of each file, by name. Names sort in the stream's order.

    def files_in(self, folder: str) -> tuple[RecordFile, ...]:
        return tuple(RecordFile(storage.join(folder, x), self.files[x]) for x in sorted(self.files))


@dataclasses.dataclass(frozen=True)
class Manifest:
    n_vocab: int
    eos_id: int
    train: Part
    eval: Part
    source: dict[str, Any]  # What it was made from, so that the work need not be done twice.
    bos_id: int | None = None  # Stands before each document.
    format_version: int = FORMAT_VERSION
    # Text is one stream. An example is a record, and a preference two: chosen and rejected.
    shape: str = "text"

    def checksum(self) -> int:
        """Of the content, so that an editor may lay the file out anew."""
        content = dataclasses.asdict(self)
        if self.shape == "text":
            del content["shape"]
        if self.format_version == 1:
            del content["bos_id"], content["format_version"]
        return zlib.crc32(json.dumps(content, sort_keys=True).encode())

    def write(self, folder: str) -> None:
        header = {
            "format_version": self.format_version,
            # With these three it is also a dataset config as GPT-Neo knows them.
            "path": "train-*.tfrecords",
            "eval_path": "eval-*.tfrecords" if self.eval.files else "",
            "tokenizer_path": TOKENIZER,
            "crc32": self.checksum(),
        }
        storage.write_json(storage.join(folder, MANIFEST), header | dataclasses.asdict(self))


def parse_manifest(fields: Any, path: str) -> Manifest:
    try:
        require_known_version(path, version := fields["format_version"], FORMAT_VERSION)
        parts = Part(**fields["train"]), Part(**fields["eval"])
        n_vocab, eos_id = fields["n_vocab"], fields["eos_id"]
        bos_id = None if version == 1 else fields["bos_id"]
        source, shape = dict(fields["source"]), fields.get("shape", "text")
        manifest = Manifest(n_vocab, eos_id, *parts, source, bos_id, version, shape)
        names_are_ours = all(_FILE_NAME.fullmatch(name) for p in parts for name in p.files)
        if names_are_ours and fields["crc32"] == manifest.checksum():
            return manifest
    except (LookupError, TypeError, ValueError, AttributeError):
        pass
    raise InputError(
        f"{path}: is not as `gptmesh prepare` wrote it. Restore it, or prepare the data again."
    )


def require_not_unfinished(folder: str) -> None:
    flag, manifest = storage.join(folder, UNFINISHED), storage.join(folder, MANIFEST)
    if ownership.is_own(flag, ownership.EMPTY) and not storage.exists(manifest):
        raise InputError(
            f"{folder}: its preparation has not finished. If that is no longer running, remove "
            "the folder and prepare it again."
        )
