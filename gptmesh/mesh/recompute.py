"""Recomputing activations in the backward pass, which trades time for memory.

Activation checkpointing keeps a block's input and runs the block again. Reversible layers keep
only the last outputs, and work each layer's input out from its output.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gptmesh.mesh.fused import Fused, Output
from gptmesh.mesh.shim import mtf, tf

Function = Callable[[mtf.Tensor], list[mtf.Tensor]]


def _wait(x: tf.Tensor) -> tf.Tensor:
    return x


def delayed(x: mtf.Tensor, after: Sequence[mtf.Tensor]) -> mtf.Tensor:
    """`x`, but available only once `after` are computed: `wait_for` on the mesh."""
    return Fused(_wait, [x], [Output.like(x)], after=after).outputs[0]


class _Recomputed(mtf.Operation):
    """Passes the results through. Its gradient runs the function again and differentiates that."""

    def __init__(self, function: Function, x: mtf.Tensor, weights: Sequence[mtf.Tensor]) -> None:
        ys = function(x)
        super().__init__([*ys, x, *weights], name="recomputed")
        self._outputs = [mtf.Tensor(self, y.shape, y.dtype, index=i) for i, y in enumerate(ys)]
        self._function = function

    def gradient(self, grad_ys: list[mtf.Tensor]) -> list[mtf.Tensor | None]:
        x, *weights = self.inputs[len(grad_ys) :]
        late_x = delayed(x, grad_ys)
        ys, operations = self.graph.capture_operations(lambda: self._function(late_x))
        return [*(None for _ in ys), *mtf.gradients(ys, [late_x, *weights], grad_ys, operations)]

    def lower(self, lowering: mtf.Lowering) -> None:
        for result, y in zip(self.outputs, self.inputs, strict=False):
            lowering.set_tensor_lowering(result, lowering.tensors[y])


def recompute(function: Function, x: mtf.Tensor, others: Sequence[mtf.Tensor]) -> list[mtf.Tensor]:
    """`function(x)`, which also reads `others`, keeping only its inputs for the backward pass."""
    return list(_Recomputed(function, x, others).outputs)


class Branch(NamedTuple):
    function: Callable[[mtf.Tensor], mtf.Tensor]
    weights: Sequence[mtf.Tensor]  # The weights that `function` reads.


def two_streams(branches: Sequence[Branch], x: mtf.Tensor) -> tuple[mtf.Tensor, mtf.Tensor]:
    """Both streams start as `x`. Each branch reads the newer one, and adds to the older one."""
    older = newer = x
    for branch in branches:
        older, newer = newer, older + branch.function(newer)
    return older, newer


class _Reversed(mtf.Operation):
    """Passes both streams through. Its gradient undoes the branches, from last to first."""

    def __init__(self, branches: Sequence[Branch], x: mtf.Tensor) -> None:
        self._branches = branches
        self._weights = list(dict.fromkeys(w for branch in branches for w in branch.weights))
        super().__init__([*two_streams(branches, x), x, *self._weights], name="reversed")
        self._outputs = [mtf.Tensor(self, x.shape, x.dtype, index=index) for index in (0, 1)]

    def gradient(self, grad_ys: list[mtf.Tensor]) -> list[mtf.Tensor | None]:
        (older, newer), (d_older, d_newer) = self.outputs, grad_ys
        totals: dict[mtf.Tensor, mtf.Tensor] = {}
        for function, weights in reversed(self._branches):
            source = delayed(older, [d_newer])
            y, operations = self.graph.capture_operations(functools.partial(function, source))
            d_source, *found = mtf.gradients([y], [source, *weights], [d_newer], operations)
            for weight, gradient in zip(weights, found, strict=True):
                if gradient is not None:
                    totals[weight] = totals[weight] + gradient if weight in totals else gradient
            older, newer = newer - y, source
            d_older, d_newer = d_newer, d_older + d_source
        return [None, None, d_older + d_newer, *map(totals.get, self._weights)]

    def lower(self, lowering: mtf.Lowering) -> None:
        for result, stream in zip(self.outputs, self.inputs, strict=False):
            lowering.set_tensor_lowering(result, lowering.tensors[stream])


def reversible(branches: Sequence[Branch], x: mtf.Tensor) -> tuple[mtf.Tensor, mtf.Tensor]:
    """`two_streams`, keeping only its results for the backward pass."""
    older, newer = _Reversed(branches, x).outputs
    return older, newer
