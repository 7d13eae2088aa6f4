"""The mesh of the `xla` engine, whose devices all run one program.

The graph holds one device, whose place in the mesh is a tensor, so it does not grow with the mesh.
"""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gptmesh.cluster.job import ONE_PROCESS, Job
from gptmesh.mesh.linked import linked, read_slice
from gptmesh.mesh.placement import PlacementMesh, mesh_axis_of
from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.tiling import Tiling
from gptmesh.mesh.xla import to_float32
from gptmesh.runtime import sizes

if TYPE_CHECKING:
    from gptmesh.pjrt.devices import Devices


class SimdMesh(PlacementMesh):
    """While a graph is built, each device counts as a process of its own."""

    def __init__(
        self,
        axes: Mapping[str, int],
        rules: Mapping[str, str],
        runtime: "Devices",
        tiling: Tiling,
        job: Job = ONE_PROCESS,
        reduce_dtype: str = "float32",
        tf32: bool = False,
    ) -> None:
        super().__init__(axes, rules, [""])
        self.runtime, self.tiling, self.job, self.tf32 = runtime, tiling, job, tf32
        self._reduce_dtype = tf.as_dtype(reduce_dtype)

    @property
    def own_numbers(self) -> Sequence[int]:
        count = self.size // self.job.size
        return range(self.job.rank * count, (self.job.rank + 1) * count)

    def laid_out_pnum(self) -> Any:
        axes = list(range(self.ndims))
        return self.LaidOutTensor(linked("device_number", [], [tf.constant(0)], axes=axes))

    def laid_out_pcoord(self, mesh_axis: int) -> Any:
        return self.LaidOutTensor(linked("device_number", [], [tf.constant(0)], axes=[mesh_axis]))

    def allsplit(self, x: Any, mesh_axis: int, split_axis: int, which: Any = None) -> Any:
        whole, coordinate = _slice_of(x), _slice_of(self.laid_out_pcoord(mesh_axis))
        size = sizes(whole)[split_axis] // self.shape[mesh_axis].size
        return self.LaidOutTensor([read_slice(whole, split_axis, coordinate * size, size)])

    def allconcat(self, x: Any, mesh_axis: int, concat_axis: int) -> Any:
        part = _slice_of(x)
        shape = sizes(part)
        shape[concat_axis] *= self.shape[mesh_axis].size
        like = [tf.zeros(shape, part.dtype)]
        whole = linked("all_gather", [part], like, axes=[mesh_axis], along=concat_axis)
        return self.LaidOutTensor(whole)

    def allreduce(self, x: Any, mesh_axes: list[int], reduction_fn_string: str) -> Any:
        return self.LaidOutTensor([self._reduce(_slice_of(x), mesh_axes, reduction_fn_string)])

    def allreduce_many(
        self, tensors: Sequence[Any], mesh_axes: list[int], gradients: bool = False
    ) -> list[Any]:
        """The compiler puts them in buckets."""
        dtype = self._reduce_dtype if gradients else tf.float32
        totals = (self._reduce(tf.cast(_slice_of(x), dtype), mesh_axes) for x in tensors)
        return [self.LaidOutTensor([to_float32(total)]) for total in totals]

    def reduce_scatter(self, x: Any, mesh_axis: int, split_axis: int) -> Any:
        terms = tf.cast(_slice_of(x), self._reduce_dtype)
        shape = sizes(terms)
        shape[split_axis] //= self.shape[mesh_axis].size
        like = [tf.zeros(shape)]
        own = linked("reduce_scatter", [terms], like, axes=[mesh_axis], along=split_axis)
        return self.LaidOutTensor(own)

    def permute(self, x: tf.Tensor, mesh_axis: int, pairs: Sequence[tuple[int, int]]) -> tf.Tensor:
        """Sends `x` between pairs of coordinates, source first. Any other device gets zeros."""
        return linked("permute", [x], [x], axes=[mesh_axis], pairs=list(pairs))[0]

    def stage(self) -> tf.Tensor:
        """This device's number along a pipeline."""
        return _slice_of(self.laid_out_pcoord(mesh_axis_of(self, "layers")))

    def sum_over_processes(self, x: tf.Tensor) -> tf.Tensor:
        return self._reduce(x, list(range(self.ndims)))

    def sum_over_rows(self, x: tf.Tensor) -> tf.Tensor:
        axis = self.axis_of("batch")
        return self._reduce(x, [] if axis is None else [axis])

    def slice_own_rows(self, x: tf.Tensor, shape: mtf.Shape) -> list[tf.Tensor]:
        """`x` holds this device's rows alone."""
        rows = mtf.Dimension("own_rows", self.slice_shape(shape)[0])
        own = mtf.Shape([rows, *shape[1:]])
        return self.make_slices(tf.ensure_shape(x, own.to_integer_list), own)

    def export_to_tf_tensor(self, x: mtf.Tensor, laid_out_x: Any) -> tf.Tensor:
        """Every device gets the whole tensor."""
        for axis, mesh_axis in enumerate(self.tensor_layout(x)):
            if mesh_axis is not None:
                laid_out_x = self.allconcat(laid_out_x, mesh_axis, axis)
        return _slice_of(laid_out_x)

    def _reduce(self, x: tf.Tensor, axes: Sequence[int], kind: str = "SUM") -> tf.Tensor:
        if math.prod(self.shape[axis].size for axis in axes) == 1:
            return x
        return linked("all_reduce", [x], [x], axes=list(axes), kind=kind)[0]


def _slice_of(x: Any) -> tf.Tensor:
    return tf.convert_to_tensor(x.to_laid_out_tensor().tensor_list[0])
