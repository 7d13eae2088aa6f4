"""The memory, traffic and time of one training step under one layout."""

import dataclasses
import functools
from typing import NamedTuple

from gptmesh.config import Config
from gptmesh.errors import InputError
from gptmesh.model.decoder import decoder_of
from gptmesh.model.weights import without_adapters
from gptmesh.objectives import needs_second_model, objective_of, placed_beside
from gptmesh.plan import state
from gptmesh.plan.cost import FLOAT, Slices, Work
from gptmesh.plan.hardware import Hardware
from gptmesh.plan.layer_costs import blocks_cost, cost, flops_per_token, loss_cost, reference_cost
from gptmesh.plan.links import transfer_seconds

# A choice leaves this much of the memory for the estimate's error and for other programs.
HEADROOM = 0.15


class Overlap(NamedTuple):
    """Traffic, and the arithmetic that goes on meanwhile."""

    traffic: Work
    arithmetic: Work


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
    overlaps: tuple[Overlap, ...]

    @property
    def fits(self) -> bool:
        return self.peak <= self.hardware.memory

    @property
    def fits_with_headroom(self) -> bool:
        return self.peak <= self.hardware.memory * (1 - HEADROOM)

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
        if not self.hardware.has_own_process or self.config.shards("batch") == 1:
            return 0.0
        hidden, send_rate = 0.0, self.hardware.send_rate
        for traffic, arithmetic in self.overlaps:
            on_processor = traffic.sent / send_rate if send_rate else 0
            hidden += min(
                self._computing(arithmetic), max(0, self._sending(traffic) - on_processor)
            )
        return hidden

    @functools.cached_property
    def seconds(self) -> float:
        return self.compute_seconds + self.traffic_seconds - self.hidden_seconds

    @property
    def tokens_per_second(self) -> float:
        return self.config.train_batch_size * self.config.n_ctx / self.seconds

    @property
    def share_of_peak(self) -> float:
        """Model FLOPs utilization (MFU): the useful arithmetic over the most the devices can do."""
        config, hardware = self.config, self.hardware
        peak = hardware.peak(config.precision) * (1 if hardware.shared_cores else config.n_devices)
        return self.tokens_per_second * flops_per_token(config) / peak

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
        return sum(
            transfer_seconds(t, self.config.mesh_axes, self.hardware) for t in work.transfers
        )


class Planner:
    """Estimates one model, under configs that differ only in how they are laid out."""

    def __init__(self, config: Config, hardware: Hardware) -> None:
        self.hardware = hardware
        self._decoder, self._objective = decoder_of(config), objective_of(config)
        sources = config.sources
        self._inventory = state.Inventory(config, hardware, sources.start_fits_bfloat16)
        self._second = (sources.teacher or config) if needs_second_model(config) else None
        if self._second:
            narrow = (
                sources.teacher_fits_bfloat16 if config.teacher else sources.start_fits_bfloat16
            )
            second = placed_beside(self._second, config.replace(mesh_shape=None, layout=None))
            self._second_inventory = state.Inventory(second, hardware, narrow, is_second=True)

    def can_lay_out(self, config: Config) -> bool:
        """The layout splits a teacher too, whose sizes it may not divide."""
        try:
            return not self._second or bool(placed_beside(self._second, config))
        except InputError:
            return False

    def _slices(self, config: Config) -> Slices:
        gpu_memory = self.hardware.memory if self.hardware.is_gpu else 0
        return Slices(config, self.hardware.name == "tpu", gpu_memory)

    def estimate(self, config: Config) -> Estimate:
        on = self._slices(config)
        shared = self.hardware.shared_cores is not None
        decoder, held = self._decoder, self._inventory.state(config, on)
        body = blocks_cost(decoder, on, config.recompute_grad or config.fetches_weights)
        whole = body + cost(decoder.embedding, on) + cost(decoder.final_norm, on)
        whole += loss_cost(self._objective, decoder, on)
        second = without_adapters(config)
        if self._second:
            second = placed_beside(self._second, config)
            held = held.with_second(self._second_inventory.state(second, self._slices(second)))
        if self._objective.reference:
            whole += reference_cost(decoder_of(second), self._slices(second))
        work = whole.forward + whole.backward
        activations = whole.kept + whole.scratch
        # The output table's gradient is held from the loss until the embedding's is added to it.
        table = 0 if decoder.has_frozen_table else on.vocab * on.embd * FLOAT
        # Offloaded state leaves a GPU. A CPU has nowhere else to put it.
        here = self.hardware.is_cpu or not config.offload
        gradients = held.gradients * here
        if on.microbatches > 1:  # Accumulated gradients are held for the whole step.
            work += Work(streamed=3 * held.gradients)
            passes = gradients + table + activations
        else:  # The backward pass frees activations as it makes gradients.
            passes = max(table + activations, gradients + max(table, body.scratch))
        device = (held.weights + held.slots) * here
        has_room = on.tiling.has_room_for_16_bit_copy(held.weights)
        if has_room and on.itemsize < FLOAT and not config.fetches_weights:
            device += held.weights * on.itemsize / FLOAT  # The copy that is cast once a step.
        working = max(passes + held.fetched_bytes, gradients + held.update_bytes * here)
        device += working * self.hardware.slack
        peak = self.hardware.runtime + device * (on.devices if shared else 1)
        sizes = held.weights, held.slots, held.gradients, activations, peak
        weights, slots, gradients, activations, peak = map(round, sizes)
        work = work * on.microbatches + held.update
        work += (held.hidden + held.exposed).of_step(on.microbatches)
        # No gradient can be sent before the last block has made its own.
        backward = body.backward * (1 - 1 / config.n_layer)
        overlaps = (
            Overlap(held.hidden.forward * on.microbatches, body.forward * on.microbatches),
            Overlap(held.hidden.backward * on.microbatches, backward * on.microbatches),
            Overlap(held.hidden.buckets, backward),
        )
        return Estimate(
            config, self.hardware, weights, slots, gradients, activations, peak, work, overlaps
        )
