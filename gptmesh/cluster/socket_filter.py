"""The classic BPF program by which Linux gives each new connection to the server or its decoy."""

import ctypes
import ipaddress
import socket
import struct
from collections.abc import Collection, Sequence
from typing import NamedTuple

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
Network = ipaddress.IPv4Network | ipaddress.IPv6Network
Instruction = tuple[int, int, int, int]  # Operation, jump if true, jump if false, operand.

MAX_CONNECTIONS = 96  # At a time. Older kernels give a program 20 KB.

_SO_ATTACH_REUSEPORT_CBPF = 51
_LOAD_WORD, _LOAD_BYTE, _LOAD_STORED, _STORE = 0x20, 0x30, 0x60, 0x02
_AND, _JUMP, _JUMP_IF_EQUAL, _RETURN = 0x54, 0x05, 0x15, 0x06
_IP_HEADER = 2**32 - 0x100000  # SKF_NET_OFF: loads from here on read the packet's IP header.
_ALL_BITS = 2**32 - 1
# The program returns a socket's index, and sockets are numbered as they begin to listen.
_TO_DECOY, _TO_SERVER = (_RETURN, 0, 0, 0), (_RETURN, 0, 0, 1)


class _Header(NamedTuple):
    """In an IP header without options, both addresses and both TCP ports are consecutive."""

    source_offset: int
    n_words: int
    plain: tuple[int, int]  # The offset and the value of the byte that shows no options.


_HEADERS = {4: _Header(12, 3, (0, 0x45)), 6: _Header(8, 9, (6, socket.IPPROTO_TCP))}


class Connection(NamedTuple):
    source: Address
    destination: Address
    source_port: int
    destination_port: int


def program_for(
    networks: Collection[Network], connections: Collection[Connection] = ()
) -> list[Instruction]:
    """Chooses the server for a source in one of the networks, and for these very connections."""
    version_4, version_6 = (_checks(version, networks, connections) for version in _HEADERS)
    return [
        (_LOAD_BYTE, 0, 0, _IP_HEADER),
        (_AND, 0, 0, 0xF0),  # The upper four bits are the IP version.
        (_JUMP_IF_EQUAL, 1, 0, 0x40),
        (_JUMP, 0, 0, len(version_4)),
        *version_4,
        *version_6,
    ]


def attach(decoy: socket.socket, program: Sequence[Instruction]) -> None:
    """Replaces the program of all the sockets that share the decoy's port."""
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *x) for x in program))
    described = struct.pack("HP", len(program), ctypes.addressof(code))
    decoy.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, described)


def _checks(
    version: int, networks: Collection[Network], connections: Collection[Connection]
) -> list[Instruction]:
    header, program = _HEADERS[version], []
    for word in range(header.n_words):  # Once, since a load from the packet takes much room.
        offset = _IP_HEADER + header.source_offset + 4 * word
        program += [(_LOAD_WORD, 0, 0, offset), (_STORE, 0, 0, word)]
    for network in (x for x in networks if x.version == version):
        program += _admit_if_equal(network.network_address.packed, network.netmask.packed)
    # Refuse packets with IP options, whose bytes would be read as the ports.
    offset, plain = header.plain
    program += [(_LOAD_BYTE, 0, 0, _IP_HEADER + offset), (_JUMP_IF_EQUAL, 1, 0, plain), _TO_DECOY]
    for source, destination, *ports in (x for x in connections if x.source.version == version):
        wanted = source.packed + destination.packed + struct.pack(">HH", *ports)
        program += _admit_if_equal(wanted, b"\xff" * len(wanted))
    return [*program, _TO_DECOY]


def _admit_if_equal(wanted: bytes, mask: bytes) -> list[Instruction]:
    """Compares the stored words from the first on, and falls through if any differs."""
    words, masks = (struct.unpack(f">{len(x) // 4}I", x) for x in (wanted, mask))
    program = [_TO_SERVER]
    for index in reversed(range(len(words))):
        program[:0] = [
            (_LOAD_STORED, 0, 0, index),
            *[(_AND, 0, 0, masks[index])] * (masks[index] != _ALL_BITS),
            (_JUMP_IF_EQUAL, 0, len(program), words[index]),
        ]
    return program
