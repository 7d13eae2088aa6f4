"""A mesh whose devices all run one XLA program, as a TPU's cores do.

The graph holds one device, whose place in the mesh is a tensor, so it does not grow with the mesh.
"""

from collections.abc import Mapping
from typing import Any

from gptmesh.mesh.placement import PlacementMesh
from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.xla import to_float32
from gptmesh.tf_private import xla_all_reduce, xla_reduce_scatter, xla_replica_id

_Simd: Any = mtf.simd_mesh_impl.SimdMeshImpl
_REDUCTIONS = {"SUM": "Add", "MAX": "Max", "MIN": "Min"}


class SimdMesh(PlacementMesh, _Simd):
    """Mesh TensorFlow's SIMD mesh, which counts each core as a process with one device.

    Its collectives are XLA's own, which unlike the TPU-only ones compile on any machine.
    """

    LaidOutTensor = _Simd.LaidOutTensor
    slicewise = _Simd.slicewise
    laid_out_pnum = _Simd.laid_out_pnum
    import_tf_tensor = _Simd.import_tf_tensor
    export_to_tf_tensor = _Simd.export_to_tf_tensor
    allsplit = _Simd.allsplit
    allconcat = _Simd.allconcat

    def __init__(self, axes: Mapping[str, int], rules: Mapping[str, str]) -> None:
        super().__init__(axes, rules, [""])

    @property
    def pnum_tensor(self) -> tf.Tensor:
        return xla_replica_id()

    def allreduce(self, x: Any, mesh_axes: list[int], reduction_fn_string: str) -> Any:
        part = x.to_laid_out_tensor().one_slice
        if not mesh_axes:
            return self.LaidOutTensor([part])
        total = xla_all_reduce(
            to_float32(part) if part.dtype.size == 2 else part,
            self._create_group_assignment(mesh_axes),
            _REDUCTIONS[reduction_fn_string],
        )
        return self.LaidOutTensor([tf.cast(total, part.dtype)])

    def reduce_scatter(self, x: Any, mesh_axis: int, split_axis: int) -> Any:
        part, groups = x.to_laid_out_tensor().one_slice, self._create_group_assignment([mesh_axis])
        return self.LaidOutTensor([xla_reduce_scatter(part, groups, split_axis)])

    def sum_over_processes(self, x: tf.Tensor) -> tf.Tensor:
        return self._sum(x, list(range(self.ndims)))

    def sum_over_rows(self, x: tf.Tensor) -> tf.Tensor:
        axis = self.axis_of("batch")
        return self._sum(x, [] if axis is None else [axis])

    def slice_own_rows(self, x: tf.Tensor, shape: mtf.Shape) -> list[tf.Tensor]:
        """`x` holds this core's rows, which are as many as the first core's."""
        rows = mtf.Dimension("own_rows", len(self.own_rows(shape[0].size)))
        own = mtf.Shape([rows, *shape[1:]])
        return list(self.slice(tf.ensure_shape(x, own.to_integer_list), own).tensor_list)

    def _sum(self, x: tf.Tensor, mesh_axes: list[int]) -> tf.Tensor:
        return self.allreduce(self.LaidOutTensor([x]), mesh_axes, "SUM").one_slice
