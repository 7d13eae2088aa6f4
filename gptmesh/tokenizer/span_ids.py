"""The ids of examples, such that each trained text follows the very ids of its prompt.

A tokenizer cuts a text at its markers first. So each stretch is encoded alone, behind the marker
before it, and a prompt's ids are known without encoding the whole conversation again.
"""

import array
import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from gptmesh.tokenizer.spans import Example

Ids = array.array  # Of C ints: as quick to join as lists, and far smaller.
EncodeAll = Callable[[Sequence[str]], list[Ids]]
Marked = NDArray[np.int32]  # An id that is not trained is held as ~id.

_Turn = tuple[str, str, str, str, str]


def encode_examples(
    examples: Sequence[Example], marker: re.Pattern[str], encode: EncodeAll
) -> list[list[Marked]]:
    """Each gives one array, and another wherever a prompt's last token would join its target."""
    turns = [list(_turns(example, marker)) for example in examples]
    texts = list(dict.fromkeys(text for own in turns for turn in own for text in turn[:4]))
    ids = dict(zip(texts, encode(texts), strict=True))

    def records(own: list[_Turn]) -> Iterator[Marked]:
        whole, spans = Ids("i"), []
        for lead, context, header, answered, target in own:
            whole += ids[context][len(ids[lead]) :]
            n_known = int(bool(marker.match(header)))  # The context ends in the same marker.
            start = len(whole) + len(ids[header]) - n_known
            if ids[answered][: len(ids[header])] == ids[header]:
                whole += ids[answered][n_known:]
                spans.append((start, len(whole)))
                continue
            apart = whole + ids[header][n_known:] + _continuation(target, encode)
            yield _marked(apart, [*spans, (start, len(apart))])
            whole, spans = whole + ids[answered][n_known:], []
        if spans:
            yield _marked(whole, spans)

    return [list(records(own)) for own in turns]


def _turns(example: Example, marker: re.Pattern[str]) -> Iterator[_Turn]:
    """For each target: the marker that ended the one before it, the prompt from there through its
    last marker, the prompt from that marker on, the same with the target, and the target."""
    lead = ""
    for shown, target in zip(example[::2], example[1::2], strict=True):
        prompt = lead + shown
        *_, (start, end) = (0, 0), *(match.span() for match in marker.finditer(prompt))
        yield lead, prompt[:end], prompt[start:], prompt[start:] + target, target
        lead = "".join(marker.findall(target)[-1:])


def _continuation(text: str, encode: EncodeAll) -> Ids:
    """Behind a character that does not join it, since a text's start may be given a space."""
    for before in ("\n", "a", "0"):
        alone, both = encode([before, before + text])
        if both[: len(alone)] == alone:
            return both[len(alone) :]
    return encode([text])[0]


def _marked(ids: Ids, spans: list[tuple[int, int]]) -> Marked:
    marked = ~np.frombuffer(ids, np.int32)
    for start, end in spans:
        marked[start:end] = ~marked[start:end]
    return marked
