"""TensorFlow's collective operations among a group of devices, one in each of its processes."""

import collections
import functools
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence

from gptmesh.mesh.kernel import sizes
from gptmesh.runtime import tf

# The runtime ties an instance key to one size for good, so an operation whose size varies rounds it
# up to a power of two, and has a key for each.
_SIZES = [2**power for power in range(31)]
# These never start again, since a process's graphs share its server.
_instances: dict[int, Iterator[int]] = collections.defaultdict(
    lambda: itertools.count(1, len(_SIZES))
)


class Order:
    """Runs collectives in the order of their making, as NCCL needs in every process."""

    def __init__(self) -> None:
        self._last: dict[tf.Graph, tf.Tensor] = {}  # A loop's body is a graph of its own.

    def run_next(self, make: Callable[[], tf.Tensor]) -> tf.Tensor:
        graph = tf.compat.v1.get_default_graph()
        with tf.control_dependencies([self._last[graph]] if graph in self._last else []):
            self._last[graph] = make()
        return self._last[graph]


class Group:
    """`members` are (process, device name). All must make the same operations in the same order."""

    def __init__(
        self, members: Sequence[tuple[int, str]], process: int, order: Order, timeout: float = 0
    ) -> None:
        self._size, self._device = len(members), dict(members)[process]
        self._key = zlib.crc32(repr(list(members)).encode()) >> 1
        self._order, self._timeout = order, timeout

    def reduce(self, x: tf.Tensor, kind: str = "SUM") -> tf.Tensor:
        """Every member gets the same bits."""
        merge = {"SUM": "Add", "MAX": "Max", "MIN": "Min"}[kind]
        reduce = functools.partial(tf.raw_ops.CollectiveReduceV2, merge_op=merge, final_op="Id")
        with tf.device(self._device):
            return _with_shape(self._exchange(reduce, x, 1), sizes(x))

    def concat(self, x: tf.Tensor, axis: int) -> tf.Tensor:
        """The members' tensors, which have one shape, joined in the order of their processes."""
        with tf.device(self._device):
            shape = sizes(x)
            parts = self._exchange(tf.raw_ops.CollectiveGatherV2, x, self._size)
            parts = tf.reshape(parts, [self._size, *shape])
            axes = [*range(1, axis + 1), 0, *range(axis + 1, len(shape) + 1)]
            shape[axis] *= self._size
            return _with_shape(tf.transpose(parts, axes), shape)

    def _exchange(self, operation: Callable[..., tf.Tensor], x: tf.Tensor, rows: int) -> tf.Tensor:
        """Gives [rows, the size of x]."""
        flat, key = tf.reshape(tf.cast(x, _carrier(x.dtype)), [-1]), next(_instances[self._key])
        if varies := not x.shape.is_fully_defined():
            power = tf.reduce_sum(tf.cast(tf.size(x) > _SIZES, tf.int32))
            flat, key = tf.pad(flat, [[0, tf.gather(_SIZES, power) - tf.size(x)]]), key + power
        result = self._order.run_next(
            lambda: operation(
                input=flat,
                group_size=self._size,
                group_key=self._key,
                instance_key=key,
                ordering_token=[],
                communication_hint="nccl" if "GPU" in self._device else "ring",
                timeout_seconds=self._timeout,
            )
        )
        result = tf.reshape(result, [rows, -1])
        return tf.cast(result[:, : tf.size(x)] if varies else result, x.dtype)


def _carrier(dtype: tf.DType) -> tf.DType:
    """A type that holds the values exactly, and that both the ring and NCCL take."""
    if dtype.is_floating:
        return dtype if dtype.size >= 4 else tf.float32
    return tf.int64


def _with_shape(x: tf.Tensor, shape: Sequence[int | tf.Tensor]) -> tf.Tensor:
    known = [size if isinstance(size, int) else None for size in shape]
    return tf.ensure_shape(tf.reshape(x, shape), known)
