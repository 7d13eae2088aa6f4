"""Reads JSON as people save it: with a BOM, comments or trailing commas."""

import json
import re
from typing import Any

from gptmesh import storage
from gptmesh.config.messages import show
from gptmesh.errors import InputError
from gptmesh.text_files import is_nested_past

MAX_CONFIG_BYTES = 4 << 20  # A prepared folder's description lists each of its files.
MAX_LENIENT_CHARACTERS = 64 << 10  # The parser for comments and the like takes a second for this.
MAX_NESTING = 16


def read_json_object(path: str) -> dict[str, Any]:
    """The object in a hand-written JSON file. Any fault is an `InputError`."""
    text = _read_text(path)
    if not text.strip():
        raise InputError(f'{path}: is empty. Write a JSON object, such as {{"n_layer": 4}}.')
    try:
        value = _parse(text, path)
        too_deep = is_nested_past(MAX_NESTING, value)
    except RecursionError:
        too_deep = True
    if too_deep:
        raise InputError(
            f"{path}: is nested too deeply, past {MAX_NESTING} levels. Check its brackets."
        )
    if not isinstance(value, dict):
        raise InputError(f'{path}: holds {show(value)}. Write an object, such as {{"n_layer": 4}}.')
    return value


def _read_text(path: str) -> str:
    try:
        with storage.open_binary(path) as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    if len(content) > MAX_CONFIG_BYTES:
        raise InputError(
            f"{path}: is over {MAX_CONFIG_BYTES >> 20} MiB, too large for a config. "
            "Check that it is the right file."
        )
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: is not UTF-8. Save the file as UTF-8.") from None


def _parse(text: str, path: str) -> Any:
    def without_duplicates(pairs: Any) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for key, value in pairs:
            if key in members:
                raise InputError(f"{path}: the key {show(key)} stands twice. Keep one of the two.")
            members[key] = value
        return members

    try:
        return json.loads(text, object_pairs_hook=without_duplicates)
    except ValueError as error:
        if len(text) > MAX_LENIENT_CHARACTERS:
            raise InputError(
                f"{path}: not valid JSON ({error}). A file of over {MAX_LENIENT_CHARACTERS:,} "
                "characters can hold no comments or trailing commas."
            ) from None

    import json5  # Far slower than `json`, so only for the files that need it.

    try:
        return json5.loads(text, object_pairs_hook=without_duplicates)
    except ValueError as error:
        match = re.fullmatch(r"<string>:(\d+) (.*)", str(error), re.DOTALL)
        place, cause = (f"{path}, line {match[1]}", match[2]) if match else (path, str(error))
        printable = "".join(c if c.isprintable() else repr(c)[1:-1] for c in cause[:100])
        raise InputError(
            f"{place}: not valid JSON ({printable}). Look for a missing comma, quote or bracket."
        ) from None
