"""Divides a stream of entries between training and validation, without counting them first."""

import itertools
import math
from collections.abc import Iterator
from fractions import Fraction

from gptmesh.data.readers.documents import Document, Entry

_LONG = 4096  # Characters.


def hold_out(entries: Iterator[Entry], fraction: float, size: int) -> Iterator[tuple[str, Entry]]:
    """Pairs each entry with "train" or "eval". `size` is that of all their files, in bytes.

    Rows are held out whole, evenly spaced. A text gives its tail instead, if it is alone in its
    file, or is long and much of the data.
    """
    if not fraction:
        yield from zip(itertools.repeat("train"), entries)
        return
    share = Fraction(str(fraction))  # As written: in binary, 0.1 is a little more than a tenth.
    n_rows = n_held_out = 0
    owed = Fraction(0)  # In characters.
    for entry, following in itertools.pairwise(itertools.chain(entries, [None])):
        assert entry
        if isinstance(entry, Document):
            length = sum(map(len, entry.whole()))
            if entry.is_alone or length > max(_LONG, size / 4) or not (n_rows or following):
                # Small files add up their shares until one gives a tail, so that most stay whole.
                owed, most = owed + share * length, max(share, Fraction(1, 2)) * length
                is_due = not following or owed >= min(float(most), _LONG, fraction * size / 2)
                tail = math.ceil(min(owed, most)) if is_due else 0
                owed -= tail
                yield "train", _between(entry, 0, length - tail)
                if tail:
                    yield "eval", _between(entry, length - tail, length)
                continue
        # The first row is trained on and the second held out, so that neither part is empty.
        held_out = n_held_out * share.denominator < n_rows * share.numerator
        n_rows, n_held_out = n_rows + 1, n_held_out + held_out
        yield "eval" if held_out else "train", entry


def _between(document: Document, first: int, last: int) -> Document:
    def blocks() -> Iterator[str]:
        start, end = first, last
        for block in document.whole():
            if end <= 0:
                return
            yield block[max(start, 0) : end]
            start, end = start - len(block), end - len(block)

    return Document(document.origin, blocks)
