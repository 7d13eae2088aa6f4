"""The tokenizers that are made here: bytes and characters."""

from collections.abc import Iterable, Sequence

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from gptmesh.tokenizer.tokenizer import END_OF_TEXT, Tokenizer


class _Bytes(Tokenizer):
    def encode_to_arrays(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The library gives the same ids, far more slowly."""
        return [np.frombuffer(text.encode(), np.uint8).astype(np.int32) for text in texts]


def bytes_tokenizer(eos_id: int | None = None) -> Tokenizer:
    """Ids 0 to 255 are the bytes of UTF-8, and 256 ends a text."""
    # Byte-level models spell a printable byte as itself, and the others as U+0100 and up.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    substitutes = iter(sorted(letter for letter in alphabet if ord(letter) > 255))
    spellings = [chr(byte) if chr(byte) in alphabet else next(substitutes) for byte in range(256)]
    inner = byte_level(_without_merges(spellings), split_words=False)
    inner.add_special_tokens([END_OF_TEXT])
    return _Bytes(inner, eos_id)


def chars_tokenizer(texts: Iterable[str]) -> Tokenizer:
    """One id for each character of the texts, in Unicode order, and a last one to end a text."""
    characters: set[str] = set()
    for text in texts:
        characters.update(text)
    inner = tokenizers.Tokenizer(_without_merges(sorted(characters)))
    inner.decoder = decoders.Fuse()
    inner.add_special_tokens([END_OF_TEXT])
    return Tokenizer(inner)


def byte_level(model: models.Model, split_words: bool = True) -> tokenizers.Tokenizer:
    inner = tokenizers.Tokenizer(model)
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=split_words)
    inner.decoder = decoders.ByteLevel()
    return inner


def _without_merges(spellings: list[str]) -> models.BPE:
    return models.BPE({token: i for i, token in enumerate([*spellings, END_OF_TEXT])}, [])
