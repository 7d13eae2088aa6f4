"""What a GPU makes of its weights once in a run of the graph, outside the loops that use them."""

from collections.abc import Mapping

from gptmesh.mesh.placement import PlacementMesh
from gptmesh.runtime import tf

_COLLECTION = "gptmesh_cast_weights"

Slices = Mapping[str, list[tf.Tensor]]


def on_own_devices(mesh: PlacementMesh, slices: list[tf.Tensor]) -> list[tf.Tensor]:
    """Else a slice that another GPU keeps would be sent again in every pass of a loop."""
    return mesh.on_each_device(
        lambda i: slices[i] if slices[i].device == mesh.devices[i] else tf.identity(slices[i])
    )


def cast_ahead(mesh: PlacementMesh, weights: Slices, dtype: tf.DType) -> None:
    """Makes the casts that `cast_weight` then finds, if there is room. Those unused never run."""
    held = sum(own[0].shape.num_elements() * own[0].dtype.size for own in weights.values())
    if dtype == tf.float32 or not mesh.tiling.has_room_for_16_bit_copy(held):
        return
    for x in (x for own in weights.values() for x in own if x.shape.rank > 1):
        with tf.device(x.device):
            note_cast(x, tf.cast(x, dtype))


def note_cast(weight: tf.Tensor, copy: tf.Tensor) -> None:
    weight.graph.add_to_collection((_COLLECTION, weight.name), copy)


def casts_of(weight: tf.Tensor) -> list[tf.Tensor]:
    is_in_graph = tf.is_symbolic_tensor(weight)
    return weight.graph.get_collection((_COLLECTION, weight.name)) if is_in_graph else []


def cast_weight(weight: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    made = [x for x in casts_of(weight) if x.dtype == dtype]
    return made[0] if made else tf.cast(weight, dtype)
