"""The secret by which a job's processes know one another.

An address proves nothing: until a process has started, any user of its machine can take its port.
"""

import contextlib
import os
import secrets
import tempfile

from gptmesh.cluster.members import KEY_VARIABLE
from gptmesh.errors import InputError

KEY_FILE = "~/.gptmesh-key"
_SHORTEST = 16
ADVICE = f"Give every process the same secret of {_SHORTEST} or more characters in {KEY_VARIABLE}"


def new_key() -> str:
    return secrets.token_hex(32)


def job_key() -> bytes:
    """From the environment, or else from the user's home, which a cluster's machines share."""
    given = os.environ.get(KEY_VARIABLE)
    key = (os.fsencode(given) if given else _key_at_home()).strip()
    if len(key) < _SHORTEST:
        raise InputError(f"{KEY_VARIABLE if given else KEY_FILE}: is too short. {ADVICE}.")
    return key


def _key_at_home() -> bytes:
    path = os.path.expanduser(KEY_FILE)
    try:
        if not os.path.lexists(path):
            _create(path)
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_mode & 0o077:
                raise InputError(f"{path}: other users can open it. Delete it, to get a new one.")
            return file.read(4096)
    except OSError as error:
        raise InputError(f"{path}: cannot be made or read ({error.strerror}). {ADVICE}.") from None


def _create(path: str) -> None:
    """All processes may try at once. Only one link succeeds, and its file is whole by then."""
    with tempfile.NamedTemporaryFile("w", dir=os.path.dirname(path), prefix=".gptmesh-") as draft:
        print(new_key(), file=draft, flush=True)
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)
