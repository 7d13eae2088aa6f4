"""This process's devices: the mesh over them, and a session that has them."""

from collections.abc import Mapping

from gptmesh.config import Config
from gptmesh.errors import InputError
from gptmesh.kernels.operation import Kernels, register
from gptmesh.mesh import machine, tpu
from gptmesh.mesh.distributed import DistributedMesh
from gptmesh.mesh.gpus import count_gpus
from gptmesh.mesh.native import kernels_name, runs_natively
from gptmesh.mesh.placement import PlacementMesh
from gptmesh.mesh.processes import peers
from gptmesh.mesh.session_settings import session_settings
from gptmesh.runtime import quietly, tf


def make_mesh(config: Config, rules: Mapping[str, str]) -> PlacementMesh:
    """Over GPUs if any are visible, and else over logical CPU devices."""
    cluster, axes = peers.cluster(), config.mesh_axes or {"all": 1}
    kind = "GPU" if count_gpus() else "CPU"
    devices = [f"/device:{kind}:{index}" for index in range(config.n_devices // cluster.size)]
    if cluster.size == 1:
        mesh = PlacementMesh(axes, rules, devices)
    else:
        mesh = DistributedMesh(axes, rules, devices, cluster)
    mesh.kernels = None if mesh.on_gpus else load_kernels(config, len(devices))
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


def open_session(graph: tf.Graph, config: Config) -> tf.compat.v1.Session:
    if on_tpu := tpu.current():
        return on_tpu.open_session(graph)
    if server := peers.server():
        if config.n_devices != server.mesh_size:
            raise InputError(
                f'{config.source}: "mesh_shape" has {config.n_devices} devices, but these '
                f"processes started with {server.mesh_size}. Use one size throughout a job."
            )
        return server.open_session(graph)
    with quietly():
        return tf.compat.v1.Session(graph=graph, config=session_config(config))
