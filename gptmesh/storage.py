"""Files by name: local ones, and through fsspec those with a scheme. A failure is an `OSError`.

Only `ownership` deletes or renames, since it knows which files are the user's.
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
import stat
import uuid
from collections.abc import Callable, Collection, Iterator
from typing import IO, Any, Literal

from gptmesh.errors import InputError

_OBJECT_STORES = re.compile(r"(s3a?|gc?s|az|abfss?)://")  # They have no folders, only buckets.
DRAFT_OF_A_FILE = re.compile(r"(.+)\.[0-9a-f]{8}\.partial")
_guards: list[tuple[str, Callable[[str], None]]] = []


def is_remote(path: str) -> bool:
    return re.match(r"[a-z][a-z0-9]+://", path) is not None


def on_disk(path: str) -> str | None:
    """The operating system's name for a local or file:// path, where there are links to heed."""
    if not is_remote(path):
        return path
    scheme, _, rest = path.partition("://")
    return os.path.expanduser(rest) if scheme in ("file", "local") else None


@contextlib.contextmanager
def guarding(folder: str, check: Callable[[str], None]) -> Iterator[None]:
    """Calls `check(path)` before each change to a path in the folder, which it may refuse."""
    _guards.append(guard := (join(folder, ""), check))
    try:
        yield
    finally:
        _guards.remove(guard)


def _before_changing(path: str) -> None:
    for folder, check in tuple(_guards):
        if path.startswith(folder):
            check(path)


def join(folder: str, *names: str) -> str:
    return posixpath.join(folder, *names) if is_remote(folder) else os.path.join(folder, *names)


@contextlib.contextmanager
def _remote(path: str) -> Iterator[tuple[Any, str]]:
    """The file system and its name for `path`. Asked anew each time, since none survives a fork."""
    import fsspec

    # "ram" is TensorFlow's word for the same, and fsspec would take "::" for a chain of URLs.
    url, *rest = re.sub(r"^ram://", "memory://", path).partition("::")
    try:
        # A cached listing would hide what other processes write.
        system, name = fsspec.url_to_fs(url, use_listings_cache=False)
        yield system, "".join([name, *rest])
    except ImportError as error:
        fix = "Run `pip install 'gptmesh[s3]'`" if url.startswith("s3") else error
        raise InputError(f"{path}: the package for this store is missing. {fix}.") from None
    except Exception as error:  # Each store's library has its own, also for lack of credentials.
        known: dict[type, int] = {FileNotFoundError: errno.ENOENT, PermissionError: errno.EACCES}
        code = known.get(type(error), errno.EIO)
        reason = str(getattr(error, "strerror", None) or error).partition("\n")[0].rstrip(".")
        is_bare = not reason or path.endswith(reason.lstrip("/"))  # It only repeats the name.
        raise OSError(code, os.strerror(code) if is_bare else reason, path) from None


def _call(method: str, path: str, *arguments: Any, **options: Any) -> Any:
    with _remote(path) as (system, name):
        return getattr(system, method)(name, *arguments, **options)


class _RemoteFile(io.RawIOBase):
    """fsspec's file, with failures that are `OSError`s and a read-ahead that starts small."""

    def __init__(self, path: str, file: Any) -> None:
        self._path, self._file, self._bytes_read = path, file, 0
        for name in ("readable", "writable", "seekable", "seek"):
            setattr(self, name, getattr(file, name))

    def readinto(self, buffer: Any) -> int:
        # So a single record costs one small request, and a whole file few large ones.
        self._file.cache.blocksize = min(max(self._bytes_read, 1 << 15), 1 << 24)
        with _remote(self._path):
            self._bytes_read += (count := self._file.readinto(buffer))
        return count

    def write(self, data: Any) -> int:
        with _remote(self._path):
            return self._file.write(data)

    def close(self) -> None:
        if self.closed:
            return
        super().close()
        try:
            if self.writable():  # Only now does an object replace the one of its name.
                _before_changing(self._path)
        except Exception:
            with contextlib.suppress(AttributeError):
                self._file.closed = True  # Else it would be stored when it is collected.
            raise
        with _remote(self._path):
            self._file.close()


def open_binary(path: str, mode: Literal["rb", "wb"] = "rb") -> IO[bytes]:
    if mode == "wb":
        _before_changing(path)
    if not is_remote(path):
        return open(path, mode)
    from fsspec.spec import AbstractBufferedFile

    with _remote(path) as (system, name):
        if mode == "rb":  # Not `system.open`, whose readers share one position on memory://.
            return io.BufferedReader(_RemoteFile(path, AbstractBufferedFile(system, name)))
        return io.BufferedWriter(_RemoteFile(path, system.open(name, mode)))


def read_bytes(path: str) -> bytes:
    if is_remote(path):  # In one request, since the object may be replaced between two.
        return _call("cat_file", path)
    with open_binary(path) as file:
        return file.read()


def sync(file: IO[bytes]) -> None:
    """Makes what was written survive a power cut. A remote store does that on close."""
    file.flush()
    with contextlib.suppress(io.UnsupportedOperation):
        os.fsync(file.fileno())


def write_bytes(path: str, content: bytes) -> None:
    """Writes a whole file, so that a reader sees the old content or the new, never a part."""
    _before_changing(path)
    if (local := on_disk(path)) is None:  # An object store shows an object only once it is whole.
        _call("pipe_file", path, content)
        return
    partial = f"{local}.{uuid.uuid4().hex[:8]}.partial"
    try:
        with open(partial, "wb") as file:
            file.write(content)
            sync(file)
        os.replace(partial, local)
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


def json_bytes(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def write_json(path: str, value: Any) -> None:
    write_bytes(path, json_bytes(value))


def kind(path: str) -> str | None:
    """ "file", "directory", "link" or "other"; None if nothing is there. It follows no link."""
    if (local := on_disk(path)) is None:
        return _kind(path)
    try:
        mode = os.lstat(local.rstrip("/") or local).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return None
    kinds = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "link"}
    return kinds.get(stat.S_IFMT(mode), "other")


def _kind(path: str) -> str | None:
    """fsspec's `exists` and `isdir` may take a failure of the network for a missing file."""
    with contextlib.suppress(FileNotFoundError):
        return _call("info", path)["type"]
    return None


def exists(path: str) -> bool:
    return bool(_kind(path)) if (local := on_disk(path)) is None else os.path.exists(local)


def is_dir(path: str) -> bool:
    return _kind(path) == "directory" if (local := on_disk(path)) is None else os.path.isdir(local)


def size(path: str) -> int:
    return _call("size", path) if is_remote(path) else os.path.getsize(path)


def modified_at(path: str) -> int:
    """In nanoseconds."""
    if is_remote(path):
        return int(_call("modified", path).timestamp() * 1e9)
    return os.stat(path).st_mtime_ns


def list_dir(path: str) -> list[str]:
    """The sorted names in a folder; none if it does not exist."""
    if (local := on_disk(path)) is not None:
        return sorted(os.listdir(local)) if os.path.isdir(local) else []
    with contextlib.suppress(FileNotFoundError), _remote(path) as (system, own):
        # A file lists itself, and so does the empty object that some tools write for a folder.
        names = {name.rstrip("/") for name in system.ls(own, detail=False)} - {own.rstrip("/")}
        return sorted(map(posixpath.basename, names))
    return []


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
    with _remote(pattern) as (system, name):
        start = pattern.rstrip("/").removesuffix(name.strip("/"))
        return sorted(start + match.lstrip("/") for match in system.glob(name))


def make_dirs(path: str) -> None:
    if (local := on_disk(path)) is not None:
        os.makedirs(local, exist_ok=True)
    elif not _OBJECT_STORES.match(path):  # There fsspec would create a mistyped bucket.
        _call("makedirs", path, exist_ok=True)


def delete_file(path: str) -> None:
    _before_changing(path)
    _call("rm_file", path) if (local := on_disk(path)) is None else os.remove(local)


def delete_folder_if_empty(path: str) -> None:
    if _OBJECT_STORES.match(path) or list_dir(path):
        return
    with contextlib.suppress(OSError):  # It may be a mount point, or have been filled meanwhile.
        _call("rmdir", path) if (local := on_disk(path)) is None else os.rmdir(local)


def copy(source: str, target: str, last: Collection[str] = ()) -> None:
    """Copies a file or a whole folder, anywhere. In each folder, files named `last` go last."""
    if is_dir(source):
        make_dirs(target)
        for name in sorted(list_dir(source), key=lambda name: name in last):
            copy(join(source, name), join(target, name), last)
    elif (store := _OBJECT_STORES.match(source)) and target.startswith(store[0]):
        _before_changing(target)
        _call("cp_file", source, target)
    else:
        with open_binary(source) as reader, open_binary(target, "wb") as writer:
            shutil.copyfileobj(reader, writer, 1 << 22)


def rename(source: str, target: str) -> None:
    """Without a disk, this copies and then deletes."""
    _before_changing(target)
    if (old := on_disk(source)) and (new := on_disk(target)):
        os.rename(old, new)
    else:
        copy(source, target)
        delete_copied(source, target)


def delete_copied(source: str, copied: str, first: Collection[str] = ()) -> None:
    """Deletes the files that `copied` has too. In each folder, those named `first` go first."""
    if kind(source) == "directory":
        for name in sorted(list_dir(copied), key=lambda name: name not in first):
            delete_copied(join(source, name), join(copied, name), first)
        delete_folder_if_empty(source)
    elif kind(source) == "file" and size(source) == size(copied):
        delete_file(source)


def append_bytes(path: str, content: bytes) -> None:
    if is_remote(path):  # An object cannot grow, so it is written anew.
        write_bytes(path, (read_bytes(path) if exists(path) else b"") + content)
        return
    _before_changing(path)
    try:
        with open(path, "ab", buffering=0) as file:
            size_before, rest = file.tell(), content
            try:
                while rest:
                    rest = rest[file.write(rest) :]
            except OSError:  # A part that fitted on a full disk would spoil the next line too.
                with contextlib.suppress(OSError):
                    file.truncate(size_before)
                raise
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
