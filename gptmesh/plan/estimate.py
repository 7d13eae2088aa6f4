"""The memory, traffic and time of one training step under one layout."""

import dataclasses
import functools
import math
from collections.abc import Mapping

from gptmesh.config import Config
from gptmesh.errors import InputError
from gptmesh.mesh.native import refuse_offload
from gptmesh.model.decoder import decoder_of
from gptmesh.model.weights import without_adapters
from gptmesh.objectives import needs_second_model, objective_of, placed_beside
from gptmesh.plan.cost import FLOAT, Phase, Slices, Transfer, Work
from gptmesh.plan.hardware import Hardware
from gptmesh.plan.layer_costs import blocks_cost, ends_cost, loss_cost, reference_cost
from gptmesh.plan.state import Inventory

# A choice leaves this much of the memory for the estimate's error and for other programs.
HEADROOM = 0.15


@dataclasses.dataclass(frozen=True)
class Estimate:
    """Sizes are bytes on one device."""

    config: Config
    hardware: Hardware
    weights: int
    slots: int
    gradients: int
    activations: int
    peak: int  # Includes the runtime. If devices share a process, it is the whole process's.
    work: Work  # All of a step's.
    phases: Mapping[Phase, Work]  # The arithmetic that traffic can overlap.

    @property
    def fits(self) -> bool:
        return self.peak <= self.hardware.usable_memory

    @property
    def fits_with_headroom(self) -> bool:
        return self.peak <= self.hardware.usable_memory * (1 - HEADROOM)

    @property
    def compute_seconds(self) -> float:
        return self._computing(self.work)

    @property
    def traffic_seconds(self) -> float:
        """How long the links are busy, whether or not the device waits for them."""
        return self._sending(self.work)

    @property
    def hidden_seconds(self) -> float:
        """The part of `traffic_seconds` that the step does not wait for."""
        if self.hardware.shared_cores or self.config.shards("batch") == 1:
            return 0.0
        hidden, send_rate = 0.0, self.hardware.send_rate
        for phase, arithmetic in self.phases.items():
            traffic = Work(transfers=tuple(x for x in self.work.transfers if x.overlaps == phase))
            on_wire = self._sending(traffic) - (traffic.sent / send_rate if send_rate else 0)
            hidden += min(self._computing(arithmetic), max(0, on_wire))
        return hidden

    @functools.cached_property
    def seconds(self) -> float:
        return self.compute_seconds + self.traffic_seconds - self.hidden_seconds

    def _computing(self, work: Work) -> float:
        hardware, devices = self.hardware, self.config.n_devices
        seconds = work.flops / hardware.sustained(self.config.precision)
        seconds += work.streamed / hardware.memory_bandwidth
        if hardware.shared_cores is None:
            return seconds
        threads = max(1, hardware.shared_cores // devices)
        busy_cores = min(hardware.shared_cores, threads * devices)
        efficiency = hardware.thread_efficiency if threads > 1 else 1
        return seconds * devices * hardware.shared_cores / busy_cores / efficiency

    def _sending(self, work: Work) -> float:
        mesh = self.config.mesh_axes
        return sum(transfer_seconds(transfer, mesh, self.hardware) for transfer in work.transfers)


def transfer_seconds(transfer: Transfer, mesh: Mapping[str, int], hardware: Hardware) -> float:
    """Links inside a node and between nodes work at once, so the slower kind sets the time."""
    if not transfer.axes:
        return transfer.sent / hardware.bandwidth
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


class Planner:
    """Estimates one model, under configs that differ only in how they are laid out."""

    def __init__(self, config: Config, hardware: Hardware) -> None:
        if not hardware.is_cpu:
            refuse_offload(config)
        self.hardware = hardware
        self._decoder, self._objective = decoder_of(config), objective_of(config)
        sources = config.sources
        self._inventory = Inventory(config, sources.start_fits_bfloat16)
        self._second = (sources.teacher or config) if needs_second_model(config) else None
        if self._second:
            fits = sources.teacher_fits_bfloat16 if config.teacher else sources.start_fits_bfloat16
            second = placed_beside(self._second, config.replace(mesh_shape=None, layout=None))
            self._second_inventory = Inventory(second, fits, is_second=True)

    def can_lay_out(self, config: Config) -> bool:
        """The layout splits a teacher too, whose sizes it may not divide."""
        try:
            return not self._second or bool(placed_beside(self._second, config))
        except InputError:
            return False

    def estimate(self, config: Config) -> Estimate:
        hardware, decoder, on = self.hardware, self._decoder, Slices(config, self.hardware)
        held = self._inventory.state(on)
        body = blocks_cost(decoder, on, config.recompute_grad or config.fetches_weights)
        whole = body + ends_cost(decoder, on)
        whole += loss_cost(self._objective, decoder, on)
        second = without_adapters(config)
        if self._second:
            second = placed_beside(self._second, config)
            held.add(self._second_inventory.state(Slices(second, hardware)))
        if self._objective.reference:
            whole += reference_cost(decoder_of(second), Slices(second, hardware))
        work = whole.forward + whole.backward
        if held.stacked:  # A loop copies what it keeps into a stack, and out again.
            work += Work(streamed=4 * body.kept)
        activations = whole.kept + whole.scratch
        # The output table's gradient is held from the loss until the embedding's is added to it.
        table = 0 if decoder.has_frozen_table else on.vocab * on.embd * FLOAT
        if on.microbatches > 1:
            work += Work(streamed=3 * held.gradients)
        # Accumulated gradients are held for the whole step, and so is all that a loop stacks up.
        if on.microbatches > 1 or held.stacked:
            passes = held.gradients + table * (on.microbatches > 1) + activations
        else:  # The backward pass frees activations as it makes gradients.
            passes = max(table + activations, held.gradients + max(table, body.scratch))
        device = held.weights + held.slots
        working = max(passes + held.stacked + held.fetched, held.gradients + held.scratch)
        device += working * hardware.slack
        peak = hardware.runtime + device * (config.n_devices if hardware.shared_cores else 1)
        sizes = held.weights, held.slots, held.gradients, activations, peak
        weights, slots, gradients, activations, peak = map(round, sizes)
        work = work * on.microbatches + held.work
        # No gradient can be sent before the last block has made its own.
        backward = body.backward * (1 - 1 / config.n_layer)
        phases: dict[Phase, Work] = {
            "forward": body.forward * on.microbatches,
            "backward": backward * on.microbatches,
            "last backward": backward,
        }
        return Estimate(
            config, hardware, weights, slots, gradients, activations, peak, work, phases
        )
