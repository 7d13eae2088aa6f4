"""This process's devices: the mesh over them, and a session that has them."""

import logging
from collections.abc import Mapping

from gptmesh.cluster import machine
from gptmesh.cluster.gpus import count_gpus, gpu_memory
from gptmesh.cluster.job import Job
from gptmesh.cluster.sessions import new_session, session_settings
from gptmesh.config import Config
from gptmesh.errors import InputError
from gptmesh.kernels.operation import Kernels, register
from gptmesh.mesh import tpu
from gptmesh.mesh.distributed import DistributedMesh
from gptmesh.mesh.native import kernels_name, runs_natively
from gptmesh.mesh.placement import PlacementMesh
from gptmesh.mesh.tiling import Tiling
from gptmesh.runtime import tf

logger = logging.getLogger(__name__)

_SMALL_GPU = 8 * 2**30  # Assumed of one that does not report its memory.


def make_mesh(config: Config, rules: Mapping[str, str], job: Job) -> PlacementMesh:
    """Over GPUs if any are visible, and else over logical CPU devices."""
    cluster, axes = job.cluster, config.mesh_axes or {"all": 1}
    kind = "GPU" if count_gpus() else "CPU"
    devices = [f"/device:{kind}:{index}" for index in range(config.n_devices // cluster.size)]
    if cluster.size == 1:
        mesh = PlacementMesh(axes, rules, devices)
    else:
        mesh = DistributedMesh(axes, rules, devices, cluster, config.reduce_dtype)
    if mesh.on_gpus:
        mesh.tiling = Tiling(gpu_memory() or _SMALL_GPU)
    else:
        mesh.kernels = load_kernels(config, len(devices))
    return mesh


def load_kernels(config: Config, n_devices: int = 1) -> Kernels | None:
    """The native kernels, for one of the devices that share this process's cores."""
    if runs_natively(config):
        register(kernels_name(config.precision))
    if not runs_natively(config):  # Asked again, since TensorFlow may have refused them.
        return None
    threads = machine.threads_per_device(n_devices)
    return Kernels(
        kernels_name(config.precision), threads, machine.has_instructions_for("bfloat16")
    )


def session_config(config: Config) -> tf.compat.v1.ConfigProto:
    """The settings of a session that runs `model_fn`'s graphs in one process."""
    return session_settings(config.n_devices)


def open_session(graph: tf.Graph, config: Config, job: Job) -> tf.compat.v1.Session:
    if config.tf32 and not count_gpus():
        logger.warning('"tf32" has no effect: that needs a GPU.')
    if on_tpu := tpu.current():
        return on_tpu.open_session(graph)
    if server := job.server:
        if config.n_devices != server.mesh_size:
            raise InputError(
                f'{config.source}: "mesh_shape" has {config.n_devices} devices, but these '
                f"processes started with {server.mesh_size}. Use one size throughout a job."
            )
        return server.open_session(graph, config.tf32)
    return new_session("", graph, session_config(config), config.tf32)
