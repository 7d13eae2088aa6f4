"""Documents, records and the order of batches. Knows no mesh, and imports no TensorFlow."""

from gptmesh.data.corpus import Corpus, open_corpus
from gptmesh.data.preparation import Recipe, prepare, prepare_once
from gptmesh.data.readers.layout import Reading
from gptmesh.data.tokenizer_training import train_tokenizer

__all__ = [
    "Corpus",
    "Reading",
    "Recipe",
    "open_corpus",
    "prepare",
    "prepare_once",
    "train_tokenizer",
]
