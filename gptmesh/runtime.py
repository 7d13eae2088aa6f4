"""The one importer of TensorFlow: sets what it reads at import, and keeps it quiet."""

import contextlib
import gc
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

from gptmesh.waiting import stderr_redirected, waiting

# Someone who sets the log level wants to see TensorFlow's own messages.
_QUIET = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") == "3"
# TensorFlow's default depends on the processor; its other products run at 0.6 of the speed.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
# Gives each logical CPU device its own threads, in the number that its session asks for.
os.environ.setdefault("TF_OVERRIDE_GLOBAL_THREADPOOL", "1")
# GPUs are JAX's. Where TensorFlow sees them too, it would take all their memory at its first use.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hides the banners that native code prints whatever the log level, unless the block fails."""
    if not _QUIET:
        yield
        return
    with tempfile.TemporaryFile() as hidden:
        try:
            with stderr_redirected(hidden.fileno()):
                yield
        except BaseException:
            hidden.seek(0)
            with open(2, "wb", closefd=False) as stderr:
                stderr.write(hidden.read())
            raise


@contextlib.contextmanager
def _deferred(*modules: str) -> Iterator[None]:
    """Makes optional imports fail within the block. They work as usual afterwards."""
    absent = [name for name in modules if name not in sys.modules]
    sys.modules.update(dict.fromkeys(absent))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in absent:
            del sys.modules[name]


@contextlib.contextmanager
def not_collecting() -> Iterator[None]:
    """For a block that makes no garbage. Each collection would walk all of TensorFlow."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


_ALREADY_IMPORTED = "tensorflow" in sys.modules

# TensorFlow tries these for converters and tools that we never use. They cost time and memory.
_UNUSED = (
    "jax",
    "keras.src.optimizers",
    "tf_keras.src.optimizers",
    "scipy",
    "botocore",
    "h5py",
    "dill",
)

with waiting("Importing TensorFlow"), quietly(), not_collecting(), _deferred(*_UNUSED):
    import tensorflow as tf

if _QUIET and not _ALREADY_IMPORTED:
    tf.get_logger().setLevel(logging.ERROR)

__all__ = ["not_collecting", "quietly", "sizes", "tf"]


def sizes(x: tf.Tensor) -> list[Any]:
    """The size of each axis: an integer where it is known, else a tensor."""
    return [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(x.shape)]
