"""Lowering a sum of native kernels' results without a pass over memory for each addition.

Such a kernel can add a tensor, and a matmul also a bias, while it writes its result. So the
residual stream, biases and the gradients that meet in one tensor cost no operation of their own.
"""

import dataclasses
from collections.abc import Mapping, Sequence

from gptmesh.mesh.fused import Fused
from gptmesh.mesh.pending import pending_parts, split_axes
from gptmesh.mesh.shim import mtf, tf


@dataclasses.dataclass(frozen=True)
class _Sum:
    """Kernels that are not lowered yet. Each is to add the first result of the one before it."""

    terms: tuple[Fused, ...]
    axes: list[int]  # The mesh axes over which the terms are still partial sums.
    start: mtf.Tensor | None = None
    bias: mtf.Tensor | None = None


class SumFolder:
    def __init__(self, lowering: mtf.Lowering, readers: Mapping[mtf.Tensor, int]) -> None:
        self._lowering, self._readers = lowering, readers
        self._sums: dict[mtf.Tensor, _Sum] = {}

    def lower(self, operations: Sequence[mtf.Operation]) -> None:
        for operation in operations:
            if total := self._extended(operation):
                for x in operation.inputs:
                    self._sums.pop(x, None)
                self._hold(operation.outputs[0], total)
                continue
            is_loop = isinstance(operation, mtf.WhileLoopOperation)
            self._finish(list(self._sums) if is_loop else operation.inputs)
            mesh = self._lowering.mesh_impl(operation)
            if isinstance(operation, Fused) and "addend" in operation.adds_on(mesh):
                axes = split_axes(mesh, operation.results[0].summed)
                self._hold(operation.outputs[0], _Sum((operation,), axes))
            else:
                with tf.name_scope(operation.name):
                    operation.lower(self._lowering)
        self._finish(list(self._sums))

    def _hold(self, result: mtf.Tensor, total: _Sum) -> None:
        self._sums[result] = total
        if self._readers[result] != 1:  # Several operations read it, so nothing may be added.
            self._finish([result])

    def _extended(self, operation: mtf.Operation) -> _Sum | None:
        """If this operation only adds something to a held sum, that sum with the new term."""
        if isinstance(operation, Fused) and operation.is_bias:
            x, bias = operation.inputs
            total = self._sums.get(x)
            if (
                total
                and not total.axes
                and not total.bias
                and x.dtype == operation.outputs[0].dtype
            ):
                can_add = "bias" in total.terms[-1].adds_on(self._lowering.mesh_impl(x))
                self._finish([bias])
                return dataclasses.replace(total, bias=bias) if can_add else None
        if not isinstance(operation, mtf.AddOperation):
            return None
        x, y = sorted(operation.inputs, key=lambda x: x not in self._sums)
        total, other = self._sums.get(x), self._sums.get(y)
        if total is None or x.shape != y.shape or x.dtype != y.dtype:
            return None
        if other:
            if total.axes != other.axes or total.bias or (total.start and other.start):
                return None
            return _Sum(
                total.terms + other.terms, total.axes, total.start or other.start, other.bias
            )
        self._finish([y])
        fits = x in self._sums and not total.start
        if fits and pending_parts(self._lowering.tensors[y])[1] == total.axes:
            return dataclasses.replace(total, start=y)
        return None

    def _finish(self, needed: Sequence[mtf.Tensor]) -> None:
        """Lowers the sums that any of these tensors comes from."""
        makers = {x.operation for x in needed}
        for result, total in list(self._sums.items()):
            if result.operation in makers or not makers.isdisjoint(total.terms):
                del self._sums[result]
                addend = total.start
                for term in total.terms:
                    extras = {"addend": addend, "bias": term is total.terms[-1] and total.bias}
                    with tf.name_scope(term.name):
                        term.lower(self._lowering, {k: x for k, x in extras.items() if x})
                    addend = term.outputs[0]
                self._lowering.tensors[result] = self._lowering.tensors[addend]
