"""Writes a stream of documents, joined by end-of-text, as files of equally long records.

An example, or each side of a preference, is instead a record of its own.
"""

import contextlib
from collections.abc import Sequence
from typing import IO

import numpy as np

from gptmesh import storage
from gptmesh.data.manifest import Part
from gptmesh.data.record_index import IndexBuilder, store_beside
from gptmesh.data.records import Tokens, encode_record

RECORD_TOKENS = 2049  # What GPT-Neo's trainer expects at its usual context of 2,048.
TOKENS_PER_FILE = 1 << 26


class PartWriter:
    """Makes no file until there is a record to write."""

    def __init__(self, folder: str, name: str, eos_id: int, bos_id: int | None) -> None:
        self._folder, self._name, self._eos_id = folder, name, eos_id
        self._eos = np.array([eos_id], np.int32)
        # If BOS is the end-of-text token, one token between two documents serves as both.
        self._bos = ~np.array([] if bos_id in (None, eos_id) else [bos_id], np.int32)
        self._n_documents = self._n_tokens = self._n_held = 0
        self._held: list[Tokens] = []
        self._files: dict[str, str] = {}
        self._file: IO[bytes] | None = None
        self._index = IndexBuilder(eos_id)

    def start_document(self) -> None:
        if self._n_documents:
            self.add(self._eos)
        if len(self._bos):
            self.add(self._bos)
        self._n_documents += 1

    def add(self, tokens: Tokens) -> None:
        self._held.append(tokens)
        self._n_held += len(tokens)
        if self._n_held >= RECORD_TOKENS:
            held = np.concatenate(self._held)
            self._n_held %= RECORD_TOKENS
            records, rest = np.split(held, [len(held) - self._n_held])
            self._held = [rest]
            for record in records.reshape(-1, RECORD_TOKENS):
                self._write(record)

    def add_example(self, records: Sequence[Tokens]) -> None:
        self._n_documents += 1
        for record in records:
            self._write(record)

    def finish(self) -> Part:
        if self._n_held:
            self._write(np.concatenate(self._held))
        self._finish_file()
        return Part(self._n_documents, self._n_tokens, self._files)

    def close(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):
                self._file.close()

    def _file_name(self) -> str:
        return f"{self._name}-{len(self._files):05}.tfrecords"

    def _write(self, tokens: Tokens) -> None:
        if self._file is None:
            self._file = storage.open_binary(storage.join(self._folder, self._file_name()), "wb")
        record = encode_record(tokens)
        self._file.write(record)
        self._index.add(tokens, record)
        self._n_tokens += len(tokens)
        if self._index.n_tokens >= TOKENS_PER_FILE:
            self._finish_file()

    def _finish_file(self) -> None:
        if self._file:
            storage.sync(self._file)
            self._file.close()
            name, index = self._file_name(), self._index.finish()
            store_beside(storage.join(self._folder, name), self._eos_id, index)
            self._files[name] = index.sha256
            self._file, self._index = None, IndexBuilder(self._eos_id)
