"""Subfolders of a run that are links to another disk.

A copy of the run has copies of the links, through which it would prune the original's checkpoints.
So a note behind each link says which run folder it belongs to.
"""

import os

from gptmesh import ownership, storage
from gptmesh.config.run_folder import last_trained_in
from gptmesh.errors import InputError

OWNER = ".gptmesh-owner"
PRUNED = ("checkpoints", "best")
LINKABLE = (*PRUNED, "prepared-text", "prepared-validation")


def lies_in(path: str, folder: str) -> bool:
    """Whether `path` is the folder or something in it, by whatever links either is named."""
    return storage.join(_real(path), "").startswith(storage.join(_real(folder), ""))


def _real(path: str) -> str:
    return os.path.realpath(local) if (local := storage.on_disk(path)) else path


def _links(folder: str, names: tuple[str, ...]) -> dict[str, str]:
    paths = {name: storage.join(folder, name) for name in names}
    return {name: path for name, path in paths.items() if storage.kind(path) == "link"}


def _identity(folder: str) -> dict[str, str | int]:
    """A renamed folder keeps its inode, and one that is restored keeps its path."""
    return {"real_path": _real(folder), "inode": os.stat(_real(folder)).st_ino}


def note_owner(folder: str) -> None:
    for link in _links(folder, PRUNED).values():
        content = storage.json_bytes(_identity(folder))
        ownership.replace(storage.join(link, OWNER), content, ownership.OWNER_NOTE)


def require_own_links(folder: str) -> None:
    advice = "Put a copy of that folder in the link's place"
    for name, link in _links(folder, LINKABLE).items():
        note = storage.join(link, OWNER)
        if ownership.is_own(note, ownership.OWNER_NOTE):
            owner = storage.read_json(note)
            if not any(owner.get(key) == value for key, value in _identity(folder).items()):
                raise InputError(
                    f"{link}: is a link to the files of another run, last seen at "
                    f"{owner['real_path']}. {advice} or, if that run is this one, delete {note}."
                )
            continue
        original = last_trained_in(folder)  # The link may be newer than the run's last start.
        if _real(original) != _real(folder) and lies_in(link, storage.join(original, name)):
            raise InputError(
                f"{link}: is a link to the files of another run, {original}. {advice}."
            )
