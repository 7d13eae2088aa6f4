"""The one importer of Mesh TensorFlow, which asks for two names that TensorFlow has moved."""

import contextlib
import types
from collections.abc import Iterator
from typing import Any

from gptmesh.runtime import quietly, tf


@contextlib.contextmanager
def _lent(module: Any, name: str, value: Any) -> Iterator[None]:
    """Supplies a missing name for the import alone, so that no other library mistakes it."""
    if hasattr(module, name):
        yield
        return
    setattr(module, name, value)
    try:
        yield
    finally:
        delattr(module, name)


with quietly():
    import tensorflow.compat.v1 as _v1
    from tensorflow.python.framework import ops as _ops

    _estimator = types.SimpleNamespace(
        SessionRunHook=_v1.train.SessionRunHook,
        CheckpointSaverListener=_v1.train.CheckpointSaverListener,
    )
    _register = tf.register_tensor_conversion_function
    with (
        _lent(_v1, "estimator", _estimator),
        _lent(_ops, "register_tensor_conversion_function", _register),
    ):
        import mesh_tensorflow as mtf

__all__ = ["mtf", "tf"]
