"""Holding work back until other work is done, which is what lets recomputation save memory."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence

from gptmesh.mesh.kernel import inline_kernels
from gptmesh.runtime import tf

_in_xla = contextvars.ContextVar("in_xla", default=False)


@contextlib.contextmanager
def one_xla_program() -> Iterator[None]:
    """Builds a graph that XLA is to compile whole."""
    token = _in_xla.set(True)
    try:
        with inline_kernels():
            yield
    finally:
        _in_xla.reset(token)


def once_made(x: tf.Tensor, others: Sequence[tf.Tensor], name: str | None = None) -> tf.Tensor:
    """`x`, for work that is not to start before `others` exist."""
    if _in_xla.get():  # It ignores control edges, and would merge what is made twice.
        from tensorflow.compiler.tf2xla.ops import gen_xla_ops

        return gen_xla_ops.xla_optimization_barrier([x, *others], name)[0]
    with tf.control_dependencies(others):
        return tf.identity(x, name)
