"""Where the weights are kept: on the devices that use them, shared out, or on the host."""

from gptmesh.config import Config
from gptmesh.mesh.fetching import Fetcher, Storage
from gptmesh.mesh.placement import PlacementMesh
from gptmesh.mesh.shim import mtf
from gptmesh.mesh.variables import VariableStore, padded
from gptmesh.model.binding import BoundModel
from gptmesh.model.weights import weight_specs
from gptmesh.optim.slots import replica_axis, weight_dims


def host_device(config: Config, mesh: PlacementMesh) -> str | None:
    """With `offload`, the first CPU device that is not in the mesh."""
    if not config.offload:
        return None
    return f"/device:CPU:{0 if mesh.on_gpus else len(mesh.devices)}"


def bind_weights(config: Config, store: VariableStore, mesh: PlacementMesh) -> BoundModel:
    """The model on the store's variables."""
    specs, store.host = weight_specs(config), host_device(config, mesh)
    slices = {
        name: store.get(name, weight_dims(config, spec), mesh).read()
        for name, spec in specs.items()
    }
    if not config.fetches_weights:
        return BoundModel(config, mesh, slices)
    fetcher = Fetcher()

    def fetch_weight(name: str, stored: mtf.Tensor, after: mtf.Tensor) -> mtf.Tensor:
        storage = Storage(replica_axis(config, specs[name]), store.host)
        return fetcher.fetch(stored, after, padded(specs[name].dims, mesh), storage)

    stored_dims = {name: store.variables[name].dims for name in specs}
    return BoundModel(config, mesh, slices, fetch=fetch_weight, stored_dims=stored_dims)
