"""The devices that a plan is for. Their speeds are assumed or given, never timed here."""

import dataclasses
from typing import Any

from gptmesh.cluster import machine
from gptmesh.cluster.engine import on_xla
from gptmesh.cluster.gpus import gpu_memory
from gptmesh.cluster.pjrt_client import GPU_MEMORY_SHARE
from gptmesh.config import Config
from gptmesh.config.layout import MAX_DEVICES
from gptmesh.errors import InputError, setting
from gptmesh.kernels.library import TENSORFLOW, chosen
from gptmesh.mesh.precision import fastest_on_processor
from gptmesh.plan import accelerators

MIB, GIB = 2**20, 2**30
_CORE_FLOPS = 60e9
_CORE_MEMORY_BANDWIDTH = 10e9
_CORE_SEND_RATE = 1e9
_INT16_SPEEDUP = 1.3
# The runtime's size and the fragmentation factor, `slack`, are fitted to measured peak memory: see
# benchmarks/planning.py. Without native kernels, the runtime includes XLA's compiler, and threads
# that share an operation wait for one another at its end.
_ON_NATIVE_KERNELS = {"runtime": 730 * MIB, "slack": 1.2}
_ON_TENSORFLOW = {"runtime": 970 * MIB, "slack": 1.4, "thread_efficiency": 0.9}


@dataclasses.dataclass(frozen=True)
class Hardware:
    """One device or, where `shared_cores` is set, the process that all the devices are in."""

    name: str
    memory: int
    flops: float  # Sustained in float32 matmuls.
    memory_bandwidth: float
    bandwidth: float  # Bytes that it sends a second, inside its node if there are nodes.
    latency: float  # Seconds that each message takes besides.
    runtime: int  # Memory in use whatever the model.
    half_precision_speedup: float = 1.0
    shared_cores: int | None = None
    # Fragmentation: a CPU's allocator never returns the gaps between freed tensors.
    slack: float = 1.0
    thread_efficiency: float = 1.0
    devices_per_node: int | None = None  # If None, all links are alike.
    network_bandwidth: float | None = None  # Its share of its node's links to the other nodes.
    send_rate: float | None = None  # On a CPU: bytes sent for each second taken from arithmetic.
    # The published FLOP/s, if there are any.
    peak_flops: float | None = None
    peak_half_flops: float | None = None
    on_xla: bool = True  # A processor may run either engine.
    processes: int = 1  # Of a running job, each of which must drive a block of the mesh.

    @property
    def is_cpu(self) -> bool:
        return self.name in ("cpu", "cpu-cluster")

    @property
    def is_gpu(self) -> bool:
        return not self.is_cpu and self.name != "tpu"

    @property
    def usable_memory(self) -> float:
        return self.memory * (GPU_MEMORY_SHARE if self.is_gpu else 1)

    def sustained(self, precision: str) -> float:
        half = self.half_precision_speedup
        speedups = {"bfloat16": half, "float16": half, "int16": _INT16_SPEEDUP}
        return self.flops * speedups.get(precision, 1)

    def peak(self, precision: str) -> float:
        published = self.peak_flops if precision == "float32" else self.peak_half_flops
        return published or self.sustained(precision)


def with_precision_for(hardware: Hardware, config: Config) -> Config:
    """Settles `auto`, for which a processor is taken to be like this one."""
    if config.precision == "auto":
        kernels = TENSORFLOW if hardware.on_xla else chosen()
        fastest = fastest_on_processor(kernels) if hardware.is_cpu else "bfloat16"
        return config.replace(precision=fastest)
    if config.precision == "int16" and not hardware.is_cpu:
        raise InputError(
            f'{config.source}: "precision" int16 is for processors, and this plan is for '
            f"--hardware {hardware.name}. Add {setting('precision', 'auto')}."
        )
    return config


def this_machine() -> Hardware:
    """Logical devices in one process, which hand tensors over through memory."""
    cores, xla = machine.usable_cores(), on_xla()
    is_native = not xla and chosen() != TENSORFLOW
    overheads: dict[str, Any] = _ON_NATIVE_KERNELS if is_native else _ON_TENSORFLOW
    return Hardware(
        "cpu",
        memory=machine.usable_memory(),
        flops=cores * _CORE_FLOPS,
        memory_bandwidth=cores * _CORE_MEMORY_BANDWIDTH,
        bandwidth=_CORE_MEMORY_BANDWIDTH / 2,
        latency=5e-5,
        shared_cores=cores,
        on_xla=xla,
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
        send_rate=machine.usable_cores() * _CORE_SEND_RATE / devices_per_process,
        on_xla=process.on_xla,
    )


def gpu() -> Hardware:
    return Hardware("gpu", 80 * GIB, 75e12, 1.5e12, 25e9, 1e-5, 0, half_precision_speedup=2)


def own_gpus() -> Hardware:
    """A GPU with the memory of this machine's smallest one, as nvidia-smi reports it."""
    return dataclasses.replace(gpu(), memory=gpu_memory() or gpu().memory)


def tpu() -> Hardware:
    """One core. It multiplies float32 matrices in six passes of bfloat16."""
    return Hardware("tpu", 16 * GIB, 5e12, 450e9, 35e9, 2e-6, GIB, half_precision_speedup=6)


def named(name: str) -> Hardware:
    """An accelerator, at the share of its published speeds that it is assumed to sustain."""
    published = accelerators.PUBLISHED[name]
    return dataclasses.replace(
        gpu(),
        name=name,
        memory=published.gibibytes * GIB,
        flops=published.flops * accelerators.SUSTAINED_FLOPS,
        half_precision_speedup=published.half_flops / published.flops,
        memory_bandwidth=published.memory_bandwidth * accelerators.SUSTAINED_BANDWIDTH,
        bandwidth=published.nvlink * accelerators.SUSTAINED_BANDWIDTH,
        network_bandwidth=published.network * accelerators.SUSTAINED_BANDWIDTH,
        devices_per_node=accelerators.DEVICES_PER_NODE,
        peak_flops=published.flops,
        peak_half_flops=published.half_flops,
    )


def described(
    config: Config,
    kind: str | None,
    devices: int | None,
    memory: float | None = None,
    flops: float | None = None,
    bandwidth: float | None = None,
    *,
    nodes: int | None = None,
    half_flops: float | None = None,
    memory_bandwidth: float | None = None,
    network_bandwidth: float | None = None,
) -> tuple[Hardware, int | None]:
    """What `plan`'s flags ask for, and how many devices; None if one process may choose."""
    if nodes and not devices and kind in accelerators.PUBLISHED:
        devices = nodes * accelerators.DEVICES_PER_NODE
    devices = devices or (config.n_devices if config.mesh_shape else nodes)
    if (devices or 1) > MAX_DEVICES:
        raise InputError(f"--devices: a mesh has at most {MAX_DEVICES:,} devices. Use fewer.")
    most = machine.most_logical_devices()
    separate = devices and (memory or max(devices, config.n_devices) > most)
    kinds = {"cpu": this_machine, "cpu-cluster": cpu_cluster, "gpu": gpu, "tpu": tpu}
    kind = kind or ("cpu-cluster" if separate or nodes else "cpu")
    hardware = kinds[kind]() if kind in kinds else named(kind)
    if nodes and devices:
        hardware = _in_nodes(hardware, devices, nodes)
    hardware = _with_links(hardware, bandwidth, network_bandwidth)
    if hardware.peak_half_flops:  # Its 16-bit rate does not follow from its float32 one.
        half_flops = half_flops or hardware.sustained("bfloat16")
    flops, speedup = flops or hardware.flops, hardware.half_precision_speedup
    hardware = dataclasses.replace(
        hardware,
        memory=int(memory or hardware.memory),
        flops=flops,
        half_precision_speedup=half_flops / flops if half_flops else speedup,
        memory_bandwidth=memory_bandwidth or hardware.memory_bandwidth,
    )
    return hardware, devices or (None if hardware.shared_cores else 1)


def _in_nodes(hardware: Hardware, devices: int, nodes: int) -> Hardware:
    if hardware.shared_cores:
        raise InputError("--nodes: --hardware cpu is one process. Use --hardware cpu-cluster.")
    per_node, left_over = divmod(devices, nodes)
    if left_over:
        raise InputError(
            f"--nodes: {nodes} nodes cannot hold equal shares of {devices} devices. "
            f"Give --devices a multiple of {nodes}."
        )
    network = hardware.network_bandwidth or hardware.bandwidth
    if hardware.is_cpu:  # A node is a machine like this one, which its processes share.
        share = cpu_cluster(devices_per_process=per_node)
        assert share.send_rate is not None
        network = share.bandwidth
        hardware = dataclasses.replace(share, runtime=hardware.runtime, bandwidth=share.send_rate)
    return dataclasses.replace(hardware, devices_per_node=per_node, network_bandwidth=network)


def _with_links(hardware: Hardware, inside: float | None, between: float | None) -> Hardware:
    """`inside` is a device's speed in its node, and `between` a whole node's to the others."""
    per_node = hardware.devices_per_node
    if per_node is None:
        if between:
            raise InputError("--network-bandwidth is the speed between nodes. Add --nodes N.")
        return dataclasses.replace(hardware, bandwidth=inside or hardware.bandwidth)
    if per_node == 1 and not between:  # The only links are those between nodes.
        inside, between = None, inside
    return dataclasses.replace(
        hardware,
        bandwidth=inside or hardware.bandwidth,
        network_bandwidth=between / per_node if between else hardware.network_bandwidth,
        # Inside a machine there is no wire, so processes send as fast as their processors can.
        send_rate=inside if inside and hardware.is_cpu else hardware.send_rate,
    )
