"""The readers' results, without a tokenizer."""

import dataclasses

from gptmesh.data import Reading
from gptmesh.data.manifest import RecordFile
from gptmesh.data.readers.documents import DataFiles
from gptmesh.data.record_index import load_indexes


def read_entries(inputs, to_score=False, **reading):
    files = DataFiles(inputs, dataclasses.replace(Reading(), **reading), to_score=to_score)
    yield from files.entries()
    files.log_notes()


def read_documents(inputs, text_key=None):
    """The texts that `eval` would read."""
    entries = read_entries(inputs, to_score=True, columns={"text": text_key} if text_key else {})
    return ("".join(entry.whole()) for entry in entries)


def load_index(path, eos_id, caches):
    return load_indexes([RecordFile(path)], eos_id, caches)[0]
