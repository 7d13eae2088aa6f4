"""Equal layers as one loop of the `xla` engine, so that a program does not grow with the depth.

Mesh TensorFlow takes no gradient through a loop. So one layer and its gradient are built apart from
the graph, as the bodies of two loops. The first stacks up what the second needs of it.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from gptmesh.mesh.bodies import (
    Body,
    finish_outer_sums,
    given,
    given_index,
    loop,
    lower_with,
    read_entry,
    slice_of,
    write_entry,
)
from gptmesh.mesh.dimensions import moves_nothing
from gptmesh.mesh.gradients import sum_gradients
from gptmesh.mesh.linked import empty
from gptmesh.mesh.pending import partial_sum, pending_parts
from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.xla import without_waits

# (the stream, the number of the pass, each weight by name) gives the next stream.
Layer = Callable[[mtf.Tensor, mtf.Tensor, Mapping[str, mtf.Tensor]], mtf.Tensor]


@dataclasses.dataclass(frozen=True, eq=False)
class Stack:
    """A device's slices of one weight of each layer. `widen` makes one float32 from its `parts`."""

    parts: Sequence[tf.Tensor]
    shape: tf.TensorShape
    widen: Callable[..., tf.Tensor]
    dtype = tf.float32

    def layer(self, index: tf.Tensor) -> tf.Tensor:
        return self.widen(*(read_entry(part, index) for part in self.parts))


class Stacked(NamedTuple):
    """The weights of a loop, by name. Each is [passes, ...], and lowers to a `Stack`."""

    tensors: Mapping[str, mtf.Tensor]
    trained: Sequence[str] = ()
    # If given, each pass sums its gradients over the replicas while the next computes. They are
    # left sharded along these axes of a layer's weight.
    summed_along: Mapping[str, int | None] | None = None


class Span(NamedTuple):
    """Some passes in a row, and where the first of them is found. Those indices may be tensors."""

    length: int
    in_model: Any = 0
    in_weights: Any = 0
    in_kept: Any = 0


class LayerLoop:
    """One layer's operations, to be lowered as loops over any span of the passes.

    Attributes:
        pending_axes: Once `backward` is lowered, what each gradient is still to be summed over.
    """

    def __init__(self, layer: Layer, like: mtf.Tensor, weights: Stacked) -> None:
        self.weights, self._x, self._turn = weights, given(like), given_index(like.mesh)
        self._own = {name: given(stack, 1) for name, stack in weights.tensors.items()}
        self._forward = Body(lambda x, turn: layer(x, turn, self._own), self._x, self._turn)
        self._needed: list[mtf.Tensor] = []  # What the backward pass reads of the forward one.
        self.pending_axes: dict[str, list[int]] = {}

    def differentiate(self) -> None:
        y, forward = self._forward.results, self._forward.operations
        inputs = [self._x, *(self._own[name] for name in self.weights.trained)]
        self._backward = Body(lambda dy: mtf.gradients([y], inputs, [dy], forward), given(y))
        # What does not depend on the stream is made again, since it may be as large as a weight.
        varying, constant = {self._x}, []
        for operation in forward:
            if varying.isdisjoint(operation.inputs):
                constant.append(operation)
            else:
                varying.update(operation.outputs)
        read = dict.fromkeys(x for operation in self._backward.operations for x in operation.inputs)
        self._needed = [x for x in read if x in varying]
        self._backward.operations[:0] = constant

    def room_to_keep(self, mesh: mtf.MeshImpl, n_passes: int) -> list[tf.Tensor]:
        return [empty([n_passes, *mesh.slice_shape(x.shape)], x.dtype) for x in self._kept(mesh)]

    def forward(
        self, lowering: mtf.Lowering, span: Span, x: tf.Tensor, kept: list[tf.Tensor]
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Gives the stream, and `kept` with this span's part written."""
        sources = self._kept(lowering.mesh_impl(self._x))

        def step(index: tf.Tensor, values: Any) -> Any:
            x, stacks = values
            self._run(lowering, span, index, {self._x: x}, self._forward)
            stacks = [
                write_entry(stack, span.in_kept + index, slice_of(lowering, source))
                for stack, source in zip(stacks, sources, strict=True)
            ]
            return slice_of(lowering, self._forward.results), stacks

        finish_outer_sums(lowering, self._forward.operations)
        return loop(span.length, step, (x, kept))

    def backward(
        self,
        lowering: mtf.Lowering,
        span: Span,
        dy: tf.Tensor,
        kept: Sequence[tf.Tensor],
        gradients: dict[str, tf.Tensor],
        added: Collection[str],
    ) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        """Gives the stream's gradient, and `gradients` with the span's written or `added` to."""
        mesh, (dx, *found) = lowering.mesh_impl(self._x), self._backward.results
        names, along = self.weights.trained, self.weights.summed_along

        def step(count: tf.Tensor, values: Any) -> Any:
            (dy, stacks), index = values, span.length - 1 - count
            own = (read_entry(stack, span.in_kept + index) for stack in kept)
            by_source = dict(zip(self._kept(mesh), own, strict=True))
            inputs = {x: by_source[_source(x, mesh)] for x in self._needed}
            self._run(
                lowering, span, index, {self._backward.inputs[0]: dy} | inputs, self._backward
            )
            lowered = {name: lowering.tensors[x] for name, x in zip(names, found, strict=True)}
            if along is not None:
                sums = sum_gradients(mesh, lowered, along)
                lowered = {name: mesh.LaidOutTensor(x) for name, x in sums.items()}
            written = {}
            for name in names:
                [gradient], self.pending_axes[name] = pending_parts(lowered[name])
                if name in added:
                    gradient += read_entry(stacks[name], span.in_weights + index)
                written[name] = write_entry(stacks[name], span.in_weights + index, gradient)
            return slice_of(lowering, dx), written

        finish_outer_sums(lowering, self._backward.operations, besides=self._needed)
        return loop(span.length, step, (dy, gradients))

    def _kept(self, mesh: mtf.MeshImpl) -> list[mtf.Tensor]:
        return list(dict.fromkeys(_source(x, mesh) for x in self._needed))

    def _run(
        self,
        lowering: mtf.Lowering,
        span: Span,
        index: tf.Tensor,
        inputs: Mapping[mtf.Tensor, tf.Tensor],
        body: Body[Any],
    ) -> None:
        values = {self._turn: span.in_model + index, **inputs}
        for name, stack in self.weights.tensors.items():
            held = lowering.tensors[stack].tensor_list[0]
            values[self._own[name]] = held.layer(span.in_weights + index)
        with without_waits():  # The loop itself keeps the passes apart.
            lower_with(lowering, values, body.operations)


def loop_over_layers(layer: Layer, x: mtf.Tensor, weights: Stacked) -> mtf.Tensor:
    return _Forward(layer, x, weights).outputs[0]


class _Forward(mtf.Operation):
    def __init__(self, layer: Layer, x: mtf.Tensor, weights: Stacked) -> None:
        self.layers = LayerLoop(layer, x, weights)
        self.span = Span(next(iter(weights.tensors.values())).shape[0].size)
        self.kept: list[tf.Tensor] = []
        super().__init__([x, *weights.tensors.values()], name="layers")
        self._outputs = [mtf.Tensor(self, x.shape, x.dtype)]

    def gradient(self, grad_ys: list[mtf.Tensor]) -> list[mtf.Tensor | None]:
        operation = LayerGradients(self, grad_ys[0])
        return [operation.outputs[0], *map(operation.by_name.get, self.layers.weights.tensors)]

    def lower(self, lowering: mtf.Lowering) -> None:
        mesh, x = lowering.mesh_impl(self), slice_of(lowering, self.inputs[0])
        room = self.layers.room_to_keep(mesh, self.span.length)
        y, self.kept = self.layers.forward(lowering, self.span, x, room)
        lowering.set_tensor_lowering(self.outputs[0], mesh.LaidOutTensor([y]))


class LayerGradients(mtf.Operation):
    """The gradients of the stream and of each trained stack.

    Attributes:
        totals: For a stack's gradient, a sum of earlier microbatches' that it is to be added to.
    """

    def __init__(self, forward: _Forward, dy: mtf.Tensor) -> None:
        self._forward, weights = forward, forward.layers.weights
        forward.layers.differentiate()
        self.totals: dict[mtf.Tensor, tf.Tensor] = {}
        super().__init__([dy, *forward.outputs], name="layer_gradients")
        results = [dy, *(weights.tensors[name] for name in weights.trained)]
        self._outputs = [mtf.Tensor(self, x.shape, x.dtype, index=i) for i, x in enumerate(results)]
        self.by_name = dict(zip(weights.trained, self.outputs[1:], strict=True))

    def lower(self, lowering: mtf.Lowering) -> None:
        mesh, forward, layers = lowering.mesh_impl(self), self._forward, self._forward.layers
        along = layers.weights.summed_along

        def room(name: str, result: mtf.Tensor) -> tf.Tensor:
            shape = mesh.slice_shape(result.shape)
            if along and (axis := along[name]) is not None:
                shape[1 + axis] = -(-shape[1 + axis] // mesh.shards("batch"))
            return empty(shape, tf.float32)

        added = {name: self.totals[x] for name, x in self.by_name.items() if x in self.totals}
        first = {name: room(name, x) for name, x in self.by_name.items() if name not in added}
        dy = slice_of(lowering, self.inputs[0])
        dx, stacks = layers.backward(lowering, forward.span, dy, forward.kept, first | added, added)
        lowering.set_tensor_lowering(self.outputs[0], mesh.LaidOutTensor([dx]))
        for name, result in self.by_name.items():
            lowering.tensors[result] = partial_sum(mesh, [stacks[name]], layers.pending_axes[name])


def _source(x: mtf.Tensor, mesh: mtf.MeshImpl) -> mtf.Tensor:
    """The same slices under their first name, so that they are kept once."""
    return _source(x.operation.inputs[0], mesh) if moves_nothing(x.operation, mesh) else x
