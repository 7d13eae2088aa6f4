"""Hugging Face's weight files: one `model.safetensors`, or shards with an index."""

import contextlib
import json
import math
import os
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes  # Importing it also lets safetensors read bfloat16.
import numpy as np
import safetensors

from gptmesh import storage
from gptmesh.config.messages import show
from gptmesh.errors import InputError
from gptmesh.model.weights import Shape

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
MAX_INDEX_BYTES = 16 * 2**20
_BAND_ELEMENTS = 2**20
_WRITTEN_TYPES: dict[str, tuple[str, np.dtype[Any]]] = {
    "float32": ("F32", np.dtype("<f4")),
    "bfloat16": ("BF16", np.dtype(ml_dtypes.bfloat16)),
    "float16": ("F16", np.dtype("<f2")),
}


def shard_names(index_path: str) -> list[str]:
    """The files that an index names. Each is a safetensors file beside the index."""
    if storage.size(index_path) > MAX_INDEX_BYTES:
        raise InputError(
            f"{index_path}: is over {MAX_INDEX_BYTES >> 20} MiB, too large for an index. "
            "Fetch the model again."
        )
    index = storage.read_json(index_path)
    files = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(files, dict) or not files:
        raise InputError(f'{index_path}: has no "weight_map". Fetch the model again.')
    for name in files.values():
        # By name, not by real path: in the hub's cache every file links out of its folder.
        plain = isinstance(name, str) and name.isprintable() and not set(name) & set("/\\:")
        if not plain or not name.endswith(".safetensors"):
            raise InputError(
                f"{index_path}: names {show(name)}, which is not a safetensors file in the same "
                "folder. Fetch the model again from a source that you trust."
            )
    return sorted(set(files.values()))


class TensorFiles:
    """The tensors in some safetensors files. Opening checks every header and file length."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.shapes: dict[str, Shape] = {}
        self.dtypes: dict[str, str] = {}
        self._paths: dict[str, str] = {}
        for path in paths:
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118  (Not a dict.)
                    if name in self._paths:
                        raise InputError(
                            f"{path}: holds {show(name)}, and so does {self._paths[name]}. "
                            "Fetch the model again."
                        )
                    header = file.get_slice(name)
                    self.shapes[name] = tuple(header.get_shape())
                    self.dtypes[name] = header.get_dtype()
                    self._paths[name] = path

    def read(self, name: str, rows: slice | None = None) -> np.ndarray:
        # Opened for each read, so that the pages of earlier tensors do not stay mapped.
        with _open(self._paths[name]) as file:
            tensor = file.get_tensor(name) if rows is None else file.get_slice(name)[rows]
        # The format has no checksum, so this is the only damage to values that can be seen.
        if not np.isfinite(tensor).all():
            raise _damaged(self._paths[name], f"{show(name)} holds values that are not finite")
        return tensor

    def unchanged(self, name: str) -> "OutputTensor":
        """To copy it bit for bit. Its values are not ours to judge: some bounds are infinite."""

        def pieces() -> list[np.ndarray]:
            with _open(self._paths[name]) as file:
                return [file.get_tensor(name)]

        shape, code = self.shapes[name], self.dtypes[name]
        if code.startswith("F") and code not in FLOAT_TYPES:  # NumPy has no such type.
            raise InputError(
                f"{self._paths[name]}: {show(name)} is stored as {code}. Use an unquantized model."
            )
        return OutputTensor(shape, code, _item_size(code) * math.prod(shape), pieces)


@contextlib.contextmanager
def _open(path: str) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            yield file
    except (safetensors.SafetensorError, OSError) as error:
        raise _damaged(path, show(str(error))) from None


def _damaged(path: str, cause: str) -> InputError:
    # The hub's cache links to the file, and deleting only the link would not mend it.
    content = os.path.realpath(path) if os.path.islink(path) else "it"
    return InputError(
        f"{path}: is cut off or damaged ({cause}). Delete {content} and fetch it again."
    )


class OutputTensor(NamedTuple):
    shape: Shape
    code: str  # Of its type.
    n_bytes: int
    pieces: Callable[[], Iterable[np.ndarray]]  # Its bytes in order, made only when asked for.

    @staticmethod
    def of(
        name: str, shape: Shape, dtype: str, bands: Callable[[str], Iterable[np.ndarray]]
    ) -> "OutputTensor":
        """`bands(name)` gives its rows, in any floating type."""

        def pieces() -> Iterator[np.ndarray]:
            for band in bands(name):
                # A few rows at a time, so that a transposed tensor is never copied whole.
                height = math.ceil(_BAND_ELEMENTS / math.prod(band.shape[1:]))
                for top in range(0, len(band), height):
                    yield narrowed(name, band[top : top + height], dtype)

        code, kind = _WRITTEN_TYPES[dtype]
        return OutputTensor(shape, code, kind.itemsize * math.prod(shape), pieces)


def write_tensors(folder: str, tensors: Mapping[str, OutputTensor], shard_bytes: int) -> None:
    """Holds one tensor at a time. One larger than a shard gets its own."""
    from huggingface_hub import split_state_dict_into_shards_factory

    split = split_state_dict_into_shards_factory(
        dict(tensors),
        get_storage_size=lambda tensor: tensor.n_bytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=shard_bytes,
    )
    for file, names in split.filename_to_tensors.items():
        write_tensor_file(storage.join(folder, file), {name: tensors[name] for name in names})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        storage.write_json(storage.join(folder, INDEX_FILE), index)


def write_tensor_file(path: str, tensors: Mapping[str, OutputTensor]) -> None:
    # The widest types come first, so that every tensor is aligned.
    tensors = dict(sorted(tensors.items(), key=lambda item: -_item_size(item[1].code)))
    try:
        with storage.open_binary(path, "wb") as output:
            output.write(_header(tensors))
            for piece in (piece for tensor in tensors.values() for piece in tensor.pieces()):
                output.write(piece.ravel().view(np.uint8).data)
            storage.sync(output)
    except OSError as error:
        error.filename = error.filename or path
        raise


def narrowed(name: str, values: np.ndarray, dtype: str) -> np.ndarray:
    """Rounded to `dtype`, and row-major. A value that it cannot hold is refused."""
    with np.errstate(over="ignore"):
        result = np.ascontiguousarray(values, _WRITTEN_TYPES[dtype][1])
    if dtype != "float32" and not np.isfinite(result).all():
        raise InputError(
            f'"{name}" holds {np.abs(values).max():.3g}, which is too large for {dtype}. '
            "Export it as bfloat16 or float32."
        )
    return result


def _item_size(code: str) -> int:
    """A type's code holds its number of bits, as in "BF16" or "F8_E4M3". "BOOL" is a byte."""
    return int(bits[0]) // 8 if (bits := re.search(r"\d+", code)) else 1


def _header(tensors: Mapping[str, OutputTensor]) -> bytes:
    """Written here because the library takes a file's tensors only all at once."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.n_bytes
        entries[name] = {"dtype": tensor.code, "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # Aligns the values, for readers that map the file.
    return struct.pack("<Q", len(text)) + text
