"""Programs of kernels, written as c/program.h reads them. Needs no TensorFlow."""

import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Call(NamedTuple):
    """Values are numbered: the program's inputs, and then each call's results in turn."""

    kernel: str
    inputs: Mapping[str, int]
    settings: Mapping[str, float]
    result_types: Sequence[int]  # TensorFlow's numbers for them.
    label: str = "-"  # Its name in a trace.


def encode(
    input_types: Sequence[int], calls: Sequence[Call], outputs: Sequence[int]
) -> tuple[bytes, list[int]]:
    """The program's text and its numbers."""
    words, numbers = [], [len(input_types), len(calls), *input_types]
    for call in calls:
        words += [call.label, call.kernel, *call.inputs, *call.settings]
        count = len(call.settings)
        bits = struct.unpack(f"{count}q", struct.pack(f"{count}d", *call.settings.values()))
        numbers += [len(call.inputs), count, len(call.result_types)]
        numbers += [*call.inputs.values(), *bits, *call.result_types]
    return " ".join(words).encode(), [*numbers, *outputs]
