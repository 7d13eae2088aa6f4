"""Keeping two processes from writing one folder, also from different machines.

The kernel's locks end with their process. Where other machines cannot see them, leases are used:
each contender writes a file of its own, and gives way if it then sees another. That needs no atomic
operation, only a listing that shows every finished write, as those of S3 and GCS do.
"""

import contextlib
import itertools
import json
import os
import random
import re
import socket
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import psutil

from gptmesh import ownership, storage
from gptmesh.errors import InputError, RunError

LEASE_SECONDS = 120.0
_GIVING_WAY_SECONDS = 1.0  # For a contender that came second to remove its own lease.
LEASE_FILE = re.compile(r"lease-[0-9a-f]{32}\.json")
LOCK_FILE = ".lock"
# With these mount options of NFS and Lustre, a lock succeeds but only its own machine sees it.
_LOCAL_LOCKS = {"nolock", "local_lock=all", "local_lock=flock", "localflock"}
held_leases: dict[str, str] = {}  # The name of each lease that this process holds, by folder.


class FolderInUse(InputError):
    """Another process holds the folder."""


@contextlib.contextmanager
def locked(folder: str, wait: bool = False) -> Iterator[None]:
    ownership.require_own_files(folder, ownership.LOCKS)
    storage.make_dirs(folder)
    for attempt in itertools.count():
        try:
            held = _acquire(folder)
            break
        except FolderInUse:
            if attempt and not wait:  # One retry, since `is_locked` holds the lock for an instant.
                raise
            time.sleep(random.uniform(0.1, 0.5))  # Two contenders may both have given way.
    with held:
        yield


def is_locked(folder: str) -> bool:
    """Writes nothing."""
    if _has_kernel_locks(folder):
        path = os.path.join(folder, LOCK_FILE)
        try:
            with contextlib.suppress(FileNotFoundError), _opened(path, os.O_RDONLY) as file:
                _flock(file, folder, shared=True)
        except FolderInUse:
            return True
    return any(seconds > 0 for seconds in _leases(folder).values())


def _acquire(folder: str) -> contextlib.ExitStack:
    with contextlib.ExitStack() as held:
        is_held = False
        if _has_kernel_locks(folder):
            path, flags = os.path.join(folder, LOCK_FILE), os.O_RDWR | os.O_CREAT
            file = held.enter_context(_opened(path, flags))  # NFS locks only what is open to write.
            is_held = _flock(file, folder)
            # The last holder may have removed the file between our opening and locking it.
            with _opened(path, flags) as current:
                if not os.path.sameopenfile(file, current):
                    raise _in_use(folder)
            held.callback(_remove_lock_file, path)
        if not is_held or _mounted_with_local_locks(folder):
            held.enter_context(_Lease(folder).held())
        return held.pop_all()


def _remove_lock_file(path: str) -> None:
    with contextlib.suppress(OSError, RunError):  # A leftover file blocks nobody.
        ownership.remove(path, ownership.EMPTY)


def _has_kernel_locks(folder: str) -> bool:
    return sys.platform != "win32" and not storage.is_remote(folder)


def _mounted_with_local_locks(folder: str) -> bool:
    """A FUSE file system, such as sshfs or a mounted bucket, seldom passes locks on."""
    path = Path(folder).resolve()
    mounts = [x for x in psutil.disk_partitions(all=True) if path.is_relative_to(x.mountpoint)]
    if not mounts:
        return False
    # A later mount hides earlier ones.
    mount = max(reversed(mounts), key=lambda x: len(x.mountpoint))
    return mount.fstype.split(".")[0] == "fuse" or bool(_LOCAL_LOCKS & set(mount.opts.split(",")))


@contextlib.contextmanager
def _opened(path: str, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _flock(descriptor: int, folder: str, shared: bool = False) -> bool:
    """False if the file system has no such lock."""
    import fcntl

    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        raise _in_use(folder) from None
    except OSError:
        return False
    return True


def _in_use(folder: str, advice: str = "") -> FolderInUse:
    return FolderInUse(
        f'{folder}: another process is writing here. Stop it, or change "model_path".{advice}'
    )


def _taken_over(folder: str) -> RunError:
    return RunError(
        f"{folder}: another process has taken over while this one was suspended or cut off, so "
        "this one stops. Let the other go on, or run the command again."
    )


def under_lease(folder: str, name: str) -> contextlib.AbstractContextManager[None]:
    """For a job's other processes, which write only while the chief's lease is there."""

    def check(_: str) -> None:
        if not storage.exists(storage.join(folder, name)):
            raise _taken_over(folder)

    return storage.guarding(folder, check)


def _process_space() -> str | None:
    """Names the PID namespace. Containers may share a host name but not their process ids."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return None


def _leases(folder: str, own: str = "") -> dict[str, float]:
    """The seconds left of each lease but `own`: zero if its holder is known to be dead."""
    left, here = {}, _process_space()
    for name in storage.list_dir(folder):
        if LEASE_FILE.fullmatch(name) and name != own:
            with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
                lease = dict(json.loads(storage.read_bytes(storage.join(folder, name))))
                is_dead = here and lease.get("space") == here and not _is_running(lease["pid"])
                left[name] = 0.0 if is_dead else lease["until"] - time.time()
    return left


def _is_running(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return psutil.pid_exists(pid)  # It may be another user's, and hidden.


class _Lease:
    """A file that its holder keeps renewing. One that a killed process left runs out.

    So does that of a holder which is suspended or cut off, and whoever takes over removes it. The
    holder therefore looks for it before each write.
    """

    def __init__(self, folder: str) -> None:
        self._folder, self._name = folder, f"lease-{uuid.uuid4().hex}.json"
        self._path = storage.join(folder, self._name)
        self._until, self._is_lost = 0.0, False
        self._released = threading.Event()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self._refuse_other_holders()
        with contextlib.ExitStack() as stack:
            self._renew()
            stack.callback(ownership.remove, self._path, ownership.FILE)
            self._refuse_other_holders()
            renewer = threading.Thread(target=self._keep_renewing, daemon=True)
            renewer.start()
            stack.callback(renewer.join)
            stack.callback(self._released.set)
            held_leases[self._folder] = self._name
            stack.callback(held_leases.pop, self._folder)
            with storage.guarding(self._folder, self._before_writing):
                yield

    def _refuse_other_holders(self) -> None:
        for name, seconds in _leases(self._folder, self._name).items():
            if seconds > 0:
                raise _in_use(self._folder, f" If it was killed, try again in {seconds:.0f} s.")
            ownership.remove(storage.join(self._folder, name), ownership.FILE)

    def _renew(self) -> None:
        until = time.time() + LEASE_SECONDS
        holder = {"space": _process_space(), "pid": os.getpid(), "until": until}
        storage.write_json(self._path, holder)
        self._until = until

    def _keep_renewing(self) -> None:
        while not self._released.wait(LEASE_SECONDS / 4):
            # The next turn tries again, and the next write reports a loss.
            with contextlib.suppress(OSError, RunError):
                self._require_held()
                self._renew()

    def _before_writing(self, path: str) -> None:
        if LEASE_FILE.fullmatch(os.path.basename(path)):
            return
        self._require_held()
        if self._until - time.time() < LEASE_SECONDS / 2:  # Another clock may say it has run out.
            self._renew()
            self._require_held()

    def _require_held(self) -> None:
        if not self._is_lost and self._is_contested():
            time.sleep(_GIVING_WAY_SECONDS)
            self._is_lost = self._is_contested()
        if self._is_lost:
            raise _taken_over(self._folder)

    def _is_contested(self) -> bool:
        leases = [x for x in storage.list_dir(self._folder) if LEASE_FILE.fullmatch(x)]
        return leases != [self._name] and (
            self._name not in leases
            or any(seconds > 0 for seconds in _leases(self._folder, self._name).values())
        )
