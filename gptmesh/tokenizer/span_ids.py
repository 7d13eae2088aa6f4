"""The ids of examples, such that each trained text follows the very ids of its prompt.

A tokenizer cuts a text at its markers first. So each segment is encoded alone, after the marker
before it, and a prompt's ids are known without encoding the whole conversation again.
"""

import array
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gptmesh.tokenizer.pieces import Encoder
from gptmesh.tokenizer.spans import Example
from gptmesh.tokenizer.special_tokens import Markers

Ids = array.array  # Of C ints: as quick to join as lists, and far smaller.
Marked = NDArray[np.int32]  # An id that is not trained is held as ~id.


class _Turn(NamedTuple):
    """Each text but the target begins with the marker before it, if there is one."""

    context: list[str]  # The prompt through its last marker, from one marker through the next.
    header: str  # The rest of the prompt.
    answered: str  # The same, with the target.
    target: str


def encode_examples(examples: Sequence[Example], markers: Markers) -> list[list[Marked]]:
    """Each gives one array, and another wherever a prompt's last token would join its target."""
    turns = [_turns(example, markers.pattern) for example in examples]
    # Many are repeated, such as system messages and headers.
    texts = sorted({x for own in turns for t in own for x in (*t.context, t.header, t.answered)})
    ids = {
        text: Ids("i", own)[bool(markers.pattern.match(text)) :]
        for text, own in zip(texts, markers.encoder.ids(texts), strict=True)
    }

    def records(own: list[_Turn]) -> Iterator[Marked]:
        whole, spans = Ids("i"), []
        for turn in own:
            for text in turn.context:
                whole += ids[text]
            header, answered = ids[turn.header], ids[turn.answered]
            if answered[: len(header)] == header:
                spans.append((len(whole) + len(header), len(whole) + len(answered)))
            else:
                apart = whole + header + _continuation(turn.target, markers.encoder)
                yield _marked(apart, [*spans, (len(whole) + len(header), len(apart))])
                spans = []
            whole += answered
        if spans:
            yield _marked(whole, spans)

    return [list(records(own)) for own in turns]


def _turns(example: Example, marker: re.Pattern[str]) -> list[_Turn]:
    turns, lead = [], ""
    for shown, target in zip(example[::2], example[1::2], strict=True):
        context, position = [], 0
        for found in marker.finditer(shown):
            # Encoding drops the leading marker, so one that opens the example is written twice.
            context.append((lead or found[0] * (not found.start())) + shown[position : found.end()])
            lead, position = found[0], found.end()
        header = lead + shown[position:]
        turns.append(_Turn(context, header, header + target, target))
        lead = "".join(marker.findall(target)[-1:])
    return turns


def _continuation(text: str, encoder: Encoder) -> Ids:
    """Encodes it after another character, since a tokenizer may add a space to a text's start."""
    for before in ("\n", "a", "0"):
        alone, both = (Ids("i", ids) for ids in encoder.ids([before, before + text]))
        if both[: len(alone)] == alone:
            return both[len(alone) :]
    return Ids("i", *encoder.ids([text]))


def _marked(ids: Ids, spans: list[tuple[int, int]]) -> Marked:
    marked = ~np.frombuffer(ids, np.int32)
    for start, end in spans:
        marked[start:end] = ~marked[start:end]
    return marked
