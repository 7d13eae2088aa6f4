"""Keeping two processes from writing one folder."""

import contextlib
import itertools
import json
import os
import sys
import threading
import time
import uuid
from collections.abc import Iterator

from gptmesh import storage
from gptmesh.errors import InputError

LEASE_SECONDS = 120.0
LEASE_FILE = "lease.json"


class FolderInUse(InputError):
    pass


@contextlib.contextmanager
def locked(folder: str, wait: bool = False) -> Iterator[None]:
    storage.make_dirs(folder)
    with contextlib.ExitStack() as held:
        for attempt in itertools.count():
            try:
                if not held.enter_context(_system_lock(folder)):
                    held.enter_context(_lease(folder))
                break
            except FolderInUse:
                if attempt and not wait:  # `is_locked` may have had it for an instant.
                    raise
                time.sleep(0.2)
        yield


def is_locked(folder: str) -> bool:
    try:
        with _system_lock(folder) as supported:
            return not supported and _seconds_leased(folder) > 0
    except FolderInUse:
        return True


def _seconds_leased(folder: str, unless_to: str | None = None) -> float:
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError):
        lease = json.loads(storage.read_bytes(storage.join(folder, LEASE_FILE)))
        if lease["holder"] != unless_to:
            return float(lease["until"] - time.time())
    return 0.0


@contextlib.contextmanager
def _system_lock(folder: str) -> Iterator[bool]:
    """The kernel's lock, which ends with its process. False where the folder cannot have one."""
    if sys.platform == "win32" or storage.is_remote(folder):
        yield False
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            supported = True
        except BlockingIOError:
            raise FolderInUse(
                f'{folder}: another process is writing here. Stop it, or change "model_path".'
            ) from None
        except OSError:  # Some network file systems cannot lock a folder.
            supported = False
        yield supported
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _lease(folder: str) -> Iterator[None]:
    """A file that its holder keeps renewing. One that a killed process left runs out."""
    path, holder, released = storage.join(folder, LEASE_FILE), uuid.uuid4().hex, threading.Event()

    def refuse_other_holder() -> None:
        if (left := _seconds_leased(folder, unless_to=holder)) > 0:
            raise FolderInUse(
                f"{folder}: another process is writing here. Stop it, or change "
                f'"model_path". If it was killed, try again in {left:.0f} s.'
            )

    def renew() -> None:
        storage.write_json(path, {"holder": holder, "until": time.time() + LEASE_SECONDS})

    def keep_renewing() -> None:
        while not released.wait(LEASE_SECONDS / 4):
            with contextlib.suppress(OSError):  # The next turn tries again.
                renew()

    refuse_other_holder()
    renew()
    refuse_other_holder()
    renewer = threading.Thread(target=keep_renewing, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join()
        storage.remove(path)
