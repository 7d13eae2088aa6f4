"""The `mesh_shape` and `layout` strings: parsing them, and refusing what cannot run."""

import itertools
import math
import re
from collections.abc import Mapping

from gptmesh.config.messages import show, suggest
from gptmesh.errors import InputError

MAX_DEVICES = 2**20

# The dimensions of one operation cannot share a mesh axis. Mesh TensorFlow checks only each tensor,
# so it misses a fused operation's inner dimensions, and the result would be silently wrong.
DIMENSIONS_THAT_MEET = (
    ("the loss", {"batch", "sequence", "embd", "vocab"}),
    ("attention's projections", {"batch", "sequence", "embd", "heads", "features_per_head"}),
    ("the MLP", {"batch", "sequence", "embd", "intermediate_expanded"}),
    ("a mixture of experts", {"batch", "sequence", "embd", "experts"}),
    ("attention's scores", {"batch", "sequence", "memory_length", "heads"}),
    ("attention's keys", {"batch", "memory_length", "heads", "features_per_head"}),
    ("the position embedding", {"batch", "sequence", "embd", "embed_sequence"}),
)
DIMENSIONS = (
    *("batch", "sequence", "memory_length", "embd", "heads", "features_per_head"),
    *("intermediate_expanded", "vocab", "embed_sequence", "experts", "layers"),
)


def _pairs(text: str | None, key: str, right: str, example: str, source: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for entry in filter(None, map(str.strip, re.split("[,;]", text or ""))):
        match = re.fullmatch(rf"([A-Za-z_]\w*)\s*:\s*({right})", entry, re.ASCII)
        if not match:
            raise InputError(f'{source}: {key} cannot hold {show(entry)}. Write it as "{example}".')
        if match[1] in pairs:
            raise InputError(f"{source}: {key} names {show(match[1])} twice. Keep one of the two.")
        pairs[match[1]] = match[2]
    return pairs


def parse_mesh_shape(text: str | None, source: str) -> dict[str, int]:
    """Each mesh axis with its size, in order."""
    pairs = _pairs(text, "mesh_shape", r"[1-9]\d{0,17}", "x:2,y:2", source)
    axes = {axis: int(size) for axis, size in pairs.items()}
    if math.prod(axes.values()) > MAX_DEVICES:
        raise InputError(
            f"{source}: mesh_shape {show(text)} has more than {MAX_DEVICES:,} devices. "
            "Use smaller axes."
        )
    return axes


def parse_layout(text: str | None, source: str) -> dict[str, str]:
    """Each split dimension with its mesh axis."""
    return _pairs(text, "layout", r"[A-Za-z_]\w*", "batch:x,heads:y", source)


def check_layout(
    rules: Mapping[str, str], axes: Mapping[str, int], sizes: Mapping[str, int], source: str
) -> None:
    """Refuses a layout that cannot run. A dimension missing from `sizes` is padded to fit."""
    for dimension, axis in rules.items():
        if dimension not in DIMENSIONS:
            advice = suggest(dimension, DIMENSIONS, f"Use one of {', '.join(DIMENSIONS)}.")
            raise InputError(
                f"{source}: layout names an unknown dimension {show(dimension)}. {advice}"
            )
        if axis not in axes:
            known = f"has only {show(list(axes))}" if axes else "is not set"
            raise InputError(
                f'{source}: layout splits "{dimension}" over the axis {show(axis)}, but mesh_shape '
                f"{known}. Add that axis to mesh_shape, or change the layout."
            )
    stages = rules.get("layers")
    for dimension, axis in rules.items():
        if axis == stages and dimension != "layers" and axes[axis] > 1:
            raise InputError(
                f'{source}: layout splits both "layers" and "{dimension}" over {show(axis)}, but '
                "each stage needs all of that dimension. Give each its own axis, or drop one."
            )
    for operation, dimensions in DIMENSIONS_THAT_MEET:
        split = [dimension for dimension in rules if dimension in dimensions]
        for first, second in itertools.combinations(split, 2):
            if (axis := rules[first]) == rules[second] and axes[axis] > 1:
                raise InputError(
                    f'{source}: layout splits both "{first}" and "{second}" over {show(axis)}, '
                    f"but they meet in {operation}. Give each its own axis, or drop one."
                )
    for dimension, axis in rules.items():
        if (size := sizes.get(dimension, 0)) % axes[axis]:
            other = f'leave "{dimension}" out of the layout'
            if dimension == "batch":
                other = f"make train_batch_size a multiple of {axes[axis]}"
            raise InputError(
                f'{source}: layout splits "{dimension}" ({size}) over {show(axis)} ({axes[axis]}), '
                f"which does not divide it. Use a size that divides {size}, or {other}."
            )
