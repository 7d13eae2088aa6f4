"""`ops` and `tf`, imported on first use: planning, export and checks of input need neither."""

import importlib
from typing import TYPE_CHECKING, Any

Tensor = Any  # A Mesh TensorFlow tensor, over named dimensions.
Slice = Any  # A TensorFlow tensor: one device's part of a `Tensor`.

if TYPE_CHECKING:
    from gptmesh import ops
    from gptmesh.runtime import tf
else:

    class _Lazy:
        def __init__(self, load):
            self._load = load

        def __getattr__(self, name):
            return getattr(self._load(), name)

    ops = _Lazy(lambda: importlib.import_module("gptmesh.ops"))
    tf = _Lazy(lambda: importlib.import_module("gptmesh.runtime").tf)

__all__ = ["Slice", "Tensor", "ops", "tf"]
