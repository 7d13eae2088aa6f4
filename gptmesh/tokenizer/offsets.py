"""Tokens with their offsets. The library takes much memory for each, so a long text is split."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding

from gptmesh.tokenizer.pieces import cut_for_tokenizer

WHOLE_CHARACTERS = 1 << 18  # A text up to this long is encoded at once.

Encode = Callable[[str], Encoding]


class Located(NamedTuple):
    ids: NDArray[np.int32]
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]

    @classmethod
    def of(cls, encoding: Encoding, skipped: int = 0, shift: int = 0) -> "Located":
        offsets = np.array(encoding.offsets, np.int64).reshape(-1, 2)[skipped:] + shift
        return cls(np.array(encoding.ids, np.int32)[skipped:], *offsets.T)


def located(text: str, encode: Encode) -> Iterator[Located]:
    """The text's tokens, in one or more runs."""
    if len(text) <= WHOLE_CHARACTERS:
        yield Located.of(encode(text))
        return
    for piece in cut_for_tokenizer([text], lambda part: encode(part).ids):
        yield Located.of(encode(piece.text), piece.n_repeated, piece.start)


def ids_of(text: str, encode: Encode) -> NDArray[np.int32]:
    return np.concatenate([run.ids for run in located(text, encode)])


def encode_pair(prompt: str, completion: str, encode: Encode) -> tuple[list[int], int]:
    """The ids of the two as one text, and how many are the prompt's."""
    ids: list[int] = []
    alone, n_prompt = ids_of(prompt, encode), 0
    for run in located(prompt + completion, encode):
        if n_prompt == len(ids):
            n_prompt += count_prompt_tokens(run, len(prompt), alone[n_prompt:])
        ids += run.ids.tolist()
    return ids, n_prompt


def count_prompt_tokens(whole: Located, n_characters: int, alone: np.ndarray) -> int:
    """`alone` has the ids of the prompt by itself, which may end in other tokens."""
    # Offsets do not suffice: in a run of fallback bytes, each has the offsets of the whole run.
    past = (whole.starts >= n_characters) | (whole.ends > n_characters)
    shared = min(len(alone), len(whole.ids))
    past[:shared] &= alone[:shared] != whole.ids[:shared]
    return int(past.argmax()) if past.any() else len(whole.ids)
