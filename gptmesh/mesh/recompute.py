"""Trading time for memory: a function's inner values are made again for the backward pass."""

from collections.abc import Callable, Sequence

from gptmesh.mesh.fused import Fused, Output
from gptmesh.mesh.shim import mtf, tf

Function = Callable[[mtf.Tensor], mtf.Tensor]


def _wait(x: tf.Tensor) -> tf.Tensor:
    return x


def delayed(x: mtf.Tensor, after: Sequence[mtf.Tensor]) -> mtf.Tensor:
    """`x`, for work that is not to start before `after` exist."""
    return Fused(_wait, [x], [Output.like(x)], after=after).outputs[0]


class _Recomputed(mtf.Operation):
    """Passes a result on, and sends its gradient straight to what it was made from."""

    def __init__(self, function: Function, x: mtf.Tensor, weights: Sequence[mtf.Tensor]) -> None:
        y = function(x)
        super().__init__([y, x, *weights], name="recomputed")
        self._outputs = [mtf.Tensor(self, y.shape, y.dtype)]
        self._function = function

    def gradient(self, grad_ys: list[mtf.Tensor]) -> list[mtf.Tensor | None]:
        _, x, *weights = self.inputs
        late_x = delayed(x, grad_ys)
        y, operations = self.graph.capture_operations(lambda: self._function(late_x))
        return [None, *mtf.gradients([y], [late_x, *weights], grad_ys, operations)]

    def lower(self, lowering: mtf.Lowering) -> None:
        lowering.set_tensor_lowering(self.outputs[0], lowering.tensors[self.inputs[0]])


def recompute(function: Function, x: mtf.Tensor, weights: Sequence[mtf.Tensor]) -> mtf.Tensor:
    """`function(x)`, which reads `weights`, keeping only `x` for the backward pass."""
    return _Recomputed(function, x, weights).outputs[0]
