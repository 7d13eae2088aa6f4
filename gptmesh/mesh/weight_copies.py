"""Cheaper ways to read a weight than to convert all of it, as decoding would for each token."""

from collections.abc import Callable
from typing import Any

from gptmesh.runtime import tf

_CASTS = "gptmesh_cast_weights"
_READERS = "gptmesh_weight_readers"
_EXPERTS = "gptmesh_narrow_experts"


def _note(kind: str, weight: tf.Tensor, value: Any) -> None:
    weight.graph.add_to_collection((kind, weight.name), (weight, value))


def _noted(kind: str, weight: tf.Tensor) -> list[Any]:
    # A loop's graph inherits these notes, and may give the same name to another tensor.
    notes = weight.graph.get_collection((kind, weight.name))
    return [value for of, value in notes if of is weight]


def note_cast(weight: tf.Tensor, copy: tf.Tensor) -> None:
    """`copy` is the weight in 16 bits, made ahead."""
    _note(_CASTS, weight, copy)


def cast_weight(weight: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    copies = _noted(_CASTS, weight) if tf.is_symbolic_tensor(weight) else []
    made = [x for x in copies if x.dtype == dtype]
    return made[0] if made else tf.cast(weight, dtype)


def note_reader(weight: tf.Tensor, read: Callable[[], tf.Tensor]) -> None:
    _note(_READERS, weight, read)


def read_again(weight: tf.Tensor) -> tf.Tensor:
    """The same weight, widened in the graph that is being built."""
    [read, *_] = _noted(_READERS, weight)
    again = read()
    for copy in _noted(_CASTS, weight):
        note_cast(again, copy)
    return again


def note_experts(stack: tf.Tensor, expert: Callable[[tf.Tensor], tf.Tensor]) -> None:
    """`expert(index)` gives one matrix of a stack that is held narrow, and widens no other."""
    _note(_EXPERTS, stack, expert)


def noted_experts(stack: tf.Tensor) -> Callable[[tf.Tensor], tf.Tensor] | None:
    return next(iter(_noted(_EXPERTS, stack)), None)
