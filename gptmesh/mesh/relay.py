"""Scoring and decoding in a pipeline: the whole batch passes through the stages in turn."""

from collections.abc import Callable, Sequence

from gptmesh.mesh.bodies import Body, finish_outer_sums, given, loop, lower_with, only_if, slice_of
from gptmesh.mesh.placement import mesh_axis_of
from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.weight_copies import read_again


def relay(
    function: Callable[..., list[mtf.Tensor]],
    x: mtf.Tensor,
    state: Sequence[mtf.Tensor],
    weights: Sequence[mtf.Tensor],
) -> list[mtf.Tensor]:
    """`function(x, *state)` gives the next of each. It reads `weights`, which nothing else does.

    Gives the last stage's `x` on every stage, and then each stage's own state.
    """
    return list(_Relay(Body(function, *map(given, [x, *state])), [x, *state], weights).outputs)


class _Relay(mtf.Operation):
    def __init__(
        self,
        body: Body[list[mtf.Tensor]],
        inputs: Sequence[mtf.Tensor],
        weights: Sequence[mtf.Tensor],
    ) -> None:
        super().__init__(list(inputs), name="relay")
        self._body, self._weights = body, weights
        self._outputs = [mtf.Tensor(self, x.shape, x.dtype, index=i) for i, x in enumerate(inputs)]

    def lower(self, lowering: mtf.Lowering) -> None:
        mesh = lowering.mesh_impl(self)
        axis, count, stage = mesh_axis_of(mesh, "layers"), mesh.shards("layers"), mesh.stage()
        ring = [(source, (source + 1) % count) for source in range(count)]

        def run(values: list[tf.Tensor]) -> list[tf.Tensor]:
            # Widened outside the loop, all of a stage's narrow weights would be float32 at once.
            lower_with(lowering, {x: read_again(slice_of(lowering, x)) for x in self._weights}, [])
            return [slice_of(lowering, x) for x in self._body.run(lowering, *values)]

        def tick(index: tf.Tensor, values: list[tf.Tensor]) -> list[tf.Tensor]:
            x, *state = only_if(tf.equal(stage, index), run, values)
            return [mesh.permute(x, axis, ring), *state]

        finish_outer_sums(lowering, self._body.operations)
        x, *state = loop(count, tick, [slice_of(lowering, x) for x in self.inputs])
        of_first = mesh.LaidOutTensor([tf.where(tf.equal(stage, 0), x, 0.0)])
        lowering.set_tensor_lowering(self.outputs[0], mesh.allreduce(of_first, [axis], "SUM"))
        lower_with(lowering, dict(zip(self.outputs[1:], state, strict=True)), [])
