"""All that is used of TensorFlow's private API: the file to check when TensorFlow is upgraded."""

import contextlib
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from gptmesh.runtime import tf

# isort: split
from tensorflow.core.protobuf.config_pb2 import CallableOptions
from tensorflow.python.distribute.cluster_resolver import slurm_cluster_resolver
from tensorflow.python.framework import ops
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable


@contextlib.contextmanager
def names_for_mesh_tensorflow() -> Iterator[None]:
    """Supplies two names that TensorFlow has moved, while Mesh TensorFlow is imported."""
    import tensorflow.compat.v1 as v1

    estimator = types.SimpleNamespace(
        SessionRunHook=v1.train.SessionRunHook,
        CheckpointSaverListener=v1.train.CheckpointSaverListener,
    )
    register = tf.register_tensor_conversion_function
    with (
        _lent(v1, "estimator", estimator),
        _lent(ops, "register_tensor_conversion_function", register),
    ):
        yield


@contextlib.contextmanager
def _lent(module: Any, name: str, value: Any) -> Iterator[None]:
    """Supplies a missing name for the block alone, so that no other library mistakes it."""
    if hasattr(module, name):
        yield
        return
    setattr(module, name, value)
    try:
        yield
    finally:
        delattr(module, name)


def variable_from_nodes(
    name: str, shape: tf.TensorShape, handle: tf.Tensor, value: tf.Tensor, load: tf.Operation
) -> tf.Variable:
    """A variable whose nodes are in the graph already. It adds none."""
    return BaseResourceVariable(
        trainable=False,
        shape=shape,
        dtype=value.dtype,
        handle=handle,
        handle_name=name,
        name=name,
        unique_id=name,
        graph_element=value,
        initializer_op=load,
    )


def replace_input(operation: tf.Operation, index: int, x: tf.Tensor) -> None:
    """This and the next are for an operation that no session has run yet."""
    operation._update_input(index, x)


def replace_control_inputs(operation: tf.Operation, others: Iterable[tf.Operation]) -> None:
    operation._remove_all_control_inputs()
    operation._add_control_inputs(list(others))


def abandon_session(session: tf.compat.v1.Session) -> None:
    """Makes `close` return at once, without waiting for the calls that are running."""
    session._closed = True


def session_callable(
    session: tf.compat.v1.Session, feeds: Sequence[tf.Tensor], outputs: Sequence[Any]
) -> Callable[..., list[Any]]:
    """From arrays of the feeds' types to the outputs' values, of which an operation's is None.

    `session.run` spends most of a millisecond in Python, which is a tenth of a decoded token.
    """
    tensors = [x for x in outputs if tf.is_tensor(x)]
    options = CallableOptions(
        feed=[x.name for x in feeds],
        fetch=[x.name for x in tensors],
        target=[x.name for x in outputs if not tf.is_tensor(x)],
    )
    run, are_tensors = (
        session._make_callable_from_options(options),
        list(map(tf.is_tensor, outputs)),
    )

    def call(*arrays: Any) -> list[Any]:
        values = iter(run(*arrays))
        return [next(values) if is_tensor else None for is_tensor in are_tensors]

    return call


def slurm_hosts(node_list: str) -> list[str]:
    """Expands "n[1-2]" to ["n1", "n2"]."""
    return slurm_cluster_resolver.expand_hostlist(node_list)


def slurm_task_counts(tasks_per_node: str) -> list[int]:
    """Expands "2(x2),1" to [2, 2, 1]."""
    return slurm_cluster_resolver.expand_tasks_per_node(tasks_per_node)


def xla_custom_call(target: str, operands: Sequence[tf.Tensor], settings: str) -> tf.Tensor:
    """Its result is a scalar."""
    return _xla_ops().xla_custom_call_v2(operands, target, settings, False, [tf.int32], [[]])[0]


def xla_dynamic_slice(x: tf.Tensor, corner: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    return _xla_ops().xla_dynamic_slice(x, corner, shape)


def xla_dynamic_update_slice(x: tf.Tensor, value: tf.Tensor, corner: tf.Tensor) -> tf.Tensor:
    return _xla_ops().xla_dynamic_update_slice(x, value, corner)


def xla_optimization_barrier(tensors: Sequence[tf.Tensor], name: str | None) -> list[tf.Tensor]:
    return _xla_ops().xla_optimization_barrier(tensors, name)


def _xla_ops() -> Any:
    """Imported on first use, since only a graph for XLA needs them."""
    from tensorflow.compiler.tf2xla.ops import gen_xla_ops

    return gen_xla_ops
