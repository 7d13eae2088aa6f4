"""Starting JAX's runtime in this process, and finding a job's devices in it."""

import functools
import math
import os
import secrets
from collections.abc import Sequence
from typing import TYPE_CHECKING

from gptmesh import storage
from gptmesh.cluster import machine
from gptmesh.cluster.engine import VARIABLE, accelerators, require_jax
from gptmesh.cluster.job import Job
from gptmesh.cluster.members import find_cluster
from gptmesh.errors import InputError
from gptmesh.waiting import waiting

if TYPE_CHECKING:
    from gptmesh.pjrt.devices import Devices

_JAX_PLATFORMS = {"cpu": "cpu", "gpu": "cuda,cpu", "tpu": "tpu,cpu"}
# The rest is for CUDA itself and for NCCL's buffers.
GPU_MEMORY_SHARE = 0.92
_CACHE_BYTES = 4 * 2**30
_WAIT_SECONDS = 1800  # For another logical device, as long as Gloo waits for another process.


def open_devices(shape: Sequence[int], job: Job) -> "Devices":
    """A mesh of that shape, in which each process has an equal run of its first devices."""
    platform, each = accelerators().platform, math.prod(shape) // job.size
    start_jax(f"{VARIABLE}=xla")
    import jax

    from gptmesh.cluster.pjrt_job import JobDevices, join_runtimes
    from gptmesh.pjrt.devices import Devices

    ranks = join_runtimes(job, platform) if job.server else [jax.process_index(platform)]
    own = [jax.local_devices(rank, platform)[:each] for rank in ranks]
    if (fewest := min(map(len, own))) < each:
        raise InputError(
            f'"mesh_shape" needs {each} devices in a process, and JAX has {fewest}. Use a smaller '
            "mesh, or do not use JAX in this process before gptmesh does."
        )
    devices = [device for devices in own for device in devices]
    return JobDevices(devices, shape, job) if job.server else Devices(devices, shape)


def start_jax(purpose: str, extra: str = "xla") -> None:
    require_jax(purpose, extra)
    _configure()


@functools.cache
def _configure() -> None:
    """Sets only what the user has left unset."""
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(GPU_MEMORY_SHARE))
    # NCCL's status service answers anyone, and on one host its other ports need no network.
    os.environ.setdefault("NCCL_RAS_ENABLE", "0")
    # What NCCL's data ports ask of a new connection. The default is public. A job agrees on one.
    os.environ.setdefault("NCCL_SOCKET_MAGIC", hex(secrets.randbits(64)))
    if len(set(find_cluster().hosts)) == 1:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    with waiting("Importing JAX"):
        import jax

    if not jax.config.jax_platforms:
        jax.config.update("jax_platforms", _JAX_PLATFORMS[accelerators().platform])
    if accelerators().platform == "cpu":
        _wait_longer_for_devices()
    folder = storage.on_disk(storage.user_cache("xla") or "")
    if folder and not jax.config.jax_compilation_cache_dir:
        jax.config.update("jax_compilation_cache_dir", folder)
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
    try:
        jax.config.update("jax_num_cpu_devices", machine.most_logical_devices())
    except RuntimeError:  # The user's program has started JAX, whose devices are then fixed.
        return


def _wait_longer_for_devices() -> None:
    """XLA ends the process if a device waits a minute for another, as a pipeline's stages may.

    It takes the limits from XLA_FLAGS alone, once, and aborts at a flag that it does not know. So
    TensorFlow's own XLA must not see them.
    """
    from jaxlib import xla_client

    limits = [  # It waits out one and then the other.
        f"--xla_cpu_collective_call_{name}_timeout_seconds={_WAIT_SECONDS // 2}"
        for name in ("warn_stuck", "terminate")
    ]
    users = os.environ.get("XLA_FLAGS", "")  # The last of two values counts.
    if users.strip()[:1] not in ("", "-"):  # It names a file of flags, which cannot be added to.
        return
    os.environ["XLA_FLAGS"] = " ".join([*limits, users])
    xla_client.CompileOptions()
    os.environ["XLA_FLAGS"] = users
