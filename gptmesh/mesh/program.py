"""One Mesh TensorFlow graph: tensors go in, operations are added, and it is lowered once."""

from collections.abc import Sequence
from typing import Any

from gptmesh.mesh.fetching import prefetch
from gptmesh.mesh.fused import Dims
from gptmesh.mesh.fusion import fuse_operations
from gptmesh.mesh.placement import PlacementMesh
from gptmesh.mesh.shim import mtf, tf


class Lowering(mtf.Lowering):
    """Accepts slices whose sizes are known only at run time."""

    def verify_slice_shapes(self, tensor: mtf.Tensor, laid_out_tensor: Any) -> None:
        expected = self.mesh_impl(tensor).slice_shape(tensor.shape)
        tf.TensorShape(laid_out_tensor.slice_shape).assert_is_compatible_with(expected)


class Program:
    def __init__(self, placement: PlacementMesh) -> None:
        self.placement = placement
        self.mesh = mtf.Mesh(mtf.Graph(), "mesh")
        self.mesh.tiling = placement.tiling  # Operations find it through their inputs.

    def take(self, tensor: tf.Tensor, dims: Dims = ()) -> mtf.Tensor:
        """Imports a whole tensor, of which each device gets its slice."""
        return mtf.import_tf_tensor(self.mesh, tensor, mtf.Shape(dims))

    def take_own_rows(self, rows: tf.Tensor, dims: Dims) -> mtf.Tensor:
        """Imports a tensor [batch, ...] from only the rows that this process needs."""
        return self.take_slices(self.placement.slice_own_rows(rows, mtf.Shape(dims)), dims)

    def take_slices(self, slices: list[tf.Tensor], dims: Dims) -> mtf.Tensor:
        """Imports a tensor that is already split, one slice per device."""
        laid_out = self.placement.LaidOutTensor(slices)
        return mtf.import_laid_out_tensor(self.mesh, laid_out, mtf.Shape(dims))

    def lower(self, kept: Sequence[mtf.Tensor] = ()) -> Lowering:
        """A tensor that an operation reads may be fused away, unless it is `kept`."""
        if self.placement.replicas_span_processes:
            prefetch(self.mesh.graph.operations)
        fuse_operations(self.mesh.graph, kept)
        return Lowering(self.mesh.graph, {self.mesh: self.placement}, autostack=False)


def slices_of(lowering: Lowering, x: mtf.Tensor) -> list[tf.Tensor]:
    return list(lowering.tensors[x].to_laid_out_tensor().tensor_list)
