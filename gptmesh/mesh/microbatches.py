"""Gradient accumulation: running a batch as microbatches, and adding up their results."""

from collections.abc import Callable, Sequence
from typing import Any

from gptmesh.mesh.fused import Fused, Output
from gptmesh.mesh.layer_loop import LayerGradients
from gptmesh.mesh.pending import partial_sum, pending_parts
from gptmesh.mesh.recompute import delayed
from gptmesh.mesh.shim import mtf, tf


def _microbatch(x: tf.Tensor, index: tf.Tensor, *, count: int) -> tf.Tensor:
    # Each device takes from its own rows, so none are sent anywhere.
    return tf.gather(tf.reshape(x, [count, -1, *x.shape[1:]]), index)


def microbatch_of(x: mtf.Tensor, index: mtf.Tensor, count: int) -> mtf.Tensor:
    """One of `count` parts of the first dimension."""
    part = mtf.Dimension(x.shape[0].name, x.shape[0].size // count)
    result = Output([part, *x.shape[1:]], x.dtype)
    return Fused(_microbatch, [x, index], [result], count=count).outputs[0]


class _Loop(mtf.WhileLoopOperation):
    """Sums `body(index)`. Mesh TensorFlow's own lowering adds every slice on the first device."""

    _outputs: list[mtf.Tensor]

    def __init__(
        self,
        mesh: mtf.Mesh,
        body: Callable[[mtf.Tensor], list[mtf.Tensor]],
        count: int | tf.Tensor,
        host: str | None,
    ) -> None:
        super().__init__(
            lambda index: index,  # `lower` does the counting.
            lambda index: [index, *body(index)],
            [mtf.constant(mesh, 0, dtype=tf.int32)],
            has_accumulators=True,
        )
        self._count, self._host = count, host
        self._terms, self._outputs = self._body_outputs[1:], self._outputs[1:]

    def lower(self, lowering: mtf.Lowering) -> None:
        mesh = lowering.mesh_impl(self)
        devices = [self._host or device for device in mesh.devices]

        def step(index: tf.Tensor, totals: list[list[tf.Tensor]]) -> tuple[tf.Tensor, Any]:
            lowering.tensors[self._body_inputs[0]] = mesh.LaidOutTensor([index] * len(devices))
            # A loop over layers adds to the totals itself, which spares a copy of its gradients.
            added = {x for x in self._terms if isinstance(x.operation, LayerGradients)}
            for total, term in zip(totals, self._terms, strict=True):
                if term in added:
                    term.operation.totals[term] = total[0]
            for operation in self._body_ops:
                with tf.name_scope(operation.name):
                    operation.lower(lowering)
            parts = [pending_parts(lowering.tensors[term])[0] for term in self._terms]
            totals = [
                own if term in added else mtf.parallel(devices, tf.add, total, own)
                for total, term, own in zip(totals, self._terms, parts, strict=True)
            ]
            return index + 1, totals

        zeros = [
            mtf.parallel(devices, lambda x=x: tf.zeros(mesh.slice_shape(x.shape), x.dtype))
            for x in self._terms
        ]
        _, totals = tf.while_loop(
            lambda index, _: index < self._count,
            lambda index, totals: mesh.in_programs(lambda: step(index, totals)),
            (0, zeros),
            parallel_iterations=1,  # Overlapping iterations would use the memory that this saves.
        )
        for output, term, total in zip(self.outputs, self._terms, totals, strict=True):
            _, axes = pending_parts(lowering.tensors[term])
            # TensorFlow passes each result through an identity, which it puts on the first device.
            slices = [x.op.inputs[0] if x.op.type == "Identity" else x for x in total]
            lowering.set_tensor_lowering(output, partial_sum(mesh, slices, axes))


def sum_over_microbatches(
    function: Callable[..., list[mtf.Tensor]],
    inputs: Sequence[mtf.Tensor],
    count: int,
    host: str | None = None,
    last_apart: bool = False,
    n_used: tf.Tensor | None = None,
) -> list[list[mtf.Tensor]]:
    """Runs `function(*inputs)` on `count` parts of the inputs' first dimension.

    Gives each result's terms: its sum, or with `last_apart` that of all but the last microbatch
    and then the last one's, whose gradients can be sent while it still runs.

    With `n_used`, which every device must agree on, only the first that many need be run.
    All-reduces are left pending. Each device keeps its own running totals, unless `host` is to.
    """
    if count == 1:
        return [[x] for x in function(*inputs)]
    mesh = inputs[0].mesh

    def body(index: mtf.Tensor) -> list[mtf.Tensor]:
        return function(*(microbatch_of(x, index, count) for x in inputs))

    n_looped = (count if n_used is None else tf.maximum(n_used, int(last_apart))) - int(last_apart)
    totals = _Loop(mesh, body, n_looped, host).outputs
    if not last_apart:
        return [[x] for x in totals]
    last = body(delayed(mtf.import_tf_tensor(mesh, tf.convert_to_tensor(n_looped), []), totals))
    return [list(terms) for terms in zip(totals, last, strict=True)]
