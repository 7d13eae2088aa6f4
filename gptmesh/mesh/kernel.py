"""Kernels: TensorFlow functions of slices, which XLA compiles once for all layers."""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from gptmesh.mesh.shim import tf

_use_xla = contextvars.ContextVar("use_xla", default=True)
_kernels: set[Callable[..., Any]] = set()


@contextlib.contextmanager
def inline_kernels() -> Iterator[None]:
    """Builds kernels as plain operations: for export, or inside a larger XLA program."""
    token = _use_xla.set(False)
    try:
        yield
    finally:
        _use_xla.reset(token)


@functools.cache
def _compiled(function: Callable[..., Any], settings: tuple[tuple[str, Any], ...]) -> Any:
    def program(*tensors: Any) -> Any:
        with inline_kernels():
            return function(*tensors, **dict(settings))

    program.__name__ = function.__name__
    return tf.function(program, jit_compile=True, autograph=False)


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles a function. Tensors go by position, and hashable constants by keyword."""

    @functools.wraps(function)
    def call(*tensors: Any, **settings: Any) -> Any:
        if not _use_xla.get():
            return function(*tensors, **settings)
        return _compiled(function, tuple(settings.items()))(*tensors)

    _kernels.add(call)
    return call


def is_compiled(function: Callable[..., Any]) -> bool:
    """Whether a call made now would run as an XLA program of its own."""
    return _use_xla.get() and function in _kernels


def to_float32(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(x, tf.float32)


def sizes(x: tf.Tensor) -> list[Any]:
    """The size of each axis: an integer where it is known, else a tensor."""
    return [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(x.shape)]


def as_matrix(x: tf.Tensor, column_axes: int) -> tf.Tensor:
    return tf.reshape(x, [-1, math.prod(x.shape[x.shape.rank - column_axes :])])


def sum_leading(x: tf.Tensor, keep: int) -> tf.Tensor:
    """Sums over all but the last `keep` axes."""
    return tf.reduce_sum(x, list(range(x.shape.rank - keep)))
