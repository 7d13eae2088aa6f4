"""The weights, their slots and their gradients on one device, and the work of keeping them."""

import collections
import dataclasses
import math
from typing import NamedTuple

from gptmesh.config import Config
from gptmesh.kernels.packing import BYTES_PER_ELEMENT
from gptmesh.mesh.native import runs_natively
from gptmesh.model.decoder import decoder_of
from gptmesh.model.layers.base import Weight
from gptmesh.model.weights import WeightSpec, weight_specs
from gptmesh.optim import slots
from gptmesh.plan.cost import FLOAT, NamedShape, Slices, Transfer, Work, names, total
from gptmesh.plan.hardware import Hardware

# Muon holds a matrix's momentum, its joined copy, and two steps of the iteration.
_MUON_COPIES = 4


@dataclasses.dataclass(frozen=True)
class Traffic:
    """What keeping weights sends, by when it is sent."""

    forward: Work = dataclasses.field(default_factory=Work)  # In each microbatch.
    backward: Work = dataclasses.field(default_factory=Work)  # Likewise.
    buckets: Work = dataclasses.field(default_factory=Work)  # In the last one's backward pass.

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(
            self.forward + other.forward,
            self.backward + other.backward,
            self.buckets + other.buckets,
        )

    def __mul__(self, times: float) -> "Traffic":
        return Traffic(self.forward * times, self.backward * times, self.buckets * times)

    def of_step(self, microbatches: int) -> Work:
        return (self.forward + self.backward) * microbatches + self.buckets


@dataclasses.dataclass(frozen=True)
class State:
    """In bytes."""

    weights: float
    slots: float
    gradients: float
    fetched_bytes: float  # FSDP or offload: two blocks' weights, and one or two's gradients.
    update_bytes: float  # The optimizer update's temporary memory.
    update: Work
    hidden: Traffic  # Can go on while the device computes.
    exposed: Traffic

    def with_second(self, second: "State") -> "State":
        return dataclasses.replace(
            self,
            weights=self.weights + second.weights,
            fetched_bytes=max(self.fetched_bytes, second.fetched_bytes),
            hidden=self.hidden + second.hidden,
            exposed=self.exposed + second.exposed,
        )


class _Use(NamedTuple):
    """A weight, and where the model reads it."""

    spec: WeightSpec
    is_recomputed: bool
    first_reads: int  # By the embedding or the first block, which no arithmetic comes before.
    later_reads: int


def _uses(config: Config) -> dict[str, _Use]:
    decoder, specs = decoder_of(config), weight_specs(config)
    blocks = collections.Counter(block.name for block in decoder.blocks)
    first_block, uses = decoder.blocks[0].name, {}
    embedded, projected = (dict(x.find(Weight)) for x in (decoder.embedding, decoder.output_table))
    for name, spec in specs.items():
        group = name.split("/")[0]
        if group in blocks:
            first = int(group == first_block)
            uses[name] = _Use(spec, True, first, blocks[group] - first)
        else:
            later = name in projected or name not in embedded
            uses[name] = _Use(spec, False, int(name in embedded), int(later))
    return uses


def _frozen(use: _Use) -> _Use:
    return use._replace(spec=dataclasses.replace(use.spec, trainable=False), is_recomputed=False)


class Inventory:
    """A model's weights. Those with equal specs and uses are costed once."""

    def __init__(
        self, config: Config, hardware: Hardware, fits_bfloat16: bool, is_second: bool = False
    ) -> None:
        """A second model, a teacher or a reference, is frozen and has no backward pass."""
        self._hardware = hardware
        # Native kernels hold frozen matrices as `weight_dtype` says.
        packs = hardware.is_cpu and runs_natively(config)
        self._lossless_dtype = "bfloat16" if fits_bfloat16 else "float32"
        uses, groups = _uses(config), collections.defaultdict(list)
        if is_second:
            uses = {name: _frozen(use) for name, use in uses.items()}
        for name, use in uses.items():
            groups[name.split("/")[0]].append(use)
        self._packable = {
            use for use in uses.values() if packs and use.spec.packable and not use.spec.trainable
        }
        self._groups = {tuple(group) for group in groups.values()}
        self._counts = collections.Counter(uses.values())

    def state(self, config: Config, on: Slices) -> State:
        each = {use: _of_weight(config, on, use, self._hardware) for use in self._counts}
        if not config.fetches_weights:
            dtype = self._lossless_dtype if config.weight_dtype == "auto" else config.weight_dtype
            share = BYTES_PER_ELEMENT[dtype] / FLOAT
            for use in self._packable:
                each[use] = dataclasses.replace(each[use], weights=each[use].weights * share)
        counted = [(each[use], count) for use, count in self._counts.items()]
        return State(
            weights=sum(one.weights * count for one, count in counted),
            slots=sum(one.slots * count for one, count in counted),
            gradients=sum(one.gradients * count for one, count in counted),
            fetched_bytes=max(
                sum(each[use].fetched_bytes for use in group) for group in self._groups
            ),
            update_bytes=max(
                sum(each[use].update_bytes for use in group) for group in self._groups
            ),
            update=total(one.update * count for one, count in counted),
            hidden=sum((one.hidden * count for one, count in counted), Traffic()),
            exposed=sum((one.exposed * count for one, count in counted), Traffic()),
        )


def _of_weight(config: Config, on: Slices, use: _Use, hardware: Hardware) -> State:
    shared_memory = hardware.shared_cores is not None

    def held(dims: NamedShape) -> float:
        """In shared memory a slice is stored once, and each of its holders counts a share."""
        return FLOAT * on.elements(dims) * (on.pieces(dims) / on.devices if shared_memory else 1)

    spec = use.spec
    stored, updated = slots.weight_dims(config, spec), slots.update_dims(config, spec)
    used, fetched = FLOAT * on.elements(spec.dims), config.fetches_weights and spec.decays
    prefetches = hardware.has_own_process and on.shards("batch") > 1
    fetched_bytes = (2 + spec.trainable * (1 + prefetches)) * used * fetched
    traffic = _traffic(config, on, use, hardware)
    if not spec.trainable:
        return State(held(stored), 0, 0, fetched_bytes, 0, Work(), *traffic)

    slot_bytes = sum(map(held, slots.slot_dims(config, spec).values()))
    update, update_bytes = Work(streamed=4 * held(updated) + 2 * slot_bytes), 0.0
    if updated != stored:  # ZeRO-1 gathers the new weights.
        update, update_bytes = update + on.all_gather(used, "batch"), used
    if config.gradient_combination == "adasum":  # Each replica sees all the others' gradients.
        update_bytes = used * on.shards("batch")
        update += on.all_gather(update_bytes, "batch")
    if slots.rule_for(config, spec) == "muon":
        work, update_bytes = _muon(config, on, spec, updated, shared_memory)
        update += work
    gradient = FLOAT * on.elements(stored)
    return State(held(stored), slot_bytes, gradient, fetched_bytes, update_bytes, update, *traffic)


def _traffic(config: Config, on: Slices, use: _Use, hardware: Hardware) -> tuple[Traffic, Traffic]:
    """Of fetching a weight and summing its gradient: what can be hidden, and what cannot."""
    spec = use.spec
    used, is_sharded = on.elements(spec.dims), slots.replica_axis(config, spec) is not None
    itemsize = BYTES_PER_ELEMENT[config.reduce_dtype] if hardware.has_own_process else FLOAT
    gradient = used * itemsize
    if not spec.trainable:
        summed = rest = Work()
    elif is_sharded:
        summed = on.reduce_scatter(gradient, "batch", itemsize=itemsize, all_to_all=hardware.is_cpu)
        rest = on.all_reduce(gradient / on.shards("batch"), "sequence", itemsize=itemsize)
    else:
        summed, rest = on.all_reduce(gradient, "batch", "sequence", itemsize=itemsize), Work()
    if not (config.fetches_weights and spec.decays):
        # A bucket holds many gradients, so latency is left out.
        transfers = tuple(one._replace(hops=0) for one in (summed + rest).transfers)
        buckets = Traffic(buckets=Work(transfers=transfers))
        is_last = use.first_reads or config.gradient_combination != "mean"
        return (Traffic(), buckets) if is_last else (buckets, Traffic())

    fetch = on.all_gather(used * FLOAT, "batch") if is_sharded else Work()
    if config.offload:
        copy = Work(transfers=(Transfer(FLOAT * on.elements(slots.weight_dims(config, spec))),))
        fetch, summed = fetch + copy, summed + (copy + rest) * spec.trainable
        rest = Work()
    # A block is recomputed, and that second fetch always has a later block's work to hide behind.
    again = Traffic(backward=fetch * (use.is_recomputed * (use.first_reads + use.later_reads)))
    read = Traffic(fetch, summed)
    return read * use.later_reads + again, read * use.first_reads + Traffic(buckets=rest)


def _muon(
    config: Config, on: Slices, spec: WeightSpec, dims: NamedShape, shared_memory: bool
) -> tuple[Work, float]:
    """Each process joins the whole matrix, and orthogonalizes it."""
    axes = slots.matrix_axes(spec)
    assert axes is not None
    stack = tuple(dims[axis] for axis in axes.stack)
    short, long = sorted(math.prod(spec.shape[i] for i in side) for side in axes[1:])
    joined = on.elements(stack) * short * long
    flops = config.muon_steps * joined * (4 * short + 2 * short**2 / long)
    share = on.pieces(stack) / on.devices if shared_memory else 1
    split = [name for name in names(dims) if name not in names(stack)]
    work = Work(flops=flops * share) + on.all_gather(FLOAT * joined, *split)
    return work, _MUON_COPIES * FLOAT * joined
