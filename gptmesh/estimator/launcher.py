"""Running one command as several processes on this machine, which end together."""

import contextlib
import ctypes
import functools
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import IO, TypeVar

from gptmesh.errors import InputError
from gptmesh.mesh import gpus
from gptmesh.mesh.machine import cpus_by_core
from gptmesh.mesh.processes.cluster import Cluster

logger = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_INTERRUPTED = {128 + number for number in _STOP_SIGNALS}
_BAD_INPUT = 2
_PR_SET_PDEATHSIG = 1

T = TypeVar("T")


def launch(command: Sequence[str], count: int, restarts: int = 0) -> int:
    """Gives the job's exit status. A job that failed on good input is started again."""
    visible = gpus.visible_gpus()
    if 0 < len(visible) < count:
        raise InputError(
            f"{count} processes cannot share {len(visible)} GPUs. "
            "Start fewer, or add --gpu_ids none to use the processor."
        )
    running: list[subprocess.Popen[bytes]] = []
    with _forwarding_signals(running) as received:
        for attempt in range(restarts + 1):
            if attempt:
                logger.warning("Starting again (%d of %d).", attempt, restarts)
            status = _run_once(command, count, visible, running, received)
            if received and status:
                return 128 + received[0]
            if status in (0, _BAD_INPUT, *_INTERRUPTED):
                return status
    return 1


def equal_share(items: Sequence[T], index: int, count: int) -> Sequence[T]:
    """Equal, since the number of threads changes rounding. Too few items are used in turn."""
    size = max(1, len(items) // count)
    first = index * size % max(1, len(items))
    return items[first : first + size]


def local_clusters(count: int) -> list[Cluster]:
    """Each process's view of a job on this machine, on ports that are free now."""
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for held in sockets:
            held.bind(("127.0.0.1", 0))
        addresses = tuple(f"127.0.0.1:{held.getsockname()[1]}" for held in sockets)
    return [Cluster(addresses, index) for index in range(count)]


def _run_once(
    command: Sequence[str],
    count: int,
    visible: Sequence[str],
    running: list["subprocess.Popen[bytes]"],
    received: Sequence[int],
) -> int:
    running.clear()
    with contextlib.ExitStack() as stack:
        logs = [None, *(stack.enter_context(tempfile.TemporaryFile()) for _ in range(count - 1))]
        for cluster, log in zip(local_clusters(count), logs, strict=True):
            if received:
                return 1
            running.append(stack.enter_context(_start(command, cluster, visible, log)))
            stack.callback(running[-1].kill)
        index = _wait_for_first_failure(running)
        status, log = running[index].returncode, logs[index]
        if status < 0 and not received:
            logger.warning("Process %d was ended by: %s.", index, signal.strsignal(-status))
        if status and log:
            log.seek(0)
            for line in log.read().decode(errors="replace").splitlines():
                logger.info("process %d: %s", index, line)
        return status


def _start(
    command: Sequence[str], cluster: Cluster, visible: Sequence[str], log: IO[bytes] | None
) -> "subprocess.Popen[bytes]":
    environment = os.environ | {"TF_CONFIG": cluster.to_tf_config()}
    if visible:
        environment[gpus.VISIBLE] = ",".join(equal_share(visible, cluster.index, cluster.size))
    cpus = set().union(*equal_share(cpus_by_core(), cluster.index, cluster.size))
    return subprocess.Popen(
        command,
        env=environment,
        stdin=log and subprocess.DEVNULL,
        stdout=log and subprocess.DEVNULL,
        stderr=log,
        start_new_session=True,  # Else Ctrl-C would come twice: from the terminal, and from us.
        preexec_fn=functools.partial(_bind_child, cpus) if sys.platform == "linux" else None,
    )


def _bind_child(cpus: set[int]) -> None:
    """To its cores, and to the launcher's life."""
    os.sched_setaffinity(0, cpus)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _wait_for_first_failure(processes: Sequence["subprocess.Popen[bytes]"]) -> int:
    """The index of the process that tells how the job went: the chief's, if none failed."""
    while True:
        statuses = [process.poll() for process in processes]
        # A killed process is the cause of any other failure. An interrupted one has saved.
        failed = [(s > 0, i) for i, s in enumerate(statuses) if s and s not in _INTERRUPTED]
        if failed or statuses[0] is not None:
            return min(failed)[1] if failed else 0
        time.sleep(0.05)


@contextlib.contextmanager
def _forwarding_signals(processes: Sequence["subprocess.Popen[bytes]"]) -> Iterator[list[int]]:
    received: list[int] = []

    def forward(number: int, _: object) -> None:
        received.append(number)
        for process in processes:
            process.send_signal(number)

    earlier = {number: signal.signal(number, forward) for number in _STOP_SIGNALS}
    try:
        yield received
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
