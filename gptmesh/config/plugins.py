"""What plug-ins have registered, and the config keys that choose among it.

A config only names a plug-in's part. The user's own code, or `--plugin`, imports it.
"""

import pkgutil
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from pydantic_core import PydanticCustomError, core_schema

from gptmesh.config.messages import show
from gptmesh.errors import InputError

UNKNOWN_CHOICE = "unknown_choice"

_built_in: dict[str, Collection[str]] = {}
_registered: dict[str, dict[str, Any]] = {}


def registered(kind: str) -> dict[str, Any]:
    """The parts of one kind that plug-ins have added, by name."""
    return _registered.setdefault(kind, {})


def register(kind: str, name: str, part: Any) -> None:
    """A name may be registered again, as when a notebook's cell is run twice."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
        raise InputError(
            f"{show(name)} cannot name a plug-in's {kind}. Use letters, digits and underscores."
        )
    if name in _built_in.get(kind, ()):
        raise InputError(f'"{name}" is a built-in {kind}. Register yours under another name.')
    registered(kind)[name] = part


def built_in(kind: str) -> Collection[str]:
    return _built_in[kind]


def modules_in(folder: str) -> tuple[str, ...]:
    """The files of a folder of gptmesh in which each file is one choice. None is imported."""
    return tuple(x.name for x in pkgutil.iter_modules([str(Path(__file__).parents[1] / folder)]))


class Choice:
    """Annotates a key that holds one of `names`, or the name of a plug-in's part."""

    def __init__(self, kind: str, names: Collection[str]) -> None:
        self._kind, _built_in[kind] = kind, names

    def __get_pydantic_core_schema__(self, *_: Any) -> core_schema.CoreSchema:
        return core_schema.no_info_plain_validator_function(self._check)

    def __get_pydantic_json_schema__(self, *_: Any) -> dict[str, Any]:
        return {"type": "string", "enum": list(built_in(self._kind))}

    def _check(self, value: Any) -> Any:
        known = [*built_in(self._kind), *registered(self._kind)]
        if value not in known:
            advice = f"Use {', '.join(map(show, known))}." if known else ""
            context = {"kind": self._kind, "advice": advice}
            raise PydanticCustomError(UNKNOWN_CHOICE, "unknown {kind}", context)
        return value
