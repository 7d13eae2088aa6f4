"""Files by name, local or remote.

A name with a scheme (`gs://`, `ram://`) goes through `tf.io.gfile`. A local name does not, so
that reading a config or preparing data never loads TensorFlow. Either way a failure is an
`OSError`.
"""

import contextlib
import errno
import glob as local_glob
import io
import json
import os
import posixpath
import re
import shutil
import uuid
from collections.abc import Iterator
from typing import IO, Any, Literal

from gptmesh.errors import InputError


def is_remote(path: str) -> bool:
    return re.match(r"[a-z][a-z0-9]+://", path) is not None


def join(folder: str, *names: str) -> str:
    return posixpath.join(folder, *names) if is_remote(folder) else os.path.join(folder, *names)


@contextlib.contextmanager
def _gfile(path: str) -> Iterator[Any]:
    from gptmesh.runtime import tf

    try:
        yield tf.io.gfile
    except tf.errors.OpError as error:
        code = errno.ENOENT if isinstance(error, tf.errors.NotFoundError) else errno.EIO
        raise OSError(code, (error.message or os.strerror(code)).splitlines()[0], path) from None


class _RemoteFile(io.RawIOBase):
    """A `GFile` as an ordinary binary stream."""

    def __init__(self, path: str, mode: str) -> None:
        self._path, self._mode = path, mode
        with _gfile(path) as gfile:
            self._file = gfile.GFile(path, mode)
            # GFile opens lazily, so a missing file or an empty write would go unnoticed.
            if self.readable():
                self._size = self._file.size()
            else:
                self._file.write(b"")

    def readable(self) -> bool:
        return self._mode == "rb"

    def seekable(self) -> bool:
        return self.readable()

    def writable(self) -> bool:
        return not self.readable()

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        with _gfile(self._path):
            wanted = min(len(view), self._size - self._file.tell())
            data = self._file.read(wanted) if wanted > 0 else b""
        view[: len(data)] = data
        return len(data)

    def write(self, data: Any) -> int:
        content = bytes(data)
        with _gfile(self._path):
            self._file.write(content)
        return len(content)

    def seek(self, offset: int, whence: int = 0) -> int:
        with _gfile(self._path):
            self._file.seek(offset, whence)
            return int(self._file.tell())

    def close(self) -> None:
        if not self.closed:
            super().close()
            with _gfile(self._path):
                self._file.close()


def open_binary(path: str, mode: Literal["rb", "wb"] = "rb") -> IO[bytes]:
    if not is_remote(path):
        return open(path, mode)
    raw = _RemoteFile(path, mode)
    return io.BufferedReader(raw) if mode == "rb" else io.BufferedWriter(raw)


def read_bytes(path: str) -> bytes:
    with open_binary(path) as file:
        return file.read()


def sync(file: IO[bytes]) -> None:
    """Makes what was written survive a power cut. A remote store does that on close."""
    file.flush()
    with contextlib.suppress(io.UnsupportedOperation):
        os.fsync(file.fileno())


def write_bytes(path: str, content: bytes) -> None:
    """Writes a whole file, so that a reader sees the old content or the new, never a part."""
    if is_remote(path):  # An object store publishes a file when it is closed.
        with open_binary(path, "wb") as file:
            file.write(content)
        return
    partial = f"{path}.{uuid.uuid4().hex[:8]}.partial"
    try:
        with open(partial, "wb") as file:
            file.write(content)
            sync(file)
        os.replace(partial, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        with contextlib.suppress(OSError):
            os.remove(partial)


def read_json(path: str) -> Any:
    try:
        return json.loads(read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON ({error}). Restore it from a copy.") from None


def write_json(path: str, value: Any) -> None:
    write_bytes(path, json.dumps(value, indent=2).encode() + b"\n")


def exists(path: str) -> bool:
    if not is_remote(path):
        return os.path.exists(path)
    with _gfile(path) as gfile:
        return bool(gfile.exists(path))


def is_dir(path: str) -> bool:
    if not is_remote(path):
        return os.path.isdir(path)
    with _gfile(path) as gfile:
        return bool(gfile.isdir(path))


def size(path: str) -> int:
    if not is_remote(path):
        return os.path.getsize(path)
    with _gfile(path) as gfile:
        return int(gfile.stat(path).length)


def modified_at(path: str) -> int:
    """In nanoseconds."""
    if not is_remote(path):
        return os.stat(path).st_mtime_ns
    with _gfile(path) as gfile:
        return int(gfile.stat(path).mtime_nsec)


def list_dir(path: str) -> list[str]:
    """The sorted names in a folder; none if it does not exist."""
    if not is_dir(path):
        return []
    if not is_remote(path):
        return sorted(os.listdir(path))
    with _gfile(path) as gfile:
        return sorted({name.strip("/") for name in gfile.listdir(path)})


def glob(pattern: str) -> list[str]:
    """The sorted matches. A file that has the pattern's very name is its only match."""
    if exists(pattern):
        return [pattern]
    if not is_remote(pattern):
        folder = os.path.dirname(pattern)  # As far as it exists, its brackets are only brackets.
        while folder and not os.path.isdir(folder):
            folder = os.path.dirname(folder)
        literal = local_glob.escape(folder) + pattern[len(folder) :]
        return sorted(local_glob.glob(literal, recursive=True))
    with _gfile(pattern) as gfile:
        return sorted(gfile.glob(pattern))


def make_dirs(path: str) -> None:
    if not is_remote(path):
        os.makedirs(path, exist_ok=True)
        return
    with _gfile(path) as gfile:
        gfile.makedirs(path)


def remove(path: str) -> None:
    """Removes a file or a whole folder, if it is there."""
    with contextlib.suppress(FileNotFoundError):
        if not is_remote(path):
            shutil.rmtree(path) if os.path.isdir(path) else os.remove(path)
            return
        for name in list_dir(path):
            remove(join(path, name))
        with _gfile(path) as gfile:
            gfile.rmtree(path) if gfile.isdir(path) else gfile.remove(path)


def copy(source: str, target: str) -> None:
    """Copies a file or a whole folder, within or between file systems."""
    if is_dir(source):
        make_dirs(target)
        for name in list_dir(source):
            copy(join(source, name), join(target, name))
        return
    with open_binary(source) as reader, open_binary(target, "wb") as writer:
        shutil.copyfileobj(reader, writer, 1 << 22)


def move(source: str, target: str) -> None:
    """Moves a file or folder. Only a local move is atomic."""
    if is_remote(source) or is_remote(target):
        copy(source, target)
        remove(source)
    else:
        os.rename(source, target)


def require_empty(folder: str) -> None:
    """Refuses an output folder that already holds something."""
    if list_dir(folder) or (exists(folder) and not is_dir(folder)):
        raise InputError(f"{folder}: already holds something. Choose a new or empty folder.")


def append_bytes(path: str, content: bytes) -> None:
    if is_remote(path):  # An object cannot grow, so it is written anew.
        write_bytes(path, (read_bytes(path) if exists(path) else b"") + content)
        return
    try:
        with open(path, "ab") as file:
            file.write(content)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None


@contextlib.contextmanager
def filling(folder: str) -> Iterator[None]:
    """For writing into a new or empty folder. After a failure it is as it was before."""
    require_empty(folder)
    existed = exists(folder)
    make_dirs(folder)
    try:
        yield
    except BaseException:
        with contextlib.suppress(OSError):  # The first error is the one to report.
            for name in list_dir(folder):
                remove(join(folder, name))
            if not existed:
                remove(folder)
        raise
