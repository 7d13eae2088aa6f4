"""Cuts a text of any length into short pieces that give the same tokens as the whole.

Cuts fall at the edges of words, and the tokenizer is asked about each. A piece is encoded after
the end of the one before it, whose tokens are then dropped, because some tokenizers treat the
start of a text specially.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from gptmesh.errors import InputError

PIECE_CHARACTERS = 1 << 13  # Longer pieces encode more slowly, and shorter ones need more cuts.
LONGEST_WORD = 1 << 20  # A longer one is cut anywhere, to bound memory. No text is lost.
_CONTEXT = 48
_CUTS_TRIED = 8
_WORD_EDGES = (  # The safest kind first.
    re.compile(r"(?<=\w)(?= \w)"),
    re.compile(r"(?<=[^\W_])(?=\W)|(?<=\S)(?=\s)"),
    re.compile(r"(?<=\s)(?=\S)"),
)

_Encode = Callable[[str], list[int]]
_Accept = Callable[[str, str], bool]  # Judges a cut by the text before and after it.


class Piece(NamedTuple):
    text: str
    n_repeated: int  # Its first tokens, which belong to the piece before it.
    start: int = 0  # Of its text, in the whole.


def encode_in_pieces(text: str, encode: _Encode) -> Iterator[int]:
    """A text's tokens. Given the text whole, the library would take many times its memory."""
    for piece in cut_for_tokenizer([text], encode):
        yield from encode(piece.text)[piece.n_repeated :]


def cut_for_tokenizer(blocks: Iterable[str], encode: _Encode) -> Iterator[Piece]:
    accepted: dict[str, int] = {}  # The text before the latest cut, and its number of tokens.

    def no_token_spans(before: str, after: str) -> bool:
        try:
            alone = encode(before)
            if encode(before + after)[: len(alone)] != alone:
                return False
        except InputError:  # The excerpt may split off an accent. A real fault is raised later.
            return False
        accepted[before] = len(alone)
        return True

    context, n_repeated, done = "", 0, 0
    for text in cut_between_words(blocks, no_token_spans):
        yield Piece(context + text, n_repeated, done - len(context))
        done += len(text)
        context, n_repeated = accepted.popitem() if accepted else ("", 0)  # A forced cut has none.


def cut_between_words(blocks: Iterable[str], accept: _Accept = lambda *_: True) -> Iterator[str]:
    held = ""
    searched = 0  # How much of `held` is known to have no place to cut.
    for block in blocks:
        for start in range(0, len(block), PIECE_CHARACTERS):
            held += block[start : start + PIECE_CHARACTERS]
            if len(held) <= PIECE_CHARACTERS:
                continue
            cut = _find_cut(held, max(searched, PIECE_CHARACTERS // 2), accept)
            if cut is None and len(held) < LONGEST_WORD:
                searched = len(held) - _CONTEXT
                continue
            yield held[:cut]
            held, searched = held[cut or len(held) :], 0
    if held:
        yield held


def _find_cut(text: str, earliest: int, accept: _Accept) -> int | None:
    latest = len(text) - _CONTEXT
    # Near the end if possible, so that little is left over.
    for start in (max(earliest, latest - 4 * _CONTEXT), earliest):
        for pattern in _WORD_EDGES:
            for match in itertools.islice(pattern.finditer(text, start, latest), _CUTS_TRIED):
                cut = match.start()
                if accept(text[cut - _CONTEXT : cut], text[cut : cut + _CONTEXT]):
                    return cut
    return None
