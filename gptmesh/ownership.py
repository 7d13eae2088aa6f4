"""Which files are gptmesh's own. Nothing is removed, replaced or moved except through here.

A layout says what gptmesh writes at a path. For a file it is a pattern that the file's first bytes
match. For a folder it maps patterns of names to their layouts, in the order of removal, so what
says that a folder is whole comes first. Anything else is the user's, and so is every link.
"""

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping
from typing import TypeAlias

from gptmesh import storage
from gptmesh.errors import InputError

Folder: TypeAlias = Mapping[str, "Layout"]
Layout: TypeAlias = "bytes | Folder"

FILE = b""  # Any content: it is known by its name alone.
EMPTY = rb"\Z"
# A log has a line of ours near its start, or only what a kill left of the first.
LOG = rb'(?s)(.*\n)?[^\w\n]*step"|\W*s?t?e?p?\Z'
VERSIONED = rb'\W*format_version"|\Z'  # A copy that was killed may be empty.
STEP_NOTE = rb'\W*step"'
BEST_NOTE = rb'\W*folder"'
PROFILE = rb'\W*traceEvents"'
TRACKER_ID = rb"[0-9a-f]{32}\s*\Z"
OWNER_NOTE = rb'\W*real_path"'
REPORT = rb"<!doctype html>\n<!-- Written by gptmesh report\. -->\n"

LOCKS: Folder = {r"\.lock": EMPTY, r"lease-[0-9a-f]{32}\.json": FILE}
CHECKPOINT: Folder = {
    r"manifest\.json": FILE,
    r"arrays-\d+\.(bin|json)|tokenizer\.(json|model)": FILE,
}
CHECKPOINTS: Folder = {r"step-\d+": CHECKPOINT}
TOKENIZER: Folder = {r"tokenizer\.json": FILE, r"tokenizer\.settings\.json": VERSIONED}
INDEXES: Folder = {r"[0-9a-f]{32}\.index": FILE}
PREPARED: Folder = {
    r"dataset\.json": FILE,
    r"(train|eval)-\d+\.tfrecords": FILE,
    **TOKENIZER,
    "indexes": INDEXES,
    "unfinished": EMPTY,
}
PROMPTS: Folder = {r"(train|validation)\.jsonl": VERSIONED}
# For a folder that gptmesh made under a random name: every folder and every file in it.
SCRATCH: dict[str, Layout] = {}
SCRATCH |= {".+": SCRATCH, ".*": FILE}
DRAFT_NAME = r"\.gptmesh-unfinished-[0-9a-f]{8}"
EXPORT: Folder = {
    r"(adapter_)?config\.json|saved_model\.pb": FILE,
    r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?": FILE,
    r"(tokenizer|generation)_config\.json|README\.md|gptmesh\.json|fingerprint\.pb": FILE,
    r"(processor|preprocessor|video_preprocessor)_config\.json": FILE,
    r"tokenizer\.model|chat_template\.jinja": FILE,
    "variables|assets": {r"variables\.(index|data-\d+-of-\d+)": FILE},
    **TOKENIZER,
    DRAFT_NAME: SCRATCH,
}
LOGS: Folder = {
    r"damaged-lines\.txt": FILE,
    r"(metrics|samples)\.jsonl": LOG,
    "events": {r"events\.out\.tfevents\.\d+\.gptmesh": FILE},
}
CLAIM = ".gptmesh-starting"  # Says that a folder is a run's, until the run has logged or saved.
RUN: Folder = {
    "checkpoints|reference": CHECKPOINTS,
    "best": {**CHECKPOINTS, **LOCKS},
    "best-export": {r"best\.json": BEST_NOTE, r"step-\d+": EXPORT},
    "frozen-base": {"weights": CHECKPOINT, **LOCKS},
    "prepared-(text|validation)": PREPARED,
    "prepared-prompts": PROMPTS,
    "indexes": INDEXES,
    "evaluator": {**LOGS, **LOCKS},
    **LOGS,
    **TOKENIZER,
    r"latest\.json": STEP_NOTE,
    r"profile\.json": PROFILE,
    r"tracker-id\.txt": TRACKER_ID,
    r"config\.json": FILE,
    **LOCKS,
    re.escape(CLAIM): EMPTY,
}
_OPENING_BYTES = 1 << 14


def uses_name(folder: Folder, name: str) -> bool:
    return any(re.fullmatch(pattern, name) for pattern in folder)


def is_own(path: str, layout: Layout) -> bool:
    """A folder's content is not checked: only that it is a folder and not a link."""
    if not isinstance(layout, bytes):
        return storage.kind(path) == "directory"
    if storage.kind(path) != "file":
        return False
    if layout == FILE:
        return True
    with storage.open_binary(path) as file:
        return re.match(layout, file.read(_OPENING_BYTES)) is not None


def require_own(path: str, layout: Layout) -> None:
    """Refuses a path at which something lies that gptmesh did not write."""
    with contextlib.suppress(FileNotFoundError):  # Another process may just have removed it.
        if storage.kind(path) and not is_own(path, layout) and storage.kind(path):
            raise _in_the_way(path)


def require_own_files(path: str, folder: Folder) -> None:
    """`require_own` for the files directly in a folder. Its subfolders may be links."""
    for entry, layout in _entries(path, folder, drafts=False):
        if isinstance(layout, bytes) or not storage.is_dir(entry):
            require_own(entry, layout)


def require_new(path: str) -> None:
    if storage.kind(path) or path.endswith("/"):
        raise InputError(f"{path}: already exists, or is a folder. Give the name of a new file.")


def replace(path: str, content: bytes, layout: bytes) -> None:
    require_own(path, layout)
    storage.write_bytes(path, content)


def remove(path: str, layout: Layout) -> None:
    """Removes what gptmesh wrote at `path`. A folder stays if something of the user's is in it."""
    with contextlib.suppress(FileNotFoundError):
        if not is_own(path, layout):
            return
        if isinstance(layout, bytes):
            storage.delete_file(path)
        else:
            remove_within(path, layout)
            storage.delete_folder_if_empty(path)


def remove_within(path: str, folder: Folder) -> None:
    for entry, layout in _entries(path, folder):
        remove(entry, layout)


def make_room(path: str, layout: Layout) -> None:
    """`remove`, before something new is written there, which must not land on the user's files."""
    for entry in _foreign(path, layout):
        raise _in_the_way(entry)
    remove(path, layout)


def move(source: str, target: str) -> None:
    """Moves a file or folder to a name that is free. Only a move on a disk is atomic."""
    require_new(target)
    storage.rename(source, target)


def move_files(source: str, target: str, names: list[str], manifests: Collection[str]) -> None:
    """Moves files within an object store. Manifests are copied last, and deleted first."""
    require_new(target)
    storage.make_dirs(target)
    for name in names:
        storage.copy(storage.join(source, name), storage.join(target, name), manifests)
    for name in names:
        storage.delete_copied(storage.join(source, name), storage.join(target, name), manifests)


def _entries(path: str, folder: Folder, drafts: bool = True) -> Iterator[tuple[str, Layout]]:
    names = storage.list_dir(path)
    for name in names if drafts else ():
        if (draft := storage.DRAFT_OF_A_FILE.fullmatch(name)) and uses_name(folder, draft[1]):
            yield storage.join(path, name), FILE
    for pattern, layout in folder.items():
        yield from ((storage.join(path, x), layout) for x in names if re.fullmatch(pattern, x))


def _foreign(path: str, layout: Layout) -> Iterator[str]:
    """The user's files that have one of gptmesh's names."""
    if layout is SCRATCH or not storage.kind(path):
        return
    if isinstance(layout, bytes) or not storage.is_dir(path):
        yield from [] if is_own(path, layout) else [path]
    elif is_own(path, layout):
        for entry in _entries(path, layout, drafts=False):
            yield from _foreign(*entry)
    elif any(_entries(path, layout)):  # A link, which is harmless if it leads to none of them.
        yield path


def _in_the_way(path: str) -> InputError:
    what = "is a link" if storage.kind(path) == "link" else "was not written by gptmesh"
    return InputError(f"{path}: {what}, and gptmesh needs that name. Move it, or write elsewhere.")
