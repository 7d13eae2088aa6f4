"""Reversible layers: the backward pass works each layer's input out from its output."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gptmesh.mesh.recompute import delayed
from gptmesh.mesh.shim import mtf


class Branch(NamedTuple):
    function: Callable[[mtf.Tensor], mtf.Tensor]
    weights: Sequence[mtf.Tensor]  # Those that it reads.


def two_streams(branches: Sequence[Branch], x: mtf.Tensor) -> tuple[mtf.Tensor, mtf.Tensor]:
    """Both streams start as `x`. Each branch reads the newer one, and adds to the older one."""
    older = newer = x
    for branch in branches:
        older, newer = newer, older + branch.function(newer)
    return older, newer


class _Reversed(mtf.Operation):
    """Passes the streams on, and sends their gradients straight to what they were made from."""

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
