"""Training a tokenizer into a new file."""

import posixpath

from gptmesh import ownership, storage
from gptmesh.data import Reading, train_tokenizer
from gptmesh.data.readers.documents import Data
from gptmesh.errors import InputError
from gptmesh.tokenizer import Tokenizer
from gptmesh.tokenizer.settings import settings_path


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
