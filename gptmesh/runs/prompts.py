"""A run's own copy of the rows that it answers, so that it resumes whatever becomes of its data.

Each part is a file of JSON lines: a header, and then the prompts.
"""

import json
import zlib
from collections.abc import Sequence
from typing import Any, Literal

from gptmesh import ownership, storage
from gptmesh.data.readers.prompts import GivenPrompt
from gptmesh.errors import InputError, require_known_version
from gptmesh.runs.folder import prompts_folder

FORMAT_VERSION = 1
Part = Literal["train", "validation"]


def prompt_file(model_path: str, part: Part) -> str:
    return storage.join(prompts_folder(model_path), f"{part}.jsonl")


def write_prompt_set(
    model_path: str, part: Part, prompts: Sequence[GivenPrompt], source: dict[str, Any]
) -> None:
    """`source` says what they were made from."""
    lines = "".join(json.dumps(prompt._asdict()) + "\n" for prompt in prompts).encode()
    header = {"format_version": FORMAT_VERSION, "crc32": zlib.crc32(lines), "source": source}
    storage.make_dirs(prompts_folder(model_path))
    content = json.dumps(header).encode() + b"\n" + lines
    ownership.replace(prompt_file(model_path, part), content, ownership.VERSIONED)


def read_prompt_set(model_path: str, part: Part) -> list[GivenPrompt]:
    """Empty if the run kept none."""
    return [GivenPrompt(**json.loads(line)) for line in _read(model_path, part)[1].splitlines()]


def source_of(model_path: str, part: Part) -> dict[str, Any]:
    """Empty if the run kept none."""
    return _read(model_path, part)[0]


def _read(model_path: str, part: Part) -> tuple[dict[str, Any], bytes]:
    if not storage.exists(path := prompt_file(model_path, part)):
        return {}, b""
    first, _, lines = storage.read_bytes(path).partition(b"\n")
    try:
        header = json.loads(first)
        require_known_version(path, header["format_version"], FORMAT_VERSION)
        if header["crc32"] == zlib.crc32(lines):
            return dict(header["source"]), lines
    except (LookupError, TypeError, ValueError, RecursionError):
        pass
    raise InputError(
        f"{path}: is not as gptmesh wrote it. Restore it, or delete it and give the data again."
    )
