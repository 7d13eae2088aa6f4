"""The lock between machines. NFS is modelled on what flock(2) and nfs(5) say of it."""

import errno
import fcntl
import os
import signal
import socket
import stat
import subprocess
import sys
import types

import psutil
import pytest

from gptmesh.runs import lock

REAL_FLOCK = fcntl.flock


def flock_over_nfs(descriptor, operation):
    """Each caller is another client: only a regular file's lock goes to the server."""
    if stat.S_ISDIR(os.fstat(descriptor).st_mode):
        return
    wrong_mode = os.O_WRONLY if operation & fcntl.LOCK_SH else os.O_RDONLY
    if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == wrong_mode:
        raise OSError(errno.EBADF, os.strerror(errno.EBADF))
    REAL_FLOCK(descriptor, operation)


def mount(monkeypatch, folder, fstype, opts):
    mounts = [
        types.SimpleNamespace(mountpoint="/", fstype="ext4", opts="rw"),
        types.SimpleNamespace(mountpoint=str(folder.resolve()), fstype=fstype, opts=opts),
    ]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)


@pytest.mark.parametrize(
    ("fstype", "opts", "flock"),
    [
        ("nfs4", "rw,local_lock=none", flock_over_nfs),
        ("nfs", "rw,nolock,local_lock=all", lambda *_: None),
        ("fuse.sshfs", "rw", lambda *_: None),
    ],
)
def test_two_hosts_cannot_both_hold_a_shared_folder(fstype, opts, flock, tmp_path, monkeypatch):
    mount(monkeypatch, tmp_path, fstype, opts)
    monkeypatch.setattr(fcntl, "flock", flock)
    folder = str(tmp_path / "run")
    with lock.locked(folder):
        monkeypatch.setattr(socket, "gethostname", lambda: "the-other-host")
        with pytest.raises(lock.FolderInUse), lock.locked(folder):
            pass
        assert lock.is_locked(folder)
    assert not lock.is_locked(folder) and os.listdir(folder) == []


@pytest.mark.parametrize("local_locks", [False, True])
def test_a_killed_holder_frees_the_folder_at_once(local_locks, tmp_path, monkeypatch):
    script = f"""
import os, sys
from gptmesh.runs import lock
lock._mounted_with_local_locks = lambda _: {local_locks}
with lock.locked(sys.argv[1]):
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == -signal.SIGKILL
    mount(monkeypatch, tmp_path, "nfs", "nolock" if local_locks else "rw")
    with lock.locked(str(tmp_path)):
        assert lock.is_locked(str(tmp_path))
    assert os.listdir(tmp_path) == []
