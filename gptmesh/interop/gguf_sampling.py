"""A model's sampling defaults, as llama.cpp reads them from a GGUF file."""

import json
import math
from collections.abc import Mapping
from typing import Any

import gguf

from gptmesh.sampling.options import other_settings, valid_defaults

# Our options, and llama.cpp's names for them.
_OPTIONS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "repetition_penalty": "penalty_repeat",
}
# Settings that llama.cpp's converter copies by name, with their types.
_OTHERS: dict[str, type] = {
    **dict.fromkeys(("min_p", "xtc_probability", "xtc_threshold", "penalty_repeat"), float),
    **{"mirostat": int, "mirostat_tau": float, "mirostat_eta": float},
    **{"penalty_last_n": int, "sequence": str},
}


def add_sampling(writer: gguf.GGUFWriter, generation: Mapping[str, Any], context: int) -> list[str]:
    """Takes generation_config.json, and gives a note on what the file cannot hold of it."""
    defaults, left_out = valid_defaults(generation)
    values = {theirs: defaults[ours] for ours, theirs in _OPTIONS.items() if ours in defaults}
    if values.get("penalty_repeat", 1) != 1:
        values["penalty_last_n"] = context  # Or it would look at the last 64 tokens alone.
    for name, kind in _OTHERS.items():
        if _is_of_kind(generation.get(name), kind):
            values[name] = generation[name]
        elif generation.get(name) is not None:
            left_out.append(name)
    for name, value in values.items():
        getattr(writer, f"add_sampling_{name}")(value)
    left_out += [name for name in other_settings(generation) if name not in _OTHERS]
    names = ", ".join(map(json.dumps, left_out))
    return [f"The file cannot hold the {names} of generation_config.json."] if names else []


def _is_of_kind(value: Any, kind: type) -> bool:
    if kind is str:
        return isinstance(value, str) and bool(value)
    return type(value) in (int, kind) and abs(value) < 2**31 and math.isfinite(value)
