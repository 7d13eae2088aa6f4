"""A mesh that spans processes. Each lowers only the slices of its own, consecutive, devices."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gptmesh.mesh.placement import PlacementMesh
from gptmesh.mesh.processes.cluster import Cluster
from gptmesh.mesh.processes.collectives import Group, Order
from gptmesh.mesh.shim import mtf, tf

BUFFER_ELEMENTS = 2**23  # Of float32. A larger tensor travels alone.


class DistributedMesh(PlacementMesh):
    """A group's devices in this process combine their parts, and the first speaks for them."""

    def __init__(
        self,
        axes: Mapping[str, int],
        rules: Mapping[str, str],
        devices: Sequence[str],
        cluster: Cluster,
    ) -> None:
        super().__init__(axes, rules, devices)
        self._cluster, self._order = cluster, Order()
        self._grid = np.arange(self.size).reshape(self.shape.to_integer_list)

    @property
    def numbers(self) -> Sequence[int]:
        count = len(self.devices)
        return range(self._cluster.index * count, (self._cluster.index + 1) * count)

    def sum_over_processes(self, x: tf.Tensor) -> tf.Tensor:
        return self._group(range(self.size)).reduce(x)

    def allreduce(self, x: Any, mesh_axes: list[int], reduction_fn_string: str) -> Any:
        if not self._spans_processes(mesh_axes):
            return super().allreduce(x, mesh_axes, reduction_fn_string)

        def reduce(parts: list[tf.Tensor], devices: list[str], group: Group) -> tf.Tensor:
            total = self._reduce_here(parts, devices, reduction_fn_string)[0]
            with tf.device(devices[0]):
                return tf.cast(group.reduce(total, reduction_fn_string), parts[0].dtype)

        return self._across_processes(x, mesh_axes, reduce)

    def allconcat(self, x: Any, mesh_axis: int, concat_axis: int) -> Any:
        if not self._spans_processes([mesh_axis]):
            return super().allconcat(x, mesh_axis, concat_axis)

        def concat(parts: list[tf.Tensor], devices: list[str], group: Group) -> tf.Tensor:
            with tf.device(devices[0]):
                return group.concat(tf.concat(parts, concat_axis), concat_axis)

        return self._across_processes(x, [mesh_axis], concat)

    def allreduce_many(self, tensors: Sequence[Any], mesh_axes: list[int]) -> list[Any]:
        if not self._spans_processes(mesh_axes):
            return super().allreduce_many(tensors, mesh_axes)
        results = []
        for members in _in_buffers([x.to_laid_out_tensor() for x in tensors]):
            total = self.allreduce(self.slicewise(_pack, *members), mesh_axes, "SUM")
            shapes = [x.tensor_list[0].shape for x in members]
            results += self.slicewise(functools.partial(_unpack, shapes), total)
        return results

    def export_to_tf_tensor(self, x: mtf.Tensor, laid_out_x: Any) -> tf.Tensor:
        """Every process gets the whole tensor."""
        for axis, mesh_axis in enumerate(self.tensor_layout(x)):
            if mesh_axis is not None:
                laid_out_x = self.allconcat(laid_out_x, mesh_axis, axis)
        return laid_out_x.tensor_list[0]

    def _collective_with_groups(self, x: Any, mesh_axes: list[int], collective: Any) -> Any:
        """Mesh TensorFlow's own collectives, which serve for groups within a process."""
        if self._spans_processes(mesh_axes):
            raise NotImplementedError("processes can only all-reduce and concatenate")
        if not mesh_axes:
            return x
        return self._in_groups(x, mesh_axes, lambda parts, devices, _: collective(parts, devices))

    def _across_processes(self, x: Any, mesh_axes: list[int], combine: Any) -> Any:
        def shared(parts: list[tf.Tensor], devices: list[str], peers: list[int]) -> list[tf.Tensor]:
            return [combine(parts, devices, self._group(peers))] * len(parts)

        return self._in_groups(x, mesh_axes, shared)

    def _in_groups(self, x: Any, mesh_axes: list[int], function: Any) -> Any:
        """Calls `function(parts, devices, numbers)` for each group that has a device here."""
        slices = x.to_laid_out_tensor().tensor_list
        results: dict[int, tf.Tensor] = {}
        for index in range(len(self.devices)):
            if index not in results:
                peers = self._peers(index, mesh_axes)
                here = [self.numbers.index(number) for number in peers if number in self.numbers]
                parts, devices = [slices[i] for i in here], [self.devices[i] for i in here]
                results.update(zip(here, function(parts, devices, peers), strict=True))
        return self.LaidOutTensor([results[index] for index in range(len(self.devices))])

    def _peers(self, index: int, mesh_axes: Sequence[int]) -> list[int]:
        """The numbers of the devices that differ from one of `devices` only along these axes."""
        place = [
            slice(None) if axis in mesh_axes else self._coordinate(index, axis)
            for axis in range(self.ndims)
        ]
        return np.ravel(self._grid[tuple(place)]).tolist()

    def _spans_processes(self, mesh_axes: Sequence[int]) -> bool:
        return not all(number in self.numbers for number in self._peers(0, mesh_axes))

    def _group(self, numbers: Sequence[int]) -> Group:
        speakers: dict[int, str] = {}
        for number in numbers:
            process, index = divmod(number, len(self.devices))
            speakers.setdefault(process, self.devices[index])
        return Group(list(speakers.items()), self._cluster.index, self._order)


def _in_buffers(tensors: Sequence[Any]) -> Iterator[list[Any]]:
    members: list[Any] = []
    used = 0
    for x in tensors:
        size = x.tensor_list[0].shape.num_elements()
        if members and used + size > BUFFER_ELEMENTS:
            yield members
            members, used = [], 0
        members.append(x)
        used += size
    if members:
        yield members


def _pack(*tensors: tf.Tensor) -> tf.Tensor:
    return tf.concat([tf.reshape(x, [-1]) for x in tensors], 0)


def _unpack(shapes: Sequence[tf.TensorShape], flat: tf.Tensor) -> tuple[tf.Tensor, ...]:
    parts = tf.split(flat, [shape.num_elements() for shape in shapes])
    return tuple(map(tf.reshape, parts, shapes))
