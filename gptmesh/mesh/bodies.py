"""The bodies of the `xla` engine's loops: mesh operations that are built apart from the graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from gptmesh.mesh.linked import read_slice, write_slice
from gptmesh.mesh.program import slices_of
from gptmesh.mesh.shim import mtf, tf

T = TypeVar("T")


class _Given(mtf.Operation):
    def __init__(self, mesh: mtf.Mesh, dims: Sequence[mtf.Dimension], dtype: tf.DType) -> None:
        super().__init__([], mesh, name="given")
        self._outputs = [mtf.Tensor(self, mtf.Shape(dims), dtype)]

    def lower(self, lowering: mtf.Lowering) -> None:
        """The loop has set it."""


def given(like: mtf.Tensor, first_axis: int = 0) -> mtf.Tensor:
    """An input of a body."""
    return _Given(like.mesh, like.shape.dims[first_axis:], like.dtype).outputs[0]


def given_index(mesh: mtf.Mesh) -> mtf.Tensor:
    return _Given(mesh, [], tf.int32).outputs[0]


class Body(Generic[T]):
    """`function(*inputs)`, whose operations are taken out of the graph."""

    def __init__(self, function: Callable[..., T], *inputs: mtf.Tensor) -> None:
        graph, self.inputs = inputs[0].graph, inputs
        self.results: T
        self.results, self.operations = graph.capture_operations(lambda: function(*inputs))
        del graph.operations[len(graph.operations) - len(self.operations) :]

    def run(self, lowering: mtf.Lowering, *values: tf.Tensor) -> T:
        """Gives `results`, lowered for these slices of the inputs."""
        lower_with(lowering, dict(zip(self.inputs, values, strict=True)), self.operations)
        return self.results


def lower_with(
    lowering: mtf.Lowering,
    values: Mapping[mtf.Tensor, tf.Tensor],
    operations: Sequence[mtf.Operation],
) -> None:
    for tensor, value in values.items():
        lowering.set_tensor_lowering(tensor, lowering.mesh_impl(tensor).LaidOutTensor([value]))
    for operation in operations:
        with tf.name_scope(operation.name):
            operation.lower(lowering)


def finish_outer_sums(
    lowering: mtf.Lowering, body: Sequence[mtf.Operation], besides: Sequence[mtf.Tensor] = ()
) -> None:
    """Of what a body reads from outside. A sum that was finished inside could not be used later."""
    inside = {x for operation in body for x in operation.outputs}.union(besides)
    for x in (x for operation in body for x in operation.inputs):
        if x not in inside and not isinstance(x.operation, _Given):
            slice_of(lowering, x)


def slice_of(lowering: mtf.Lowering, x: mtf.Tensor) -> tf.Tensor:
    """With any pending sum finished."""
    return slices_of(lowering, x)[0]


def read_entry(stack: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
    return tf.squeeze(read_slice(stack, 0, index, 1), 0)


def write_entry(stack: tf.Tensor, index: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    return write_slice(stack, 0, index, value[None])


def loop(stop: Any, step: Callable[[tf.Tensor, T], T], first: T, start: Any = 0) -> T:
    """`step(index, values)` gives the next values, a nest of tensors."""

    def body(index: tf.Tensor, flat: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        found = step(index, tf.nest.pack_sequence_as(first, flat))
        pairs = zip(tf.nest.flatten(found), tf.nest.flatten(first), strict=True)
        return index + 1, [tf.ensure_shape(x, was.shape) for x, was in pairs]

    _, last = tf.while_loop(lambda index, _: index < stop, body, (start, tf.nest.flatten(first)))
    return tf.nest.pack_sequence_as(first, last)


def only_if(condition: tf.Tensor, change: Callable[[T], T], values: T) -> T:
    """As a loop, since that updates its values in place. Devices that communicate must agree."""
    return loop(tf.cast(condition, tf.int32), lambda _, x: change(x), values)
