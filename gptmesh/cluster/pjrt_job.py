"""Joining the runtimes of a job's processes, for the `xla` engine. It uses JAX's private API.

The runtimes find one another through a key-value store in the chief, JAX's coordination service.
`jax.distributed.initialize` would open that to anyone, and abort a process whose connection to it
ends. Here its port is guarded like TensorFlow's, and only our watchdog ends a process.
"""

import contextlib
import ctypes
import functools
import ipaddress
import os
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from jax._src import distributed, xla_bridge
from jax._src.lib import _jax

from gptmesh.cluster import firewall
from gptmesh.cluster.admission import Endpoint
from gptmesh.cluster.firewall import Address, Port
from gptmesh.cluster.job import Job
from gptmesh.cluster.liveness import JOIN_SECONDS, Disconnected
from gptmesh.errors import InputError
from gptmesh.pjrt.collectives import Group
from gptmesh.pjrt.devices import Devices, Executable
from gptmesh.pjrt.linking import groups_in
from gptmesh.pjrt.module import Module
from gptmesh.runtime import quietly

_NEVER = 10**8  # Seconds.
_LONGEST_FOLDER = 70  # A Unix socket's path has at most about 100 bytes.


@functools.cache
def join_runtimes(job: Job, platform: str) -> Sequence[int]:
    """Gives JAX's number for each process, which on a TPU is not ours to choose."""
    assert job.server is not None
    state = distributed.global_state
    started = job.gather("JAX's state", xla_bridge.backends_are_initialized() or bool(state.client))
    if any(started):
        raise InputError(
            f"process {started.index(True)} has used JAX already, so its devices cannot join the "
            "job. Use JAX only after gptmesh has started to train, or has loaded a model."
        )
    own = job.server.admission.own_address()
    with job.depending_on_others(), quietly():
        [store] = _announce(job, _start_store(job, own) if job.is_chief else None)
        client = _connect(store, job.rank)
        if platform == "cpu":
            _use_gloo(job, client, own)
        else:
            jax.config.update("jax_cpu_collectives_implementation", None)  # It would open a port.
            magic = job.from_chief("NCCL's magic", lambda: os.environ["NCCL_SOCKET_MAGIC"])
            os.environ["NCCL_SOCKET_MAGIC"] = magic
        state.client, state.process_id, state.num_processes = client, job.rank, job.size
        try:
            rank = jax.process_index(platform)
        finally:
            state.client = None  # Or JAX would wait at exit for all the others, dead or alive.
    return job.gather("JAX's ranks", rank)


def _start_store(job: Job, own: Address) -> Port:
    with socket.socket(socket.AF_INET if own.version == 4 else socket.AF_INET6) as probe:
        probe.bind((str(own), 0))
        port = _port(own, probe.getsockname()[1])
    limits = {"heartbeat_timeout": _NEVER, "cluster_register_timeout": JOIN_SECONDS}
    with firewall.guarding(port) if _has_filters(job) else contextlib.nullcontext():
        _keep(_jax.get_distributed_runtime_service(port.address, job.size, **limits))
    return port


def _connect(store: Endpoint, rank: int) -> Any:
    """JAX's client talks through a relay, which never lets it see the connection end."""
    try:
        far = socket.create_connection((str(store[0]), store[1]))
    except OSError as error:
        raise Disconnected(f"{_port(*store).address}: {error.strerror}") from None
    far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    far.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    above = None if len(tempfile.gettempdir()) < _LONGEST_FOLDER else "/tmp"
    with tempfile.TemporaryDirectory(dir=above) as folder, socket.socket(socket.AF_UNIX) as relay:
        relay.bind(path := os.path.join(folder, "jax"))
        relay.listen()
        threading.Thread(target=_relay, args=[relay, far], daemon=True).start()
        client = _jax.get_distributed_runtime_client(
            f"unix:{path}", rank, init_timeout=JOIN_SECONDS, heartbeat_timeout=_NEVER
        )
        _keep(client)
        client.connect()
    return client


def _relay(listener: socket.socket, far: socket.socket) -> None:
    def copy(source: socket.socket, target: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)

    near, _ = listener.accept()
    _keep(near)
    threading.Thread(target=copy, args=[far, near], daemon=True).start()
    copy(near, far)


def _use_gloo(job: Job, client: Any, own: Address) -> None:
    """By itself, Gloo would listen wherever the host's name leads, and admit anyone."""
    before = firewall.own_listening_ports()
    gloo = _jax.make_gloo_tcp_collectives(client, hostname=str(own))
    port = None
    if _has_filters(job):
        [number] = firewall.own_listening_ports() - before
        firewall.guard_afterwards(port := _port(own, number))
    _announce(job, port)
    factory = functools.partial(xla_bridge.make_cpu_client, gloo)
    xla_bridge.register_backend_factory("cpu", factory, fail_quietly=False)


def _port(address: Address, number: int) -> Port:
    host = address if address.version == 4 else f"[{address}]"
    return Port(f"{host}:{number}", firewall.trusted_networks(), only_at=address)


def _has_filters(job: Job) -> bool:
    """If not, the job has already warned that the user's firewall must guard it."""
    return bool(job.server and job.server.port.decoys)


def _announce(job: Job, own: Port | None) -> list[Endpoint]:
    """Has the job's own connections admitted to each process's new port, and gives them all."""
    assert job.server is not None
    found = job.gather("a port", own and (str(own.only_at), own.number))
    rank_of = {(ipaddress.ip_address(x[0]), x[1]): rank for rank, x in enumerate(found) if x}
    job.server.admission.cover(own, rank_of)
    return list(rank_of)


def _keep(value: object) -> None:
    """Past Python's exit too, when destroying it would wait for other processes, or abort."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


class JobDevices(Devices):
    """The devices of several processes."""

    def __init__(self, devices: Sequence[Any], shape: Sequence[int], job: Job) -> None:
        super().__init__(devices, shape)
        self._connected: set[Group] = set()
        self._job = job

    def compile(self, module: Module, options: Mapping[str, Any] | None = None) -> Executable:
        # Shared autotuning would wait for processes that have found the program in their cache.
        alone = {"xla_gpu_shard_autotuning": False} if self.platform == "gpu" else {}
        compiled = super().compile(module, {**alone, **(options or {})})
        # Gloo and NCCL would give up on a process that takes much longer to compile.
        self._job.gather("a compiled step", None)
        # Gloo connects a group at its first collective, and waits only 30 seconds for its members.
        # In a step they may come later, as a pipeline's stages do.
        if self.platform == "cpu" and (groups := groups_in(module) - self._connected):
            with _communicating(self._job, self.platform):
                self.connect(sorted(groups))
            self._connected |= groups
        return _JobExecutable(compiled, self._job, self.platform)


class _JobExecutable(Executable):
    def __init__(self, own: Executable, job: Job, platform: str) -> None:
        super().__init__(own.compiled)
        self._job, self._platform = job, platform

    def __call__(self, *arguments: Any) -> list[jax.Array]:
        """It waits for the results, so that a broken connection is met here."""
        with _communicating(self._job, self._platform):
            return list(jax.block_until_ready(super().__call__(*arguments)))


@contextlib.contextmanager
def _communicating(job: Job, platform: str) -> Iterator[None]:
    hiding = _without_stdout if platform == "cpu" else contextlib.nullcontext
    with job.depending_on_others(), hiding():
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if not any(library in str(error) for library in ("Gloo", "NCCL")):
                raise
            _keep(xla_bridge.get_backend())  # Its other devices may wait for the failed one.
            raise Disconnected(str(error).splitlines()[0]) from None


@contextlib.contextmanager
def _without_stdout() -> Iterator[None]:
    """Gloo prints a line there for each group that it connects."""
    with contextlib.suppress(OSError):  # A closed pipe or a full disk must not end the work.
        sys.stdout.flush()
    with open(os.dup(1), "wb") as real, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(real.fileno(), 1)
