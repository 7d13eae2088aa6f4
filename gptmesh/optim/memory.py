"""Where the weights are kept: on the devices that use them, shared out, or on the host."""

import logging

from gptmesh.config import Config
from gptmesh.mesh.fetching import Fetcher, Storage
from gptmesh.mesh.packed import Packing
from gptmesh.mesh.placement import PlacementMesh
from gptmesh.mesh.shim import mtf
from gptmesh.mesh.variables import VariableStore, padded
from gptmesh.model.binding import BoundModel
from gptmesh.model.weights import WeightSpec, is_packable, weight_specs
from gptmesh.optim.slots import replica_axis, weight_dims

logger = logging.getLogger(__name__)


def host_device(config: Config, mesh: PlacementMesh) -> str | None:
    """With `offload`, the first CPU device that is not in the mesh."""
    if not config.offload:
        return None
    return f"/device:CPU:{0 if mesh.on_gpus else len(mesh.devices)}"


def packing_of(config: Config, name: str, spec: WeightSpec, frozen: bool = False) -> Packing | None:
    if not is_packable(name) or (spec.trainable and not frozen):
        return None
    return Packing(config.weight_dtype, spec.output_axes or 1, transposed=spec.output_axes > 0)


def bind_weights(
    config: Config, store: VariableStore, mesh: PlacementMesh, frozen: bool = False
) -> BoundModel:
    """The model on the store's variables. If it is `frozen`, none of them will be trained."""
    specs, store.host = weight_specs(config), host_device(config, mesh)
    can_pack, slices = bool(mesh.kernels) and not config.fetches_weights, {}
    is_narrow = config.rounds_weights and (frozen or config.lora_rank)
    if is_narrow and not can_pack and not store.variables:
        logger.warning(
            'Weights are rounded to "weight_dtype" %s but held as float32, so it saves nothing: '
            "it needs the native kernels, and neither split_weights nor offload.",
            config.weight_dtype,
        )
    for name, spec in specs.items():
        packing = packing_of(config, name, spec, frozen)
        dims, packed = weight_dims(config, spec), can_pack and packing is not None
        slices[name] = store.get(name, dims, mesh, packing, packed).read()
    if not config.fetches_weights:
        return BoundModel(config, mesh, slices)
    fetcher = Fetcher()

    def fetch_weight(name: str, stored: mtf.Tensor, after: mtf.Tensor) -> mtf.Tensor:
        storage = Storage(replica_axis(config, specs[name]), store.host)
        return fetcher.fetch(stored, after, padded(specs[name].dims, mesh), storage)

    stored_dims = {name: store.variables[name].dims for name in specs}
    return BoundModel(config, mesh, slices, fetch=fetch_weight, stored_dims=stored_dims)
