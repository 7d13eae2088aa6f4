"""The errors that a user sees as one message, and the wording of their advice."""

import contextlib
import json
import shlex
from collections.abc import Iterator
from typing import Any

# While a command runs, the config keys that have a flag of their own there; otherwise None.
# It is a global, not a context variable, because worker threads build messages too.
_command_flags: tuple[str, ...] | None = None


class GptMeshError(Exception):
    """A fault whose message says what happened, where, and what to do."""


class InputError(GptMeshError):
    """Bad input: a config, flag or file. The command exits with 2."""


class RunError(GptMeshError):
    """A run that failed on good input, by divergence or a full disk, say. Exits with 1."""


class CollectiveError(RunError):
    """Every process of a job raises it at the same point, so they can still save together."""


def require_known_version(path: str, version: int, newest: int) -> None:
    if version > newest:
        raise InputError(
            f"{path}: has format version {version}, and this gptmesh reads up to {newest}. "
            "Upgrade gptmesh."
        )


def require_type(name: str, value: object, kinds: Any, wanted: str) -> None:
    if not isinstance(value, kinds):
        raise wrong_type(name, value, wanted)


def wrong_type(name: str, value: object, wanted: str) -> InputError:
    found = "a class" if isinstance(value, type) else f"of type {type(value).__name__}"
    return InputError(f"`{name}` is {found}. Give {wanted}.")


@contextlib.contextmanager
def naming_flags(*keys_with_flags: str) -> Iterator[None]:
    """Inside it, messages name flags. Anywhere else they name Python's arguments."""
    global _command_flags
    before, _command_flags = _command_flags, keys_with_flags
    try:
        yield
    finally:
        _command_flags = before


def for_caller(on_command_line: str, in_python: str) -> str:
    return in_python if _command_flags is None else on_command_line


def option(name: str, value: str | bool | None = None) -> str:
    """`--step best`, `--new` or `--data`; in Python, `step="best"`, `new=True` or `data`."""
    flag = f"--{name.replace('_', '-')}" + (f" {value}" if isinstance(value, str) else "")
    return for_caller(flag, f"`{name}`" if value is None else _argument(name, value))


def setting(key: str, value: object) -> str:
    """`--set layout=null`; in Python, `layout=None`."""
    if key in (_command_flags or ()):
        return option(key, str(value))
    text = value if isinstance(value, str) else json.dumps(value)
    return for_caller(f"--set {shlex.quote(f'{key}={text}')}", _argument(key, value))


def _argument(name: str, value: object) -> str:
    is_text = isinstance(value, str) and not value.isupper()  # FILE and N are placeholders.
    return f"{name}={json.dumps(value) if is_text else value}"
