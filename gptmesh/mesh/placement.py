"""A mesh of devices in this process, and how tensors are moved between them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from gptmesh.kernels.joining import in_programs
from gptmesh.kernels.operation import Kernels
from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.tiling import Tiling
from gptmesh.mesh.xla import to_float32

Results = TypeVar("Results")


class PlacementMesh(mtf.placement_mesh_impl.PlacementMeshImpl):
    """Mesh TensorFlow's placement mesh, for devices that share memory.

    A dimension's size is an upper bound here: when scoring and sampling, a slice's batch and
    sequence axes may be shorter, and known only at run time.
    """

    kernels: Kernels | None = None  # The native kernels, if its devices run them.
    tiling = Tiling()

    def __init__(
        self, axes: Mapping[str, int], rules: Mapping[str, str], devices: Sequence[str]
    ) -> None:
        shape = mtf.Shape([mtf.Dimension(name, size) for name, size in axes.items()])
        # An axis of one device splits nothing, and operations have faster paths for that.
        layout = mtf.LayoutRules((dim, axis) for dim, axis in rules.items() if axes[axis] > 1)
        super().__init__(shape, layout, list(devices))

    @property
    def numbers(self) -> Sequence[int]:
        """The mesh's number for each of `devices`, which are this process's alone."""
        return range(len(self.devices))

    @property
    def own_numbers(self) -> Sequence[int]:
        """Those of all the devices that this process runs."""
        return self.numbers

    def sum_over_processes(self, x: tf.Tensor) -> tf.Tensor:
        """Adds up one tensor from each process, and gives each the total."""
        return x

    def own_rows(self, batch_size: int) -> range:
        """The rows of a batch that this process's devices need."""
        shape = mtf.Shape([mtf.Dimension("batch", batch_size)])
        starts = [self.slice_begin(shape, number)[0] for number in self.own_numbers]
        return range(min(starts), max(starts) + self.slice_size(shape))

    def slice_own_rows(self, x: tf.Tensor, shape: mtf.Shape) -> list[tf.Tensor]:
        """Each device's slice of a tensor [batch, ...], of which `x` holds only `own_rows`."""
        rows, size = self.own_rows(shape[0].size), self.slice_shape(shape)
        x = tf.ensure_shape(x, [len(rows), *shape.to_integer_list[1:]])

        def own_slice(index: int) -> tf.Tensor:
            row, *others = self.slice_begin(shape, self.numbers[index])
            return tf.slice(x, [row - rows.start, *others], size)

        return self.on_each_device(own_slice)

    def sum_over_rows(self, x: tf.Tensor) -> tf.Tensor:
        """Turns a sum over this process's rows into the sum over the whole batch."""
        is_first_holder = all(
            self._coordinate(0, axis) == 0 or axis == self.axis_of("batch")
            for axis in range(self.ndims)
        )
        return self.sum_over_processes(x if is_first_holder else tf.zeros_like(x))

    @property
    def replicas_span_processes(self) -> bool:
        """Whether gradients cross between processes, so that hiding their traffic pays."""
        return False

    def allreduce_many(
        self, tensors: Sequence[Any], mesh_axes: list[int], gradients: bool = False
    ) -> list[Any]:
        """Sums each laid-out float32 tensor. Across processes, they are sent in buckets."""
        return [self.allreduce(x, mesh_axes, "SUM") for x in tensors]

    def reduce_scatter(self, x: Any, mesh_axis: int, split_axis: int) -> Any:
        """Sums over a mesh axis, and leaves each device its own part of `split_axis`."""
        return self.allsplit(self.allreduce(x, [mesh_axis], "SUM"), mesh_axis, split_axis)

    def reduce_scatter_many(
        self, gradients: Sequence[tuple[Any, int]], mesh_axis: int
    ) -> list[Any]:
        """Takes each laid-out gradient with the axis to split."""
        return [self.reduce_scatter(x, mesh_axis, axis) for x, axis in gradients]

    def shards(self, name: str) -> int:
        axis = self.axis_of(name)
        return 1 if axis is None else int(self.shape[axis].size)

    def on_each_device(self, function: Callable[[int], Any]) -> list[Any]:
        results = []
        for index, device in enumerate(self.devices):
            with tf.device(device):
                results.append(function(index))
        return results

    def in_programs(self, build: Callable[[], Results]) -> Results:
        """What `build` gives, with each run of its native calls joined into one node."""
        return in_programs(self.kernels, self.devices[0], build)

    def laid_out_pnum(self) -> Any:
        return self.LaidOutTensor(self.on_each_device(lambda i: tf.constant(self.numbers[i])))

    def make_slices(self, tf_tensor: tf.Tensor, tensor_shape: mtf.Shape) -> list[tf.Tensor]:
        slices = [tf_tensor] * len(self.devices)
        for axis, mesh_axis in enumerate(self.tensor_layout(tensor_shape)):
            if mesh_axis is not None:
                slices = self.allsplit(self.LaidOutTensor(slices), mesh_axis, axis).tensor_list
        return slices

    def allsplit(self, x: Any, mesh_axis: int, split_axis: int, which: Any = None) -> Any:
        slices = x.to_laid_out_tensor().tensor_list

        def own_part(index: int) -> tf.Tensor:
            part = self._coordinate(index, mesh_axis)
            return tf.split(slices[index], self.shape[mesh_axis].size, split_axis)[part]

        return self.LaidOutTensor(self.on_each_device(own_part))

    def allreduce(self, x: Any, mesh_axes: list[int], reduction_fn_string: str) -> Any:
        def reduce(parts: list[tf.Tensor], devices: list[str]) -> list[tf.Tensor]:
            total = self._reduce_here(parts, devices, reduction_fn_string)
            with tf.device(devices[0]):
                return [tf.cast(total, parts[0].dtype)] * len(parts)

        return self._collective_with_groups(x, mesh_axes, reduce)

    def _reduce_here(self, parts: list[tf.Tensor], devices: list[str], kind: str) -> tf.Tensor:
        if parts[0].dtype.size == 2:
            parts = mtf.parallel(devices, to_float32, parts)
        # Handing a tensor to another CPU device copies nothing, so one sum serves them all.
        with tf.device(devices[0]):
            return functools.reduce(mtf.binary_reduction_fn(kind), parts)

    def axis_of(self, dimension: str) -> int | None:
        return self.tensor_dimension_to_mesh_axis(mtf.Dimension(dimension, 1))

    def _coordinate(self, index: int, mesh_axis: int) -> int:
        """Where one of `devices` lies along an axis."""
        return mtf.pnum_to_processor_coordinates(self.shape, self.numbers[index])[mesh_axis]


def unplaced_mesh() -> PlacementMesh:
    """One device, which is wherever the surrounding program runs."""
    return PlacementMesh({"all": 1}, {}, [""])


def mesh_axis_of(mesh: PlacementMesh, dimension: str) -> int:
    """The mesh axis of a dimension that is known to be split."""
    axis = mesh.axis_of(dimension)
    assert axis is not None, f"{dimension} is not split"
    return axis


def pad_to_cut(
    mesh: PlacementMesh, slices: list[tf.Tensor], axis: int, dimension: str
) -> list[tf.Tensor]:
    """Adds zeros to `axis` until it can be split as `dimension` is."""
    missing = -slices[0].shape[axis] % mesh.shards(dimension)
    paddings = [[0, missing * (other == axis)] for other in range(slices[0].shape.rank)]
    return mesh.on_each_device(lambda i: tf.pad(slices[i], paddings)) if missing else slices


def cut(mesh: PlacementMesh, slices: list[tf.Tensor], axis: int, dimension: str) -> list[tf.Tensor]:
    """Splits `axis` as `dimension` is split."""
    whole = mesh.LaidOutTensor(pad_to_cut(mesh, slices, axis, dimension))
    return list(mesh.allsplit(whole, mesh_axis_of(mesh, dimension), axis).tensor_list)


def join(
    mesh: PlacementMesh, pieces: list[tf.Tensor], axis: int, dimension: str, size: int
) -> list[tf.Tensor]:
    """Undoes `cut`, for an axis of `size`."""
    mesh_axis = mesh_axis_of(mesh, dimension)
    whole = list(mesh.allconcat(mesh.LaidOutTensor(pieces), mesh_axis, axis).tensor_list)
    if whole[0].shape[axis] == size:
        return whole
    return mesh.on_each_device(lambda i: whole[i][(*[slice(None)] * axis, slice(size))])
