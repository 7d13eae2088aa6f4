"""Tar archives of text files, the form in which OpenWebText comes."""

import tarfile
from collections.abc import Iterator
from typing import NamedTuple

from gptmesh import compression
from gptmesh.config.messages import show
from gptmesh.data.readers.containers import READERS
from gptmesh.errors import InputError
from gptmesh.text_files import MAX_HELD_CHARACTERS, OnProgress, decode_text, open_input

_MAGIC, _MAGIC_OFFSET = b"ustar", 257
# Among texts, such as source code, a file with one of these suffixes may be just another text.
MAYBE_ROWS = (".json", ".csv", ".tsv")
_NOT_PLAIN_TEXT = (*(READERS.keys() - set(MAYBE_ROWS)), *compression.SUFFIXES)


class Member(NamedTuple):
    name: str
    origin: str  # The archive and the name, for messages.
    text: str


def is_archive(path: str) -> bool:
    """By content: OpenWebText's are named `.xz` alone."""
    with open_input(path) as raw:
        header = compression.decompressed(raw, path).read(tarfile.BLOCKSIZE)
    return bool(header.startswith(_MAGIC, _MAGIC_OFFSET) and b"\0" in header)


def read_archive(path: str, on_progress: OnProgress | None = None) -> Iterator[Member]:
    """Each file in it that is neither hidden nor empty."""
    with open_input(path) as raw:
        content = compression.decompressed(raw, path)
        try:
            with tarfile.open(fileobj=content, mode="r|", bufsize=tarfile.BLOCKSIZE) as archive:
                while member := archive.next():
                    archive.members.clear()  # type: ignore[attr-defined]  # Bounds memory.
                    if member.isfile() and not _is_hidden(member.name):
                        origin = f"{path}, file {show(member.name)}"
                        if text := _read_member(archive, member, origin):
                            yield Member(member.name, origin, text)
                    if on_progress:
                        on_progress(path, raw.tell())
            # `tarfile` takes a damaged header for the end. A true end is followed by zeros.
            rest = content.read(tarfile.BLOCKSIZE)
            if not rest:
                raise EOFError("it has no end marker")
            while rest:
                if rest.strip(b"\0"):
                    raise EOFError("a file's header is corrupt")
                rest = content.read(1 << 16)
        except tarfile.TarError as error:
            raise EOFError(error) from None  # `open_input` names the file.


def _is_hidden(name: str) -> bool:
    parts = set(name.split("/")) - {".", ".."}
    return any(part.startswith(".") or part == "__MACOSX" for part in parts)


def _read_member(archive: tarfile.TarFile, member: tarfile.TarInfo, origin: str) -> str:
    if member.size > MAX_HELD_CHARACTERS:
        raise InputError(
            f"{origin}: is over the limit of {MAX_HELD_CHARACTERS:,} bytes for a file in an "
            "archive. Unpack the archive."
        )
    file = archive.extractfile(member)
    assert file is not None
    content = file.read()
    if member.name.lower().endswith(_NOT_PLAIN_TEXT):
        raise InputError(f"{origin}: is not plain text. Unpack the archive.")
    return decode_text(content, origin)
