"""Hugging Face's weight files: one `model.safetensors`, or shards with an index."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import ml_dtypes  # noqa: F401  (Teaches NumPy, and so safetensors, bfloat16.)
import numpy as np
import safetensors
import safetensors.numpy

from gptmesh import storage
from gptmesh.config.messages import show
from gptmesh.errors import InputError
from gptmesh.model.weights import Shape

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
FLOAT_TYPES = ("F64", "F32", "F16", "BF16")


def shard_names(index_path: str) -> list[str]:
    """The files that an index names. Each is a safetensors file beside the index."""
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
                    header = file.get_slice(name)
                    self.shapes[name] = tuple(header.get_shape())
                    self.dtypes[name] = header.get_dtype()
                    self._paths[name] = path

    def read(self, name: str) -> np.ndarray:
        # Opened for each read, so that the pages of earlier tensors do not stay mapped.
        with _open(self._paths[name]) as file:
            return file.get_tensor(name)


@contextlib.contextmanager
def _open(path: str) -> Iterator[Any]:
    if not os.path.isfile(path):
        raise InputError(f"{path}: this weights file is missing. Fetch the model again.")
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            yield file
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(
            f"{path}: is cut off or damaged ({show(str(error))}). Delete it and fetch it again."
        ) from None


def write_tensors(
    folder: str, shapes: Mapping[str, Shape], make: Callable[[str], np.ndarray], shard_bytes: int
) -> None:
    """Writes float32 tensors, holding one shard at a time. A larger tensor gets its own shard."""
    sizes = {name: 4 * math.prod(shape) for name, shape in shapes.items()}
    shards = _pack(sizes, shard_bytes)
    files: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        content = safetensors.numpy.save(
            # safetensors writes an array's memory as it lies, whatever its strides.
            {name: np.ascontiguousarray(make(name), np.float32) for name in names},
            metadata={"format": "pt"},
        )
        storage.write_bytes(storage.join(folder, file if len(shards) > 1 else SINGLE_FILE), content)
        del content
        files |= dict.fromkeys(names, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
        storage.write_json(storage.join(folder, INDEX_FILE), index)


def _pack(sizes: Mapping[str, int], limit: int) -> list[list[str]]:
    shards: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if size > room:
            shards.append([])
            room = limit
        shards[-1].append(name)
        room -= size
    return shards
