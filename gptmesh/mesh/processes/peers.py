"""Agreeing with the job's other processes. Until `join`, a process is a job of one.

Every process must make the same calls in the same order.
"""

import contextlib
import json
import math
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from gptmesh.errors import InputError, RunError
from gptmesh.mesh.gpus import count_gpus
from gptmesh.mesh.processes.cluster import ALONE, Cluster, find_cluster

if TYPE_CHECKING:
    from gptmesh.mesh.processes.liveness import Watchdog
    from gptmesh.mesh.processes.server import Server

T = TypeVar("T")

_server: "Server | None" = None
_watchdog: "Watchdog | None" = None


def server() -> "Server | None":
    return _server


def cluster() -> Cluster:
    return _server.cluster if _server else ALONE


def is_chief() -> bool:
    return cluster().is_chief


def can_share(axes: Mapping[str, int], processes: int) -> bool:
    """Whether equal runs of consecutive devices are blocks of the mesh, all of one shape."""
    each, left_over = divmod(math.prod(axes.values()), processes)
    for size in reversed(list(axes.values())):
        if left_over or each % size:
            return not left_over and size % each == 0
        each //= size
    return not left_over


def join(axes: Mapping[str, int]) -> None:
    """Waits for the other processes, if there are any. With no axes, each has its usual devices."""
    global _server, _watchdog
    found = find_cluster()
    if found.size == 1:
        return
    if axes and not can_share(axes, found.size):
        shape = ",".join(f"{axis}:{size}" for axis, size in axes.items())
        raise InputError(
            f'mesh_shape "{shape}" cannot be cut into {found.size} equal blocks, one for each '
            "process. Change one of the two, or add --set mesh_shape=null --set layout=null."
        )
    if _server is None:
        from gptmesh.mesh.processes.server import Server

        # isort: split
        from gptmesh.mesh.processes.liveness import Watchdog

        size = math.prod(axes.values()) if axes else found.size * max(1, count_gpus())
        _server, _watchdog = Server(found, size), Watchdog(found)
        _watchdog.start()
        require_same(
            "devices", {"the number of devices": size, "the use of GPUs": count_gpus() > 0}
        )


@contextlib.contextmanager
def depending_on_others() -> Iterator[None]:
    """Within the block, another process's death ends this one."""
    if _watchdog is None or _watchdog.armed:
        yield
        return
    from gptmesh.mesh.processes.liveness import lost
    from gptmesh.mesh.processes.server import PEER_ERRORS

    _watchdog.armed = True
    try:
        yield
    except PEER_ERRORS:
        raise lost("another process") from None
    finally:
        _watchdog.armed = False


def gather(topic: str, value: T) -> list[T]:
    """Each process's JSON value."""
    if _server is None:
        return [value]
    with depending_on_others():
        messages = [json.loads(x) for x in _server.gather(json.dumps([topic, value]).encode())]
    if len(topics := sorted({topic for topic, _ in messages})) > 1:
        raise RunError(
            f"the processes are out of step ({' and '.join(topics)}). "
            "Start them with the same command and the same version of gptmesh."
        )
    return [value for _, value in messages]


def anyone(condition: bool) -> bool:
    """Whether it holds in any process. This is the cheapest call, fit for every step."""
    with depending_on_others():
        return bool(_server.maximum(int(condition))) if _server else condition


def from_chief(topic: str, make: Callable[[], T]) -> T:
    """Only the chief calls `make`. The others wait for its result."""
    result: Any = make() if is_chief() else None
    return gather(topic, result)[0]


@contextlib.contextmanager
def chief_first() -> Iterator[None]:
    """For a block that makes files if they are not there yet."""
    if not is_chief():
        gather("files", None)
    yield
    if is_chief():
        gather("files", None)


def require_same(topic: str, facts: Mapping[str, Any]) -> None:
    chiefs, *others = gather(topic, dict(facts))
    for index, theirs in enumerate(others, 1):
        for name in chiefs | theirs:
            if chiefs.get(name) != theirs.get(name):
                first, second = (json.dumps(of.get(name))[:80] for of in (chiefs, theirs))
                raise InputError(
                    f"processes 0 and {index} differ in {name}: {first} and {second}. "
                    "Start all with the same config, data and run folder."
                )


def meet() -> None:
    """Waits for all the others, so that none exits while it is still needed."""
    if _server:
        with depending_on_others():
            _server.meet()
