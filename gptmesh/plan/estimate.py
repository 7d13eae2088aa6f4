"""The memory, traffic and time of one training step under one layout."""

import dataclasses
import functools
import math
import operator
from collections.abc import Mapping

from gptmesh.config import Config
from gptmesh.errors import InputError
from gptmesh.mesh.native import refuse_offload, require_engine_can_run
from gptmesh.model.decoder import decoder_of
from gptmesh.model.stages import chunk_counts, require_stages
from gptmesh.model.weights import without_adapters
from gptmesh.objectives import needs_second_model, objective_of, placed_beside
from gptmesh.plan.cost import FLOAT, Cost, Phase, Slices, Transfer, Work, schedule_of
from gptmesh.plan.hardware import Hardware
from gptmesh.plan.layer_costs import blocks_cost, ends_costs, loss_cost, reference_costs
from gptmesh.plan.pipeline import passes_of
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
    idle: Work  # What a stage of a pipeline waits for the others to do.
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
        hardware, shards = self.hardware, self.config.shards
        is_serial = hardware.shared_cores or (hardware.is_cpu and hardware.on_xla)
        if is_serial or shards("batch") == 1 or shards("layers") > 1:
            return 0.0
        hidden, send_rate = 0.0, hardware.send_rate
        for phase, arithmetic in self.phases.items():
            traffic = Work(transfers=tuple(x for x in self.work.transfers if x.overlaps == phase))
            on_wire = self._sending(traffic) - (traffic.sent / send_rate if send_rate else 0)
            hidden += min(self._computing(arithmetic), max(0, on_wire))
        return hidden

    @property
    def bubble(self) -> float | None:
        """The share of a pipeline's ticks in which a stage is idle."""
        if not (schedule := schedule_of(self.config)):
            return None
        return float(1 - schedule.interleave * schedule.microbatches / schedule.n_ticks)

    @property
    def idle_seconds(self) -> float:
        return self._computing(self.idle) + self._sending(self.idle)

    @functools.cached_property
    def seconds(self) -> float:
        waiting = self.traffic_seconds - self.hidden_seconds + self.idle_seconds
        return self.compute_seconds + waiting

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
        if hardware.on_xla:
            refuse_offload(config)
        self.hardware = hardware
        self._decoder, self._objective = decoder_of(config), objective_of(config)
        sources = config.sources
        self._inventory = Inventory(config, sources.start_fits_bfloat16)
        self._second = (sources.teacher or config) if needs_second_model(config) else None
        # Into how many chunks a pipeline can cut the blocks, and a second model's too.
        self.chunk_counts = chunk_counts(self._decoder) if hardware.on_xla else []
        if self._second:
            fits = sources.teacher_fits_bfloat16 if config.teacher else sources.start_fits_bfloat16
            second = placed_beside(self._second, config.replace(mesh_shape=None, layout=None))
            self._second_inventory = Inventory(second, fits, is_second=True)
            its_counts = chunk_counts(decoder_of(second))
            self.chunk_counts = [count for count in self.chunk_counts if count in its_counts]

    def can_lay_out(self, config: Config) -> bool:
        """The layout splits a teacher too, whose sizes it may not divide."""
        try:
            return not self._second or bool(placed_beside(self._second, config))
        except InputError:
            return False

    def estimate(self, config: Config) -> Estimate:
        self._require_stages(config)
        hardware, decoder, on = self.hardware, self._decoder, Slices(config, self.hardware)
        held = self._inventory.state(on)
        body = blocks_cost(decoder, on, config.recompute_grad or config.fetches_weights)
        embedding, head = ends_costs(decoder, on)
        head += loss_cost(self._objective, decoder, on)
        # A loop copies what it keeps into a stack, and out again.
        blocks = body + Cost(forward=Work(streamed=4 * body.kept * bool(held.stacked)))
        second_stream = 0
        if self._objective.reference:
            other = placed_beside(self._second, config) if self._second else None
            second = Slices(other or without_adapters(config), hardware)
            if other:
                held.add(self._second_inventory.state(second))
            costs = reference_costs(decoder_of(second.config), second)
            embedding, blocks, head = map(operator.add, (embedding, blocks, head), costs)
            second_stream = second.stream
        activations, work, idle = passes_of(on, embedding, blocks, head, second_stream)
        # The output table's gradient is held from the loss until the embedding's is added to it.
        table = 0 if decoder.has_frozen_table else on.vocab * on.embd * FLOAT
        if on.accumulates:
            work += Work(streamed=3 * held.gradients * on.microbatches)
        # Accumulated gradients are held for the whole step, and so is all that a loop stacks up.
        if on.accumulates or held.stacked:
            passes = held.gradients + table * on.accumulates + activations
        else:  # The backward pass frees activations as it makes gradients.
            passes = max(table + activations, held.gradients + max(table, body.scratch))
        device = held.weights + held.slots
        working = max(passes + held.stacked + held.fetched, held.gradients + held.scratch)
        device += working * hardware.slack
        peak = hardware.runtime + device * (config.n_devices if hardware.shared_cores else 1)
        sizes = held.weights, held.slots, held.gradients, activations, peak
        weights, slots, gradients, activations, peak = map(round, sizes)
        # No gradient can be sent before the last block has made its own.
        backward = body.backward * (1 - 1 / config.n_layer)
        phases: dict[Phase, Work] = {
            "forward": body.forward * on.microbatches,
            "backward": backward * on.microbatches,
            "last backward": backward,
        }
        work += held.work
        return Estimate(
            config, hardware, weights, slots, gradients, activations, peak, work, idle, phases
        )

    def _require_stages(self, config: Config) -> None:
        """Refuses a pipeline that the engine cannot run, or that either model does not suit."""
        stages = config.shards("layers")
        if stages > 1 and stages * config.pipeline_interleave not in self.chunk_counts:
            if not self.hardware.on_xla:
                require_engine_can_run(config)
            require_stages(config, self.chunk_counts)
            if self._second:
                require_stages(placed_beside(self._second, config), self.chunk_counts)
