"""Running a batch as several smaller ones in turn, and adding up their results."""

from collections.abc import Callable, Sequence

from gptmesh.mesh.fused import Fused, Output
from gptmesh.mesh.shim import mtf, tf


def _microbatch(x: tf.Tensor, index: tf.Tensor, *, count: int) -> tf.Tensor:
    # Each device takes from its own rows, so none are sent anywhere.
    return tf.gather(tf.reshape(x, [count, -1, *x.shape[1:]]), index)


def sum_over_microbatches(
    function: Callable[..., list[mtf.Tensor]], inputs: Sequence[mtf.Tensor], count: int
) -> list[mtf.Tensor]:
    """Sums `function(*inputs)` over `count` parts of the inputs' first dimension.

    Sums across devices stay pending through the loop, and are made once at its end.
    """
    if count == 1:
        return function(*inputs)
    batch = inputs[0].shape[0]
    part = mtf.Dimension(batch.name, batch.size // count)

    def body(index: mtf.Tensor) -> list[mtf.Tensor]:
        parts = [
            Fused(_microbatch, [x, index], [Output([part, *x.shape[1:]], x.dtype)], count=count)
            for x in inputs
        ]
        return [index + 1, *function(*(op.outputs[0] for op in parts))]

    _, *totals = mtf.while_loop(
        lambda index: mtf.less(index, count),
        body,
        [mtf.constant(inputs[0].mesh, 0, dtype=tf.int32)],
        has_accumulators=True,
        parallel_iterations=1,  # Overlapping iterations would use the memory that this saves.
    )
    return totals
