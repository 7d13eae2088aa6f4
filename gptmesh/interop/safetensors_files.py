"""Hugging Face's weight files: one `model.safetensors`, or shards with an index."""

import contextlib
import json
import math
import os
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any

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


def write_tensors(
    folder: str,
    shapes: Mapping[str, Shape],
    make: Callable[[str], np.ndarray],
    shard_bytes: int,
    dtype: str,
) -> None:
    """Writes tensors, holding one at a time. One larger than a shard gets its own."""
    from huggingface_hub import split_state_dict_into_shards_factory

    split = split_state_dict_into_shards_factory(
        dict(shapes),
        get_storage_size=lambda shape: _size(shape, dtype),
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=shard_bytes,
    )
    for file, names in split.filename_to_tensors.items():
        write_tensor_file(storage.join(folder, file), {x: shapes[x] for x in names}, make, dtype)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        storage.write_json(storage.join(folder, INDEX_FILE), index)


def write_tensor_file(
    path: str, shapes: Mapping[str, Shape], make: Callable[[str], np.ndarray], dtype: str
) -> None:
    try:
        with storage.open_binary(path, "wb") as output:
            output.write(_header(shapes, dtype))
            for name in shapes:
                _write_values(output, name, make(name), dtype)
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


def _size(shape: Shape, dtype: str) -> int:
    return _WRITTEN_TYPES[dtype][1].itemsize * math.prod(shape)


def _header(shapes: Mapping[str, Shape], dtype: str) -> bytes:
    """Written here because the library takes a file's tensors only all at once."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    code, end = _WRITTEN_TYPES[dtype][0], 0
    for name, shape in shapes.items():
        start, end = end, end + _size(shape, dtype)
        entries[name] = {"dtype": code, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # Aligns the values, for readers that map the file.
    return struct.pack("<Q", len(text)) + text


def _write_values(output: IO[bytes], name: str, tensor: np.ndarray, dtype: str) -> None:
    """In bands of rows, so that a transposed tensor is never copied whole."""
    height = math.ceil(_BAND_ELEMENTS / math.prod(tensor.shape[1:]))
    for top in range(0, len(tensor), height):
        output.write(narrowed(name, tensor[top : top + height], dtype).ravel().view(np.uint8).data)
