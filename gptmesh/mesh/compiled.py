"""Compiling a stretch of the mesh graph that needs no communication into one XLA program."""

from collections.abc import Callable
from typing import Any

from gptmesh.mesh.fused import local_part, partial_sum
from gptmesh.mesh.kernel import compile_with_xla
from gptmesh.mesh.placement import PlacementMesh
from gptmesh.mesh.program import Lowering
from gptmesh.mesh.shim import mtf, tf


class _AnyOneDevice(PlacementMesh):
    """A mesh as one of its devices sees it, so that a single trace serves them all."""

    def __init__(self, mesh: PlacementMesh, pnum: tf.Tensor) -> None:
        mtf.placement_mesh_impl.PlacementMeshImpl.__init__(
            self, mesh.shape, mesh.layout_rules, [""]
        )
        self._pnum = pnum

    def laid_out_pnum(self) -> Any:
        return self.LaidOutTensor([self._pnum])

    def _collective_with_groups(self, x: Any, mesh_axes: list[int], collective: Any) -> Any:
        if mesh_axes:
            raise ValueError("devices cannot communicate inside a compiled program")
        return x


class _Compiled(mtf.Operation):
    def __init__(self, mesh: mtf.Mesh, build: Callable[[], list[mtf.Tensor]]) -> None:
        self._results, self._operations = mesh.graph.capture_operations(build)
        del mesh.graph.operations[-len(self._operations) :]
        made = {x for op in self._operations for x in op.outputs}
        taken = dict.fromkeys(x for op in self._operations for x in op.inputs if x not in made)
        super().__init__(list(taken), mesh, name="compiled")
        self._outputs = [
            mtf.Tensor(self, x.shape, x.dtype, index=index) for index, x in enumerate(self._results)
        ]

    def lower(self, lowering: mtf.Lowering) -> None:
        mesh = lowering.mesh_impl(self)
        pending_axes: dict[mtf.Tensor, list[int]] = {}

        def program(pnum: tf.Tensor, *slices: tf.Tensor) -> tuple[tf.Tensor, ...]:
            device = _AnyOneDevice(mesh, pnum)
            inner = Lowering(mtf.Graph(), {self.mesh: device}, autostack=False)
            for x, value in zip(self.inputs, slices, strict=True):
                inner.tensors[x] = device.LaidOutTensor([value])
            for op in self._operations:
                op.lower(inner)
            for x in self._results:
                pending_axes[x] = getattr(inner.tensors[x], "mesh_axes", [])
            return tuple(local_part(inner.tensors[x]).tensor_list[0] for x in self._results)

        inputs = [lowering.tensors[x] for x in self.inputs]
        values = mesh.slicewise(compile_with_xla(program, "step"), mesh.laid_out_pnum(), *inputs)
        for output, x, value in zip(self.outputs, self._results, values, strict=True):
            lowering.set_tensor_lowering(
                output, partial_sum(mesh, value.tensor_list, pending_axes[x])
            )


def as_one_program(mesh: mtf.Mesh, build: Callable[[], list[mtf.Tensor]]) -> list[mtf.Tensor]:
    """The results of `build()`, computed in one call per device."""
    return list(_Compiled(mesh, build).outputs)
