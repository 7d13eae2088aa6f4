"""When each call of a joined program ran."""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

from gptmesh.kernels import library


class TracedCall(NamedTuple):
    device: str
    node: str  # The one that it had before it was joined.
    start: int  # In microseconds since 1970, as in TensorFlow's traces.
    end: int


@contextlib.contextmanager
def recording_calls(calls: list[TracedCall]) -> Iterator[None]:
    """Adds to `calls` when the block ends. No program may be running then."""
    trace_to = library.open_library(library.chosen()).gptmesh_trace_calls
    with tempfile.TemporaryFile("a+") as file:
        trace_to(file.fileno())
        try:
            yield
        finally:
            trace_to(-1)
        file.seek(0)
        for label, start, end in map(str.split, file):
            device, is_joined, node = label.partition("@")
            if is_joined:
                calls.append(TracedCall(device, node, int(start), int(end)))
