"""Encodes a text of any length, in short pieces that give the same tokens as the whole.

Cuts fall at the edges of words, and the tokenizer is asked about each. A piece is encoded after
the end of the one before it, whose tokens are then dropped, because some tokenizers treat the
start of a text specially.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tokenizers

from gptmesh.errors import InputError

WHOLE_CHARACTERS = 1 << 18  # A text up to this long is encoded at once.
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


class Encoder:
    """Encodes on all cores, adds no special token, and refuses a character that has no token."""

    def __init__(self, inner: tokenizers.Tokenizer, markers: str = "") -> None:
        """Takes `inner` over. `markers` is a pattern for text that is encoded only whole."""
        self._inner, self._markers = inner, markers
        # The post-processor would trim spaces off the tokens' offsets.
        inner.post_processor = tokenizers.processors.Sequence([])
        if isinstance(inner.model, tokenizers.models.BPE) and inner.model.unk_token is None:
            # BPE drops a character that it lacks. With an unknown token that it lacks too, it
            # raises an error instead.
            inner.model.unk_token = "<|not in the vocabulary|>"

    def ids(self, texts: Sequence[str]) -> Iterator[Iterable[int]]:
        short = iter(self._run([text for text in texts if len(text) <= WHOLE_CHARACTERS]))
        for text in texts:
            is_short = len(text) <= WHOLE_CHARACTERS
            yield next(short).ids if is_short else encode_in_pieces(text, self._at_once)

    def pairs(self, pairs: Sequence[tuple[str, str]]) -> Iterator[tuple[list[int], int]]:
        """For each (prompt, completion): the ids of the two as one text, and the prompt's count."""
        texts, prompts = ["".join(pair) for pair in pairs], [prompt for prompt, _ in pairs]
        short = iter(self._run([x for x in texts if len(x) <= WHOLE_CHARACTERS], offsets=True))
        for text, prompt, prompt_ids in zip(texts, prompts, self.ids(prompts), strict=True):
            is_short, alone = len(text) <= WHOLE_CHARACTERS, np.fromiter(prompt_ids, np.int32)
            ids: list[int] = []
            n_prompt = 0
            for piece in [Piece(text, 0)] if is_short else cut_for_tokenizer([text], self._at_once):
                encoding = next(short) if is_short else self._run([piece.text], offsets=True)[0]
                new = encoding.ids[piece.n_repeated :]
                if n_prompt == len(ids):
                    offsets, end = encoding.offsets[piece.n_repeated :], len(prompt) - piece.start
                    n_prompt += _count_before(end, new, offsets, alone[n_prompt:])
                ids += new
            yield ids, n_prompt

    def _at_once(self, text: str) -> list[int]:
        return list(self._run([text])[0].ids)

    def _run(self, texts: list[str], offsets: bool = False) -> list[tokenizers.Encoding]:
        encode = self._inner.encode_batch if offsets else self._inner.encode_batch_fast
        try:
            return list(encode(texts, add_special_tokens=False))
        except Exception:  # The library raises no narrower class, and does not name the character.
            for character in dict.fromkeys(re.sub(self._markers, "", "".join(texts))):
                try:
                    encode([character], add_special_tokens=False)
                except Exception:
                    raise InputError(
                        f"the tokenizer has no token for {character!r} (U+{ord(character):04X}). "
                        "Remove it from the text, or use a tokenizer that covers it."
                    ) from None
            raise


def _count_before(
    end: int, ids: list[int], offsets: list[tuple[int, int]], alone: np.ndarray
) -> int:
    """How many of `ids` lie before the character `end`. `alone` encodes that text by itself."""
    starts, stops = np.array(offsets, np.int64).reshape(-1, 2).T
    past, shared = (starts >= end) | (stops > end), min(len(alone), len(ids))
    # Offsets do not suffice: in a run of fallback bytes, each has the offsets of the whole run.
    past[:shared] &= alone[:shared] != ids[:shared]
    return int(past.argmax()) if past.any() else len(ids)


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
