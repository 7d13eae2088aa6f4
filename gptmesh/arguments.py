"""Checking what a program passes to the Python API."""

import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from gptmesh.data.readers.containers import Source, Table, without_nulls
from gptmesh.errors import require_type, wrong_type

Path = str | os.PathLike[str]
Data = Path | Sequence[Path] | Iterable[Mapping[str, Any]]


def path(name: str, value: Path) -> str:
    require_type(name, value, str | os.PathLike, "a string or a path")
    return os.path.expanduser(value)


def sources(name: str, value: Data) -> list[Source]:
    if isinstance(value, str | os.PathLike):
        return [os.fspath(value)]
    # These would be read as the names of their splits or columns.
    if isinstance(value, Mapping) or hasattr(value, "columns"):
        raise wrong_type(name, value, 'rows, such as splits["train"] or frame.to_dict("records")')
    given = items(name, value, "a path, a list of paths or of rows, or a datasets.Dataset")
    if not (given and isinstance(given[0], dict)):
        return [path(f"{name}[{number}]", item) for number, item in enumerate(given)]
    if hasattr(value, "features"):  # A Dataset.
        given = [{key: without_nulls(field) for key, field in row.items()} for row in given]
    return [Table(name, given)]


def items(name: str, value: Any, wanted: str) -> list[Any]:
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise wrong_type(name, value, wanted)
    return list(value)


def switch(name: str, value: bool) -> bool:
    require_type(name, value, numbers.Integral | np.bool_ | None, "True or False")
    return bool(value)
