"""Small operations of TensorFlow's that a kernel can do, so that they need not end a program."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gptmesh.kernels.operation import axes_as_settings, numbered, single_calls
from gptmesh.runtime import tf

_FLOATS = tf.float32, tf.bfloat16
_KNOWN_TYPES = *_FLOATS, tf.int32
TYPES = {"Reshape", "SplitV", "ConcatV2", "Pack", "Cast", "AddV2", "Mul", "Sum"}


class Glue(NamedTuple):
    kernel: str
    inputs: Mapping[str, tf.Tensor]
    settings: Mapping[str, float] = {}


def as_glue(operation: tf.Operation) -> Glue | None:
    """For an operation of one of `TYPES`: the call that gives its results, if there is one."""
    kind, inputs, y = operation.type, list(operation.inputs), operation.outputs[0]
    x, shapes = inputs[0], [x.shape for x in (*inputs, *operation.outputs)]
    if not all(shapes) or y.dtype not in _KNOWN_TYPES or any(0 in x.as_list() for x in shapes):
        return None
    if kind == "Reshape" and y.shape.as_list().count(None) < 2:
        return Glue("reshape", {"x": x}, axes_as_settings([size or -1 for size in y.shape]))
    if kind == "SplitV" and _is_zero(inputs[2]) and _are_even(operation.outputs):
        return Glue("split", {"x": x}, {"rows": y.shape[0]})
    if kind == "ConcatV2" and _is_zero(inputs[-1]) and y.shape.is_fully_defined():
        return Glue("concat", numbered(inputs[:-1]))
    if kind == "Pack" and y.shape.rank == 1:
        return Glue("concat", numbered(inputs))
    if kind == "Cast" and x.dtype in _FLOATS and y.dtype in _FLOATS and y.shape.rank:
        return Glue("add", {"x": x}, {"row_axes": 1})
    if y.dtype != tf.float32:
        return None
    if kind == "AddV2" and _are_alike(x, inputs[1]):
        return Glue("add", {"x": x, "addend": inputs[1]}, {"row_axes": min(1, y.shape.rank)})
    if kind == "Mul" and inputs[1].shape.rank == 0:
        return Glue("multiply", {"x": x, "factors": inputs[1]})
    if kind == "Sum" and y.shape.rank == 0:
        return Glue("total", {"x": x})
    return None


def _is_zero(axis: tf.Tensor) -> bool:
    return bool(tf.get_static_value(axis) == 0)


def _are_alike(x: tf.Tensor, y: tf.Tensor) -> bool:
    """An unknown size may be a 1 that is to broadcast, but not between two kernels' results."""
    are_results = all(z.op in single_calls(z.graph) for z in (x, y))
    return x.shape.as_list() == y.shape.as_list() and (are_results or x.shape.is_fully_defined())


def _are_even(parts: Sequence[tf.Tensor]) -> bool:
    """Whether they have equally many rows, but for a shorter last one."""
    *rows, last = (x.shape[0] for x in parts)
    return None not in (*rows, last) and all(last <= size == rows[0] for size in rows)
