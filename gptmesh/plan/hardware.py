"""The devices that a plan is for. Their speeds are round assumptions, never timed here."""

import contextlib
import dataclasses
import subprocess
from typing import Any

from gptmesh.config import Config
from gptmesh.config.layout import MAX_DEVICES
from gptmesh.errors import InputError
from gptmesh.kernels.library import TENSORFLOW, chosen
from gptmesh.mesh import machine

MIB, GIB = 2**20, 2**30
# More devices than cores gain nothing, but a few let a cluster's layout be tried on a laptop.
_SPARE_DEVICES = 16
_CORE_FLOPS = 60e9
_CORE_MEMORY_BANDWIDTH = 10e9
# The runtime and the slack are fitted to measured peaks. Without native kernels, the runtime
# includes XLA's compiler, and threads that share an operation wait for one another at its end.
_ON_NATIVE_KERNELS = {"runtime": 730 * MIB, "slack": 1.2}
_ON_TENSORFLOW = {"runtime": 970 * MIB, "slack": 1.4, "thread_efficiency": 0.9}


@dataclasses.dataclass(frozen=True)
class Hardware:
    """One device or, where `shared_cores` is set, the process that all the devices are in."""

    name: str
    memory: int
    flops: float  # Sustained in float32 products.
    memory_bandwidth: float
    bandwidth: float  # Bytes that it sends a second.
    latency: float  # Seconds that each message takes besides.
    runtime: int  # Memory in use whatever the model.
    half_precision_speedup: float = 1.0
    shared_cores: int | None = None
    # Gradients and activations come and go, and leave gaps that a CPU's allocator never gives back.
    slack: float = 1.0
    thread_efficiency: float = 1.0

    @property
    def is_cpu(self) -> bool:
        return self.name in ("cpu", "cpu-cluster")


def this_machine() -> Hardware:
    """Logical devices in one process, which hand tensors over through memory."""
    cores = machine.usable_cores()
    overheads: dict[str, Any] = _ON_TENSORFLOW if chosen() == TENSORFLOW else _ON_NATIVE_KERNELS
    return Hardware(
        "cpu",
        memory=machine.usable_memory(),
        flops=cores * _CORE_FLOPS,
        memory_bandwidth=cores * _CORE_MEMORY_BANDWIDTH,
        bandwidth=_CORE_MEMORY_BANDWIDTH / 2,
        latency=5e-5,
        shared_cores=cores,
        **overheads,
    )


def cpu_cluster(memory: int | None = None, devices_per_process: int = 1) -> Hardware:
    """Processes like this one, joined at 10 Gbit/s."""
    process = this_machine()
    return Hardware(
        "cpu-cluster",
        memory=(memory or process.memory) // devices_per_process,
        flops=process.flops / devices_per_process,
        memory_bandwidth=process.memory_bandwidth / devices_per_process,
        bandwidth=1.25e9 / devices_per_process,
        latency=5e-4,
        runtime=process.runtime // devices_per_process,
        slack=process.slack,
    )


def gpu() -> Hardware:
    return Hardware("gpu", 80 * GIB, 75e12, 1.5e12, 25e9, 1e-5, 2 * GIB, half_precision_speedup=2)


def own_gpus() -> Hardware:
    """With the memory of this machine's smallest, which TensorFlow does not tell."""
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
        sizes = subprocess.run(query, capture_output=True, check=True, timeout=30).stdout.split()
        return dataclasses.replace(gpu(), memory=min(map(int, sizes)) * MIB)
    return gpu()


def tpu() -> Hardware:
    """One core. It multiplies float32 matrices in bfloat16, so as fast."""
    return Hardware("tpu", 16 * GIB, 30e12, 450e9, 35e9, 2e-6, GIB)


def most_logical_devices() -> int:
    return max(machine.usable_cores(), _SPARE_DEVICES)


def described(
    config: Config,
    kind: str | None,
    devices: int | None,
    memory: float | None = None,
    flops: float | None = None,
    bandwidth: float | None = None,
) -> tuple[Hardware, int | None]:
    """What `plan`'s flags ask for, and how many devices; None if one process may choose."""
    if (devices or 1) > MAX_DEVICES:
        raise InputError(f"--devices: a mesh has at most {MAX_DEVICES:,} devices. Use fewer.")
    devices = devices or (config.n_devices if config.mesh_shape else None)
    separate = devices and (memory or max(devices, config.n_devices) > most_logical_devices())
    kinds = {"cpu": this_machine, "cpu-cluster": cpu_cluster, "gpu": gpu, "tpu": tpu}
    hardware = kinds[kind or ("cpu-cluster" if separate else "cpu")]()
    hardware = dataclasses.replace(
        hardware,
        memory=int(memory or hardware.memory),
        flops=flops or hardware.flops,
        bandwidth=bandwidth or hardware.bandwidth,
    )
    return hardware, devices or (None if hardware.shared_cores else 1)
