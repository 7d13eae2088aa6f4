"""Admitting a job's own connections to its ports, one by one.

The firewall leaves a new connection unanswered. The process that opened it notices, and asks the
peer to admit it, in a datagram that is signed with the job's key. When TCP tries again, a second
later, it gets through. While a connection is open, nobody else can have its addresses and ports.

A request carries a ticket, the peer's own reading of its clock, and counts for a second from then.
So a request cannot be replayed, and an entry ends soon after its connection is made.
"""

import collections
import contextlib
import errno
import hmac
import itertools
import json
import secrets
import select
import socket
import threading
import time
from collections.abc import Sequence
from typing import Any

from gptmesh.cluster.connections import address_of, resolve, unanswered_connections
from gptmesh.cluster.firewall import Port
from gptmesh.cluster.job_key import ADVICE, KEY_FILE, job_key, new_key
from gptmesh.cluster.members import ALLOW_VARIABLE, Cluster
from gptmesh.cluster.socket_filter import MAX_CONNECTIONS, Address, Connection
from gptmesh.errors import InputError

TICKET_SECONDS = 1.0
_POLL_SECONDS = 0.1
_SIGNATURE_BYTES = 32

Endpoint = tuple[Address, int]


class Admission:
    def __init__(self, cluster: Cluster, port: Port, patience: float) -> None:
        """`patience` is how long the hosts' names may take to appear."""
        self._cluster, self._port, self._key = cluster, port, _key_for(port)
        self._name = secrets.token_hex(16)  # Nothing that was meant for an earlier process counts.
        hosts = {host: resolve(host, patience) for host in set(cluster.hosts)}
        self._ranks = {
            (address, number): rank
            for rank, (host, number) in enumerate(zip(cluster.hosts, cluster.ports, strict=True))
            for address in hosts[host]
        }
        self._absent = {
            rank
            for (address, _), rank in self._ranks.items()
            if rank != cluster.index and not any(address in x for x in port.trusted)
        }
        self._with_other_key: set[int] = set()
        self._tickets: dict[Endpoint, Any] = {}
        self._admitted: dict[Connection, float] = {}  # Until when.
        self._attached: list[Connection] = []
        self._socket = _bound(port)

    def start(self) -> None:
        threading.Thread(target=self._serve, daemon=True).start()

    def absent(self) -> list[int]:
        """The ranks that have not yet shown the job's key, and are not trusted without."""
        for rank in sorted(self._with_other_key & self._absent):
            raise InputError(
                f"process {rank} ({self._cluster.addresses[rank]}) has another key, so nothing "
                f"shows that it is yours. {ADVICE}, or copy {KEY_FILE} to every machine. If you "
                f"trust all users of those machines, list their addresses in {ALLOW_VARIABLE}."
            )
        return sorted(self._absent)

    def _serve(self) -> None:
        next_poll = 0.0
        while True:
            with contextlib.suppress(OSError):  # A link may be down. The next turn tries again.
                if time.monotonic() >= next_poll:
                    next_poll = time.monotonic() + _POLL_SECONDS
                    self._ask_for_own_connections()
                self._attach()
                poll = select.poll()  # `select.select` fails on descriptors past 1,023.
                poll.register(self._socket, select.POLLIN)
                if poll.poll(1000 * max(0, next_poll - time.monotonic())):
                    self._receive()

    def _ask_for_own_connections(self) -> None:
        wanted: dict[Endpoint, list[Any]] = collections.defaultdict(list)
        wanted |= {peer: [] for peer, rank in self._ranks.items() if rank in self._absent}
        for source, destination, source_port, port in unanswered_connections():
            is_own_host = destination.is_loopback and port in self._cluster.ports
            if (destination, port) in self._ranks or is_own_host:
                wanted[destination, port].append([str(source), source_port])
        for peer, sources in wanted.items():
            self._ask(peer, sources)

    def _ask(self, peer: Endpoint, sources: Sequence[Any] = ()) -> None:
        request = {"asker": self._name, "peer": [str(peer[0]), peer[1]], "sources": sources}
        is_mapped = peer[0].version == 4 and self._socket.family == socket.AF_INET6
        target = f"::ffff:{peer[0]}" if is_mapped else str(peer[0]), peer[1]
        self._send(request | {"ticket": self._tickets.get(peer)}, target)

    def _send(self, message: dict[str, Any], target: Any) -> None:
        content = json.dumps(message).encode()
        with contextlib.suppress(OSError):  # The other peers may still be within reach.
            self._socket.sendto(self._signature(content) + content, target)

    def _signature(self, content: bytes) -> bytes:
        return hmac.digest(self._key, content, "sha256")

    def _receive(self) -> None:
        datagram, sender = self._socket.recvfrom(1 << 16)
        signature, content = datagram[:_SIGNATURE_BYTES], datagram[_SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, self._signature(content)):
            self._note_other_key((address_of(sender[0]), sender[1]))
            return
        message = json.loads(content)
        peer = address_of(message["peer"][0]), message["peer"][1]
        if "sources" in message:
            self._admit(peer, message["sources"], message["ticket"])
            reply = {"asker": message["asker"], "peer": message["peer"]}
            ticket = self._name, time.monotonic()
            self._send(reply | {"rank": self._cluster.index, "ticket": ticket}, sender)
        elif message["asker"] == self._name:
            self._tickets[peer] = message["ticket"]
            self._absent = self._absent - {message["rank"]}  # A new set: another thread reads it.

    def _note_other_key(self, sender: Endpoint) -> None:
        if (rank := self._ranks.get(sender)) in self._absent - self._with_other_key:
            self._ask(sender)  # So that it finds out too.
            self._with_other_key = self._with_other_key | {rank}

    def _admit(self, own: Endpoint, sources: Sequence[Any], ticket: Any) -> None:
        if ticket and ticket[0] == self._name:
            for source, source_port in sources:
                connection = Connection(address_of(source), own[0], source_port, own[1])
                self._admitted[connection] = ticket[1] + TICKET_SECONDS

    def _attach(self) -> None:
        """Those past the limit wait for one of TCP's later tries."""
        now = time.monotonic()
        self._admitted = {x: until for x, until in self._admitted.items() if until > now}
        if (wanted := list(itertools.islice(self._admitted, MAX_CONNECTIONS))) != self._attached:
            self._port.admit(wanted)
            self._attached = wanted


def _key_for(port: Port) -> bytes:
    try:
        return job_key()
    except InputError:
        if not port.trusted:
            raise
        return new_key().encode()  # Enough for peers that are trusted without one.


def _bound(port: Port) -> socket.socket:
    has_both = socket.has_dualstack_ipv6()
    own = socket.socket(socket.AF_INET6 if has_both else socket.AF_INET, socket.SOCK_DGRAM)
    try:
        if has_both:
            own.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        own.bind(("", port.number))
    except OSError as error:
        own.close()
        raise port.in_use() if error.errno in (errno.EADDRINUSE, errno.EACCES) else error from None
    own.setblocking(False)
    return own
