"""Cheaper ways to read a weight than to convert all of it, as decoding would for each token."""

from collections.abc import Callable

from gptmesh.runtime import tf

_COLLECTION = "gptmesh_cast_weights"
_EXPERTS = "gptmesh_narrow_experts"


def note_cast(weight: tf.Tensor, copy: tf.Tensor) -> None:
    """`copy` is the weight in 16 bits, made ahead."""
    weight.graph.add_to_collection((_COLLECTION, weight.name), copy)


def cast_weight(weight: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    is_in_graph = tf.is_symbolic_tensor(weight)
    copies = weight.graph.get_collection((_COLLECTION, weight.name)) if is_in_graph else []
    made = [x for x in copies if x.dtype == dtype]
    return made[0] if made else tf.cast(weight, dtype)


def note_experts(stack: tf.Tensor, expert: Callable[[tf.Tensor], tf.Tensor]) -> None:
    """`expert(index)` gives one matrix of a stack that is held narrow, and widens no other."""
    stack.graph.add_to_collection((_EXPERTS, stack.name), expert)


def noted_experts(stack: tf.Tensor) -> Callable[[tf.Tensor], tf.Tensor] | None:
    return next(iter(stack.graph.get_collection((_EXPERTS, stack.name))), None)
