"""Cutting each device's slice into pieces along a mesh axis, and joining the pieces again."""

from gptmesh.mesh.placement import PlacementMesh
from gptmesh.mesh.shim import mtf, tf


def mesh_axis_of(mesh: PlacementMesh, dimension: str) -> int:
    axis: int = mesh.tensor_dimension_to_mesh_axis(mtf.Dimension(dimension, 1))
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
