"""This process's outgoing connections, whichever library opens them."""

import contextlib
import ctypes
import functools
import ipaddress
import os
import socket
import sys
import time
from typing import Any

import psutil

from gptmesh.cluster.socket_filter import Address, Connection
from gptmesh.errors import RunError

_TCP_INFO, _SYN_SENT = 11, 2
_PROBE_SECONDS = 1.0
_probing: set[int] = set()  # Descriptors that only ask whether a port is closed.


def address_of(text: str) -> Address:
    address = ipaddress.ip_address(text.partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address


def resolve(host: str, patience: float) -> set[Address]:
    deadline = time.monotonic() + patience
    while True:
        try:
            answers = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
            return {address_of(str(address[0])) for *_, address in answers}
        except socket.gaierror as error:  # A container's name may appear only once it has started.
            if time.monotonic() > deadline:
                raise RunError(
                    f"{host}: this host of the job has no address ({error.strerror}). "
                    "Check its name."
                ) from None
            time.sleep(1)


def unanswered_connections() -> list[Connection]:
    """Those whose SYN has had no reply yet."""
    if sys.platform != "linux":
        return []
    # psutil reads the whole machine's connections, which takes too long to do all the time.
    waiting = set(filter(_is_unanswered, map(int, os.listdir("/proc/self/fd")))) - _probing
    return [
        Connection(address_of(x.laddr.ip), address_of(x.raddr.ip), x.laddr.port, x.raddr.port)
        for x in (psutil.Process().net_connections("tcp") if waiting else ())
        if x.fd in waiting and x.status == psutil.CONN_SYN_SENT
    ]


def _is_unanswered(descriptor: int) -> bool:
    """Not through a `socket` object, which may change the flags of another library's socket."""
    state, size = ctypes.c_uint8(), ctypes.c_uint32(1)
    option = socket.IPPROTO_TCP, _TCP_INFO, ctypes.byref(state), ctypes.byref(size)
    return not _libc().getsockopt(descriptor, *option) and state.value == _SYN_SENT


@functools.cache
def _libc() -> Any:
    return ctypes.PyDLL(None)  # It keeps the GIL, which a busy main thread is slow to give back.


def is_closed(address: str) -> bool:
    """Whether the host says that nothing listens there. A guarded port says nothing."""
    host, _, port = address.rpartition(":")
    with contextlib.suppress(OSError):
        targets = socket.getaddrinfo(host.strip("[]"), int(port), type=socket.SOCK_STREAM)
        return {_refuses(family, target) for family, *_, target in targets} - {None} == {True}
    return False


def _refuses(family: int, target: Any) -> bool | None:
    """None if there is no way to that address."""
    with socket.socket(family) as probe:
        _probing.add(probe.fileno())
        try:
            probe.settimeout(_PROBE_SECONDS)
            probe.connect(target)
        except (ConnectionRefusedError, TimeoutError) as error:
            return isinstance(error, ConnectionRefusedError)
        except OSError:
            return None
        finally:
            _probing.discard(probe.fileno())
    return False
