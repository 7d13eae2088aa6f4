"""This process's devices: the mesh over them, and a session that has them."""

import contextlib
import logging
from collections.abc import Mapping

from gptmesh.cluster import machine
from gptmesh.cluster.engine import accelerators, on_xla
from gptmesh.cluster.gpus import gpu_memory
from gptmesh.cluster.job import Job
from gptmesh.cluster.pjrt_client import open_devices
from gptmesh.cluster.sessions import new_session, session_settings
from gptmesh.config import Config
from gptmesh.errors import InputError
from gptmesh.kernels.operation import Kernels, register
from gptmesh.mesh.calling import CallingSession
from gptmesh.mesh.distributed import DistributedMesh
from gptmesh.mesh.native import kernels_name, require_engine_can_run, runs_natively
from gptmesh.mesh.placement import PlacementMesh
from gptmesh.mesh.resident import ResidentStore
from gptmesh.mesh.simd import SimdMesh
from gptmesh.mesh.tiling import Tiling
from gptmesh.mesh.variables import VariableStore
from gptmesh.runtime import quietly, tf

logger = logging.getLogger(__name__)

_SMALL_DEVICE = 8 * 2**30  # Tiles are made for this, on a device that reports no memory.


def make_mesh(config: Config, rules: Mapping[str, str], job: Job) -> PlacementMesh:
    """Over the `xla` engine's devices, or else over logical CPU devices."""
    cluster, axes = job.cluster, config.mesh_axes or {"all": 1}
    require_engine_can_run(config)
    if on_xla():
        on_gpus = accelerators().platform == "gpu"
        if on_gpus:  # TensorFlow only lowers, and should not open them. It may have already.
            with contextlib.suppress(RuntimeError), quietly():
                tf.config.set_visible_devices([], "GPU")
        tiling = Tiling((on_gpus and gpu_memory()) or _SMALL_DEVICE)
        runtime = open_devices(list(axes.values()), job)
        tf32 = config.tf32 and on_gpus
        return SimdMesh(axes, rules, runtime, tiling, job, config.reduce_dtype, tf32)
    devices = [f"/device:CPU:{index}" for index in range(config.n_devices // cluster.size)]
    if cluster.size == 1:
        mesh = PlacementMesh(axes, rules, devices)
    else:
        mesh = DistributedMesh(axes, rules, devices, cluster, config.reduce_dtype)
    mesh.kernels = load_kernels(config, len(devices))
    return mesh


def default_store(model: str = "trained") -> VariableStore:
    """The engine's store of that model's variables, in the default graph."""
    return (ResidentStore if on_xla() else VariableStore).of_default_graph(model)


def load_kernels(config: Config, n_devices: int = 1) -> Kernels | None:
    """The native kernels, for one of the devices that share this process's cores."""
    if runs_natively(config):
        register(kernels_name(config.precision))
    if not runs_natively(config):  # Asked again, since TensorFlow may have refused them.
        return None
    threads = machine.threads_per_device(n_devices)
    return Kernels(
        kernels_name(config.precision),
        threads,
        machine.has_instructions_for("bfloat16"),
        int16=config.precision == "int16",
    )


def session_config(config: Config) -> tf.compat.v1.ConfigProto:
    """The settings of a session that runs `model_fn`'s graphs in one process."""
    return session_settings(1 if on_xla() else config.n_devices)


def open_session(graph: tf.Graph, config: Config, job: Job) -> tf.compat.v1.Session:
    if config.tf32 and accelerators().platform != "gpu":
        logger.warning('"tf32" has no effect: that needs a GPU.')
    if (server := job.server) and config.n_devices != server.mesh_size:
        raise InputError(
            f'{config.source}: "mesh_shape" has {config.n_devices} devices, but these '
            f"processes started with {server.mesh_size}. Use one size throughout a job."
        )
    if on_xla():
        with quietly():
            return CallingSession("", graph, session_config(config))
    return server.open_session(graph) if server else new_session("", graph, session_config(config))
