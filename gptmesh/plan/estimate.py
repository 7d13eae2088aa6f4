"""The memory, traffic and time of one training step under one layout."""

import collections
import dataclasses

from gptmesh.config import Config
from gptmesh.mesh.native import runs_natively
from gptmesh.model import cost
from gptmesh.plan import parts, state
from gptmesh.plan.hardware import Hardware
from gptmesh.plan.work import FLOAT, Slices, Work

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
    peak: int  # With the runtime. Where devices share a process, of that whole process.
    work: Work

    @property
    def fits(self) -> bool:
        return self.peak <= self.hardware.memory

    @property
    def fits_with_headroom(self) -> bool:
        return self.peak <= self.hardware.memory * (1 - HEADROOM)

    @property
    def compute_seconds(self) -> float:
        hardware, devices = self.hardware, self.config.n_devices
        speedup = 1 if self.config.precision == "float32" else hardware.half_precision_speedup
        seconds = self.work.flops / (hardware.flops * speedup)
        seconds += self.work.streamed / hardware.memory_bandwidth
        if hardware.shared_cores is None:
            return seconds
        threads = max(1, hardware.shared_cores // devices)
        busy_cores = min(hardware.shared_cores, threads * devices)
        efficiency = hardware.thread_efficiency if threads > 1 else 1
        return seconds * devices * hardware.shared_cores / busy_cores / efficiency

    @property
    def traffic_seconds(self) -> float:
        hardware = self.hardware
        return self.work.sent / hardware.bandwidth + self.work.hops * hardware.latency

    @property
    def seconds(self) -> float:
        """No overlap of the two is assumed."""
        return self.compute_seconds + self.traffic_seconds


class Planner:
    """Estimates one model, under configs that differ only in how they are laid out."""

    def __init__(self, config: Config, hardware: Hardware) -> None:
        self.hardware = hardware
        self._blocks = collections.Counter(cost.blocks(config))
        self._inventory = state.Inventory(config, hardware.is_cpu and runs_natively(config))

    def estimate(self, config: Config) -> Estimate:
        on, shared = Slices(config), self.hardware.shared_cores is not None
        held, body = self._inventory.state(on, shared), self._body(on)
        whole = body + parts.embedding(on) + parts.norm(on) + parts.loss(on)
        work = whole.forward + whole.backward + held.per_microbatch
        activations = whole.kept + whole.scratch
        # The loss's gradient of the table is there first, and until the lookup's is added to it.
        table = 0 if config.lora_rank else on.vocab * on.embd * FLOAT
        # Offloaded state leaves a GPU. A CPU has nowhere else to put it.
        here = self.hardware.is_cpu or not config.offload
        gradients = held.gradients * here
        if on.microbatches > 1:  # The sums are there throughout.
            work += Work(streamed=3 * held.gradients)
            passes = gradients + table + activations
        else:  # The backward pass lets activations go as it makes gradients.
            passes = max(table + activations, gradients + max(table, body.scratch))
        device = (held.weights + held.slots) * here
        working = max(passes + held.visiting, gradients + held.updating * here)
        device += working * self.hardware.slack
        peak = self.hardware.runtime + device * (on.devices if shared else 1)
        sizes = held.weights, held.slots, held.gradients, activations, peak
        weights, slots, gradients, activations, peak = map(round, sizes)
        work = work * on.microbatches + held.per_step
        return Estimate(config, self.hardware, weights, slots, gradients, activations, peak, work)

    def _body(self, on: Slices) -> parts.Part:
        config = on.config
        kept = scratch = 0.0
        forward = backward = Work()
        again = config.recompute_grad or config.reversible or config.fetches_weights
        for branches, count in self._blocks.items():
            block = sum((parts.branch(on, *branch) for branch in branches), parts.Part())
            forward += block.forward * count
            backward += (block.backward + block.forward * again) * count
            kept += count * (on.stream if again else block.kept)
            scratch = max(scratch, block.scratch + block.kept * again)
        # Reversible blocks keep the last two streams, and carry a gradient for each.
        return parts.Part(4 * on.stream if config.reversible else kept, scratch, forward, backward)
