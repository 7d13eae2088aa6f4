"""The readers' results, without a tokenizer."""

import dataclasses

from gptmesh.data import Reading
from gptmesh.data.readers.data_files import DataFiles


def read_entries(inputs, to_score=False, **reading):
    files = DataFiles(inputs, dataclasses.replace(Reading(), **reading), to_score=to_score)
    yield from files.entries()
    files.log_notes()


def read_documents(inputs, text_key=None):
    """The texts that `eval` would read."""
    entries = read_entries(inputs, to_score=True, columns={"text": text_key} if text_key else {})
    return ("".join(entry.whole()) for entry in entries)
