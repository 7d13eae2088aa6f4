"""Bringing a weight to where it is used, no sooner than it is needed, and its gradient back."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gptmesh.mesh.fused import Dims
from gptmesh.mesh.ordering import once_made
from gptmesh.mesh.pending import partial_sum, pending_parts
from gptmesh.mesh.pieces import join, mesh_axis_of, pad_to_cut
from gptmesh.mesh.program import slices_of
from gptmesh.mesh.shim import mtf, tf


class Storage(NamedTuple):
    """Where a weight is kept."""

    axis: int | None  # The one that the replicas share out.
    host: str | None


class Fetcher:
    """A fetch also waits for the gradients before it to leave, so that none can be put off."""

    def __init__(self) -> None:
        self._leaving: list[mtf.Tensor] = []

    def fetch(
        self, stored: mtf.Tensor, after: mtf.Tensor, dims: Dims, storage: Storage
    ) -> mtf.Tensor:
        """The weight over `dims` on the mesh's devices, once `after` exists."""
        if storage == Storage(None, None):
            return stored
        waits = [after, *(x for x in self._leaving if x.graph is stored.graph)]
        self._leaving.clear()
        return _Fetch(stored, waits, dims, storage, self._leaving.append).outputs[0]


class _Fetch(mtf.Operation):
    def __init__(
        self,
        stored: mtf.Tensor,
        waits: Sequence[mtf.Tensor],
        dims: Dims,
        storage: Storage,
        on_return: Callable[[mtf.Tensor], None],
    ) -> None:
        super().__init__([stored, *waits], name="fetch")
        self._storage, self._on_return = storage, on_return
        self._outputs = [mtf.Tensor(self, mtf.Shape(dims), stored.dtype)]

    def gradient(self, grad_ys: list[mtf.Tensor]) -> list[mtf.Tensor | None]:
        stored, *waits = self.inputs
        [gradient] = _Return(grad_ys[0], stored.shape, self._storage).outputs
        self._on_return(gradient)
        return [gradient, *(None for _ in waits)]

    def lower(self, lowering: mtf.Lowering) -> None:
        mesh, [result], (axis, host) = lowering.mesh_impl(self), self.outputs, self._storage
        stored, *waits = (pending_parts(lowering.tensors[x])[0] for x in self.inputs)

        def bring(index: int) -> tf.Tensor:
            # A tensor is sent as soon as it exists, so the waiting is done where it is kept.
            with tf.device(host or mesh.devices[index]):
                released = once_made(stored[index], [x[index] for x in waits], "released")
            return tf.identity(released, "arrived") if host else released

        slices = mesh.on_each_device(bring)
        if axis is not None:
            slices = join(mesh, slices, axis, "batch", result.shape[axis].size)
        lowering.set_tensor_lowering(result, mesh.LaidOutTensor(slices))


class _HostTensor(mtf.Tensor):
    """A gradient that has left for the host, where a weight's other gradients are added to it."""

    def __init__(self, operation: mtf.Operation, shape: mtf.Shape, host: str) -> None:
        super().__init__(operation, shape, tf.float32)
        self.host = host

    def __add__(self, other: mtf.Tensor) -> mtf.Tensor:
        return _AddOnHost(self, other).outputs[0]


class _AddOnHost(mtf.Operation):
    def __init__(self, x: _HostTensor, y: mtf.Tensor) -> None:
        super().__init__([x, y], name="add_on_host")
        self._outputs = [_HostTensor(self, x.shape, x.host)]

    def lower(self, lowering: mtf.Lowering) -> None:
        [result], terms = self.outputs, [slices_of(lowering, x) for x in self.inputs]
        with tf.device(result.host):
            total = lowering.mesh_impl(self).LaidOutTensor(list(map(tf.add, *terms)))
        lowering.set_tensor_lowering(result, total)


class _Return(mtf.Operation):
    """Sums a gradient over the replicas at once, and leaves it where its weight is kept."""

    def __init__(self, gradient: mtf.Tensor, shape: mtf.Shape, storage: Storage) -> None:
        super().__init__([gradient], name="return")
        self._storage = storage
        host = storage.host
        self._outputs = [
            _HostTensor(self, shape, host) if host else mtf.Tensor(self, shape, tf.float32)
        ]

    def lower(self, lowering: mtf.Lowering) -> None:
        mesh, (axis, host) = lowering.mesh_impl(self), self._storage
        slices, axes = pending_parts(lowering.tensors[self.inputs[0]])
        if axis is not None:
            replicas = mesh_axis_of(mesh, "batch")
            whole = mesh.LaidOutTensor(pad_to_cut(mesh, slices, axis, "batch"))
            scatter = mesh.reduce_scatter if replicas in axes else mesh.allsplit
            slices = scatter(whole, replicas, axis).tensor_list
            axes = [other for other in axes if other != replicas]
        result = partial_sum(mesh, slices, axes)
        if host:
            slices = result.to_laid_out_tensor().tensor_list
            with tf.device(host):
                result = mesh.LaidOutTensor([tf.identity(x) for x in slices])
        lowering.set_tensor_lowering(self.outputs[0], result)
