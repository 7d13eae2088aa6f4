"""A mesh of devices in this process, and how tensors are moved between them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gptmesh.mesh.kernel import to_float32
from gptmesh.mesh.shim import mtf, tf


class PlacementMesh(mtf.placement_mesh_impl.PlacementMeshImpl):
    """Mesh TensorFlow's placement mesh, for devices that share memory.

    A dimension's size is an upper bound here: when scoring and sampling, a slice's batch and
    sequence axes may be shorter, and known only at run time.
    """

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

    def sum_over_processes(self, x: tf.Tensor) -> tf.Tensor:
        """Adds up one tensor from each process, and gives each the total."""
        return x

    def allreduce_many(self, tensors: Sequence[Any], mesh_axes: list[int]) -> list[Any]:
        """Sums each laid-out float32 tensor. A mesh that sends messages packs them together."""
        return [self.allreduce(x, mesh_axes, "SUM") for x in tensors]

    def reduce_scatter(self, x: Any, mesh_axis: int, split_axis: int) -> Any:
        """Sums over a mesh axis, and leaves each device its own part of `split_axis`."""
        return self.allsplit(self.allreduce(x, [mesh_axis], "SUM"), mesh_axis, split_axis)

    def shards(self, name: str) -> int:
        axis = self.tensor_dimension_to_mesh_axis(mtf.Dimension(name, 1))
        return 1 if axis is None else int(self.shape[axis].size)

    def on_each_device(self, function: Callable[[int], Any]) -> list[Any]:
        results = []
        for index, device in enumerate(self.devices):
            with tf.device(device):
                results.append(function(index))
        return results

    def laid_out_pnum(self) -> Any:
        return self.LaidOutTensor(self.on_each_device(tf.constant))

    def make_slices(self, tf_tensor: tf.Tensor, tensor_shape: mtf.Shape) -> list[tf.Tensor]:
        slices = [tf_tensor] * self.size
        for axis, mesh_axis in enumerate(self.tensor_layout(tensor_shape)):
            if mesh_axis is not None:
                slices = self.allsplit(self.LaidOutTensor(slices), mesh_axis, axis).tensor_list
        return slices

    def allsplit(self, x: Any, mesh_axis: int, split_axis: int, which: Any = None) -> Any:
        slices = x.to_laid_out_tensor().tensor_list

        def own_part(index: int) -> tf.Tensor:
            part = mtf.pnum_to_processor_coordinates(self.shape, index)[mesh_axis]
            return tf.split(slices[index], self.shape[mesh_axis].size, split_axis)[part]

        return self.LaidOutTensor(self.on_each_device(own_part))

    def allreduce(self, x: Any, mesh_axes: list[int], reduction_fn_string: str) -> Any:
        combine = mtf.binary_reduction_fn(reduction_fn_string)

        def reduce(parts: list[tf.Tensor], devices: list[str]) -> list[tf.Tensor]:
            # Handing a tensor to another CPU device copies nothing, so one sum serves them all.
            with tf.device(devices[0]):
                dtype = parts[0].dtype
                total, *others = map(to_float32, parts) if dtype.size == 2 else parts
                for part in others:
                    total = combine(total, part)
                return [tf.cast(total, dtype)] * len(parts)

        return self._collective_with_groups(x, mesh_axes, reduce)


def cpu_mesh(axes: Mapping[str, int], rules: Mapping[str, str]) -> PlacementMesh:
    """A mesh of logical CPU devices. Its session must have as many (see `session_config`)."""
    size = mtf.list_product(list(axes.values()))
    return PlacementMesh(axes, rules, [f"/device:CPU:{index}" for index in range(size)])


def unplaced_mesh() -> PlacementMesh:
    """One device, which is wherever the surrounding program runs."""
    return PlacementMesh({"all": 1}, {}, [""])
