"""How long a collective takes, on fast links inside a node and slow ones between nodes."""

import math
from collections.abc import Mapping

from gptmesh.plan.cost import Transfer
from gptmesh.plan.hardware import Hardware


def transfer_seconds(transfer: Transfer, mesh: Mapping[str, int], hardware: Hardware) -> float:
    """Both kinds of link work at once, so the slower one sets the time."""
    if not transfer.axes:
        return transfer.sent / (hardware.host_bandwidth or hardware.bandwidth)
    members = math.prod(mesh[axis] for axis in transfer.axes)
    near = _members_in_a_node(transfer.axes, mesh, hardware.devices_per_node or 0)
    if near == members:
        inside, between = 1.0, 0.0
    elif transfer.all_to_all:
        inside, between = (near - 1) / (members - 1), (members - near) / (members - 1)
    else:  # A ring leaves each node once, over the network links of all its members there.
        inside, between = float(near > 1), 1 / near
    network = hardware.network_bandwidth or hardware.bandwidth
    per_byte = max(inside / hardware.bandwidth, between / network)
    return transfer.sent * per_byte + transfer.hops * hardware.latency


def _members_in_a_node(axes: frozenset[str], mesh: Mapping[str, int], per_node: int) -> int:
    """A node holds consecutive devices, and the last axis runs fastest. With 0, it holds all."""
    members, room = 1, per_node
    for axis, size in reversed(list(mesh.items())):
        inside = math.gcd(size, room)
        members *= inside if axis in axes else 1
        room = room // size if inside == size else 1
    return members
