"""Tokenizers, records and the order of batches. Knows no mesh, and imports no TensorFlow."""

from gptmesh.data.corpus import Batch, Corpus, open_corpus
from gptmesh.data.documents import read_documents
from gptmesh.data.manifest import Manifest
from gptmesh.data.preparation import prepare, prepare_once
from gptmesh.data.text_files import read_json_lines, read_text
from gptmesh.data.tokenizer import TextStream, Tokenizer
from gptmesh.data.tokenizer_builders import train_tokenizer
from gptmesh.data.tokenizer_loading import load_tokenizer

__all__ = [
    "Batch",
    "Corpus",
    "Manifest",
    "TextStream",
    "Tokenizer",
    "load_tokenizer",
    "open_corpus",
    "prepare",
    "prepare_once",
    "read_documents",
    "read_json_lines",
    "read_text",
    "train_tokenizer",
]
