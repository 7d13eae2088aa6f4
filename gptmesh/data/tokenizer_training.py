"""Training a byte-level BPE tokenizer on a user's documents."""

import posixpath
import sys

from tokenizers import models, pre_tokenizers, trainers

from gptmesh import ownership, storage
from gptmesh.data.readers.documents import Data, DataFiles
from gptmesh.data.readers.layout import Reading
from gptmesh.errors import InputError
from gptmesh.tokenizer.builders import byte_level
from gptmesh.tokenizer.pieces import cut_between_words
from gptmesh.tokenizer.settings import settings_path
from gptmesh.tokenizer.tokenizer import END_OF_TEXT, MAX_VOCAB_SIZE, Tokenizer


def train_tokenizer(inputs: Data, vocab_size: int, reading: Reading | None = None) -> Tokenizer:
    """Trains byte-level BPE, as GPT-2's. A small text may give fewer than `vocab_size` ids."""
    if not 257 <= vocab_size <= MAX_VOCAB_SIZE:
        raise InputError(
            f"a vocabulary size of {vocab_size:,} is out of range. Choose from 257 (the bytes and "
            f"end-of-text) to {MAX_VOCAB_SIZE:,}."
        )
    files = DataFiles(inputs, reading or Reading())
    inner = byte_level(models.BPE())
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=sys.stderr.isatty(),
    )
    texts = (text for entry in files.entries() for text in cut_between_words(entry.whole()))
    inner.train_from_iterator(texts, trainer)
    files.log_notes()
    return Tokenizer(inner)


def write_new_tokenizer(inputs: Data, vocab_size: int, output: str, reading: Reading) -> Tokenizer:
    _require_new(output)
    tokenizer = train_tokenizer(inputs, vocab_size, reading)
    _require_new(output)  # Training takes a while.
    storage.make_dirs(posixpath.dirname(output) or ".")
    tokenizer.save(output)
    return tokenizer


def _require_new(output: str) -> None:
    ownership.require_new(output)
    if storage.kind(settings := settings_path(output)):
        raise InputError(
            f"{settings}: would be read as the settings of {output}. Move it, or choose another "
            "output."
        )
