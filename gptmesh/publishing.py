"""Writing a new folder or file so that it appears whole or not at all."""

import contextlib
import os
import re
import uuid
from collections.abc import Iterator

from gptmesh import ownership, storage
from gptmesh.errors import InputError, RunError

_LISTING = "names.json"
_PUBLISHED: ownership.Folder = {**ownership.EXPORT, "checkpoints": ownership.CHECKPOINTS}


def require_empty(folder: str) -> None:
    """Refuses an output folder that already holds something, other than a killed `publishing`."""
    holds_something = set(storage.list_dir(folder)) - {*_drafts(folder), *_half_published(folder)}
    if holds_something or (storage.kind(folder) and not storage.is_dir(folder)):
        raise InputError(f"{folder}: already holds something. Choose a new or empty folder.")


@contextlib.contextmanager
def publishing(folder: str, last: str) -> Iterator[str]:
    """Gives a draft folder, whose content moves into the new or empty `folder` once it is whole.

    The file `last`, without which nothing loads the result, moves last. A failure leaves `folder`
    as it was, and the next call clears what a kill left. The draft is inside `folder`, which may
    be a mount point.
    """
    require_empty(folder)
    _take_back(folder, _drafts(folder))
    require_empty(folder)
    existed, name = storage.exists(folder), _draft_name()
    own = storage.join(folder, name)
    draft, listing = storage.join(own, "files"), storage.join(own, _LISTING)
    try:
        storage.make_dirs(draft)
        storage.write_json(listing, [])
        yield draft
        if not storage.exists(listing):
            raise RunError(f"{folder}: another process has begun to write here. Choose another.")
        require_empty(folder)
        names = sorted(storage.list_dir(draft), key=lambda name: name == last)
        storage.write_json(listing, names)
        for file in names:
            ownership.move(storage.join(draft, file), storage.join(folder, file))
    except BaseException:
        with contextlib.suppress(OSError):  # The first error is the one to report.
            _take_back(folder, [name])
            if not existed:
                ownership.remove(folder, {})
        raise
    ownership.remove(own, ownership.SCRATCH)


def require_new_local_file(path: str) -> None:
    if not path:
        raise InputError("the output's name is empty. Give the name of a new file.")
    if storage.is_remote(path):
        raise InputError(f"{path}: is remote. Write a local file, and copy it there.")
    ownership.require_new(path)


@contextlib.contextmanager
def publishing_file(path: str) -> Iterator[str]:
    """`publishing` for one new local file."""
    require_new_local_file(path)
    folder, name = os.path.split(os.path.abspath(path))
    storage.make_dirs(folder)
    draft = new_draft(folder, name)
    try:
        yield draft
        with open(draft, "r+b") as file:
            storage.sync(file)
        ownership.move(draft, path)
    except OSError as error:
        if error.filename in (None, draft):
            raise OSError(error.errno, error.strerror or str(error), path) from None
        raise
    finally:
        with contextlib.suppress(OSError):
            ownership.remove(draft, ownership.FILE)


def new_draft(folder: str, name: str) -> str:
    """A path under which to write the file `name`. Its drafts that a kill left are removed."""
    ownership.remove_within(folder, {f"{ownership.DRAFT_NAME}-{re.escape(name)}": ownership.FILE})
    return storage.join(folder, f"{_draft_name()}-{name}")


def _draft_name() -> str:
    return f".gptmesh-unfinished-{uuid.uuid4().hex[:8]}"


def _drafts(folder: str) -> list[str]:
    names = (x for x in storage.list_dir(folder) if re.fullmatch(ownership.DRAFT_NAME, x))
    return [x for x in names if ownership.is_own(storage.join(folder, x), ownership.SCRATCH)]


def _half_published(folder: str, drafts: list[str] | None = None) -> list[str]:
    """The names that an unfinished `publishing` had moved into the folder."""
    moved: list[str] = []
    for draft in _drafts(folder) if drafts is None else drafts:
        listing = storage.join(folder, draft, _LISTING)
        names = storage.read_json(listing) if storage.exists(listing) else []
        left = storage.list_dir(storage.join(folder, draft, "files"))
        if names and names[-1] in left:
            # An object store copies and then removes, so the first that is left may be in both.
            in_both = 0 if storage.on_disk(folder) else 1
            moved += names[: len(names) - len(left) + in_both]
    return moved


def _take_back(folder: str, drafts: list[str]) -> None:
    for name in _half_published(folder, drafts):
        for pattern, layout in _PUBLISHED.items():
            if re.fullmatch(pattern, name):
                ownership.remove(storage.join(folder, name), layout)
    for name in drafts:
        ownership.remove(storage.join(folder, name), ownership.SCRATCH)
