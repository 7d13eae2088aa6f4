"""Other trainers' files of token ids, read in place: nanoGPT's, llm.c's and Megatron's."""

import dataclasses
import struct
from typing import IO

import numpy as np
from numpy.typing import NDArray

from gptmesh import storage
from gptmesh.data.manifest import RecordFile
from gptmesh.data.records import Integers
from gptmesh.errors import InputError, option
from gptmesh.text_files import open_input

TOKENS, MEGATRON_INDEX = SUFFIXES = ".bin", ".idx"

_RECORD_TOKENS = 2049  # A stream is read in pieces as long as a prepared folder's records.
_SAMPLE_BYTES = 1 << 14
# llm.c's header is 256 int32s: a date as the magic number, a version, the number of ids, zeros.
_LLMC_BYTES = 1024
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
# Megatron's magic, version, code for the ids' type, and numbers of sequences and document edges.
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_DTYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_OTHER_FORMATS = (b"PK\x03\x04", b"\x93NUMPY")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenFile(RecordFile):
    trainer: str  # Whose format it is.
    dtype: str
    n_tokens: int
    header_bytes: int = 0
    # Megatron's .idx, which says where documents end, and the time of its last change.
    documents: tuple[str, int] | None = None

    @property
    def format(self) -> str:
        return f"{self.trainer}'s {8 * np.dtype(self.dtype).itemsize}-bit ids"

    def record_edges(self) -> Integers:
        """The first token of each record, and then `n_tokens`."""
        if self.documents:
            return _read_megatron_index(self.documents[0])[1]
        return np.append(np.arange(0, self.n_tokens, _RECORD_TOKENS), self.n_tokens)

    def offset(self, token: Integers) -> Integers:
        return self.header_bytes + token * np.dtype(self.dtype).itemsize

    def read(self, stream: IO[bytes], count: int) -> NDArray[np.integer]:
        """The next `count` ids, as they are stored."""
        size = count * np.dtype(self.dtype).itemsize
        if len(data := stream.read(size)) != size:
            raise InputError(f"{self.path}: was cut off while in use. Restore the file.")
        ids = np.frombuffer(data, self.dtype)
        if ids.min(initial=0) < 0:
            fault = f"read as {self.format}, holds the negative token id {ids.min()}"
            raise InputError(f"{self.path}: {fault}. Write the file again.")
        return ids


def open_token_file(path: str) -> TokenFile:
    """Tells the format by an .idx beside the file, or else by its first bytes."""
    with open_input(path) as stream:
        sample, size = stream.read(_SAMPLE_BYTES), storage.size(path)
    index = path.removesuffix(TOKENS) + MEGATRON_INDEX
    if storage.exists(index):
        dtype, edges = _read_megatron_index(index)
        documents, n_tokens = (index, storage.modified_at(index)), int(edges[-1])
        file = TokenFile(
            path, trainer="Megatron", dtype=dtype, n_tokens=n_tokens, documents=documents
        )
    else:
        file = _llmc(path, sample) or _nanogpt(path, sample, size)
    if size != (expected := file.header_bytes + file.n_tokens * np.dtype(file.dtype).itemsize):
        raise InputError(
            f"{path}: has {size:,} bytes, but {index if file.documents else 'its llm.c header'} "
            f"promises {expected:,}. It is cut off or mixed up with another: get a whole copy."
        )
    if not file.n_tokens:
        raise InputError(f"{path}: holds 0 tokens. Fill it, or remove it.")
    return file


def _llmc(path: str, sample: bytes) -> TokenFile | None:
    magic, version, count = struct.unpack_from("<iii", sample.ljust(12, b"\0"))
    if dtype := _LLMC_DTYPES.get((magic, version)):
        return TokenFile(
            path, trainer="llm.c", dtype=dtype, n_tokens=count, header_bytes=_LLMC_BYTES
        )
    if magic // 10_000 == 2024 and sample[256:_LLMC_BYTES] == bytes(768):
        raise InputError(
            f"{path}: has an llm.c header (magic {magic}, version {version}), but not that of a "
            "token file. Leave out its weights, tokenizers and HellaSwag files."
        )
    return None


def _nanogpt(path: str, sample: bytes, size: int) -> TokenFile:
    """Nothing marks this format, so whatever is plainly something else is refused."""
    ids = np.frombuffer(sample, "<u2", len(sample) // 2)
    low, high = int(ids[::2].max(initial=0)), int(ids[1::2].max(initial=0))
    if sample.startswith(_OTHER_FORMATS):
        fault = (
            "it is a zip, a NumPy file or PyTorch's weights. Save the ids with NumPy's `tofile`."
        )
    elif len(sample) >= 256 and min(sample) >= ord("\t"):
        fault = f"it seems to be text. Rename it to .txt, and give it with {option('data')}."
    elif size % 2:
        fault = f"its {size:,} bytes are an odd number. If it is cut off, get a whole copy."
    elif len(ids) >= 32 and high < 16 and low > 4 * high:  # The upper halves of wider ids.
        fault = "they seem to have 32 bits or more. Add the header or the .idx, or write 16 bits."
    else:
        return TokenFile(path, trainer="nanoGPT", dtype="<u2", n_tokens=size // 2)
    raise InputError(
        f"{path}: has no llm.c header or Megatron .idx, and is not nanoGPT's 16-bit ids: {fault}"
    )


def _read_megatron_index(path: str) -> tuple[str, Integers]:
    """The ids' type, and the first token of each document followed by the number of tokens."""
    with open_input(path) as stream:
        data = stream.read()
    start = _MEGATRON_HEADER.size
    magic, version, code, n_sequences, n_edges = _MEGATRON_HEADER.unpack(data[:start].ljust(start))
    if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_DTYPES:
        raise InputError(
            f"{path}: is not Megatron's index of integer ids (MMIDIDX, version 1). "
            "Write it with Megatron's preprocess_data.py, in the mmap format."
        )
    dtype = _MEGATRON_DTYPES[code]
    if len(data) == start + 12 * n_sequences + 8 * n_edges:
        lengths = np.frombuffer(data, "<i4", n_sequences, start)
        offsets = np.frombuffer(data, "<i8", n_sequences, start + 4 * n_sequences)
        # A document may be several sequences, one for each sentence.
        documents = np.frombuffer(data, "<i8", n_edges, start + 12 * n_sequences)
        edges = np.append(0, np.cumsum(lengths, dtype=np.int64))
        if (
            (lengths >= 0).all()
            and (offsets == edges[:-1] * np.dtype(dtype).itemsize).all()
            and ((documents >= 0) & (documents <= n_sequences)).all()
        ):
            return dtype, np.union1d(edges[documents], edges[[0, -1]])
    raise InputError(f"{path}: is cut off, damaged, or indexes more than text. Get a whole copy.")
