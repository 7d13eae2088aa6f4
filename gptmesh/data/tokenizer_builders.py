"""The tokenizers that are made here: bytes, characters and byte-level BPE."""

import sys
from collections.abc import Iterable, Sequence

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from gptmesh.data.documents import Inputs, documents_in, find_text_files
from gptmesh.data.example import Tokens
from gptmesh.data.pieces import cut_between_words
from gptmesh.data.tokenizer import END_OF_TEXT, MAX_VOCAB_SIZE, Tokenizer
from gptmesh.errors import InputError


class _Bytes(Tokenizer):
    def encode_to_arrays(self, texts: Sequence[str]) -> list[Tokens]:
        """The library gives the same ids, far more slowly."""
        return [np.frombuffer(text.encode(), np.uint8).astype(np.int32) for text in texts]


def bytes_tokenizer(eos_id: int | None = None) -> Tokenizer:
    """Ids 0 to 255 are the bytes of UTF-8, and 256 ends a text."""
    # Byte-level models spell a printable byte as itself, and the others as U+0100 and up.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(letter for letter in alphabet if ord(letter) > 255))
    spellings = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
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


def train_tokenizer(inputs: Inputs, vocab_size: int, text_key: str = "text") -> Tokenizer:
    """Trains byte-level BPE, as GPT-2's. A small text may give fewer than `vocab_size` ids."""
    if not 257 <= vocab_size <= MAX_VOCAB_SIZE:
        raise InputError(
            f"a vocabulary size of {vocab_size:,} is out of range. Choose from 257 (the bytes and "
            f"end-of-text) to {MAX_VOCAB_SIZE:,}."
        )
    documents = documents_in(find_text_files(inputs), text_key)
    inner = byte_level(models.BPE())
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=sys.stderr.isatty(),
    )
    texts = (text for document in documents for text in cut_between_words(document.whole()))
    inner.train_from_iterator(texts, trainer)
    return Tokenizer(inner)


def byte_level(model: models.Model, split_words: bool = True) -> tokenizers.Tokenizer:
    inner = tokenizers.Tokenizer(model)
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=split_words)
    inner.decoder = decoders.ByteLevel()
    return inner


def _without_merges(spellings: list[str]) -> models.BPE:
    return models.BPE({token: i for i, token in enumerate([*spellings, END_OF_TEXT])}, [])
