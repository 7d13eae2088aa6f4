"""The weights, their slots and their gradients on one device, and the work of keeping them."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from gptmesh.config import Config
from gptmesh.kernels.packing import BYTES_PER_ELEMENT, packed_shape
from gptmesh.kernels.rounding import INTEGER_TYPES
from gptmesh.mesh.native import runs_natively
from gptmesh.model.decoder import decoder_of
from gptmesh.model.layers.base import Weight, WeightSpec
from gptmesh.model.weights import packing_of
from gptmesh.optim import slots
from gptmesh.plan.cost import FLOAT, NamedShape, Slices, Transfer, Work, names

# Muon holds a matrix's momentum, its joined copy, and two steps of the iteration.
_MUON_COPIES = 4


@dataclasses.dataclass
class State:
    """In bytes."""

    weights: float = 0
    slots: float = 0
    gradients: float = 0
    stacked: float = 0  # On the `xla` engine: the copy of trained weights that a loop reads.
    fetched: float = 0  # FSDP or offload: two blocks' weights, and one or two's gradients.
    scratch: float = 0  # The optimizer update's temporary memory.
    work: Work = dataclasses.field(default_factory=Work)  # A step's update and traffic.

    def add(self, other: "State", count: float = 1) -> None:
        """Groups of weights are all held at once, but are fetched and updated in turn."""
        self.weights += other.weights * count
        self.slots += other.slots * count
        self.gradients += other.gradients * count
        self.stacked += other.stacked * count
        self.fetched = max(self.fetched, other.fetched)
        self.scratch = max(self.scratch, other.scratch)
        self.work += other.work * count


class _Use(NamedTuple):
    """A weight, and where the model reads it."""

    spec: WeightSpec
    is_in_block: bool
    is_recomputed: bool
    is_looped: bool  # On the `xla` engine. A pipeline loops over every block.
    first_reads: int  # By the embedding or the first block, which no arithmetic comes before.
    later_reads: int


class Inventory:
    """A model's weights, in groups such as blocks. Equal groups are costed once."""

    def __init__(self, config: Config, fits_bfloat16: bool, is_second: bool = False) -> None:
        """A second model, a teacher or a reference, is frozen and has no backward pass."""
        self._lossless_dtype = "bfloat16" if fits_bfloat16 else "float32"
        decoder, groups = decoder_of(config), collections.defaultdict(list)
        blocks = collections.Counter(block.name for block in decoder.blocks)
        embedded, head = (dict(x.find(Weight)) for x in (decoder.embedding, decoder.output_table))
        looped = {name for names in decoder.stacks.values() for name in names}
        for name, own in decoder.weight_specs.items():
            spec = dataclasses.replace(own, trainable=False) if is_second else own
            if (group := name.split("/")[0]) in blocks:
                first = int(group == decoder.blocks[0].name)
                use = _Use(spec, True, not is_second, name in looped, first, blocks[group] - first)
            else:
                later = name in head or name not in embedded
                use = _Use(spec, False, False, False, int(name in embedded), int(later))
            groups[group].append(use)
        self._groups = collections.Counter(map(tuple, groups.values()))

    def state(self, on: Slices) -> State:
        config, whole = on.config, State()
        # Native kernels and the `xla` engine hold frozen matrices as `weight_dtype` says.
        is_narrow = on.hardware.on_xla or (runs_natively(config) and not config.fetches_weights)
        for group, count in self._groups.items():
            # Stages hold equal shares of the blocks, and each holds all the rest.
            held = count / on.shards("layers") if group[0].is_in_block else count
            whole.add(_of_group(on, group, self._lossless_dtype if is_narrow else None), held)
        return whole


def _of_group(on: Slices, group: Sequence[_Use], lossless_dtype: str | None) -> State:
    """`lossless_dtype` is what `auto` comes to, or None where every weight is held in float32."""

    def held(dims: NamedShape, itemsize: float = FLOAT) -> float:
        return itemsize * on.elements(dims) * on.share_held(dims)

    config, state = on.config, State()
    prefetches = not on.hardware.shared_cores and on.shards("batch") > 1
    for use in group:
        spec, stored = use.spec, slots.weight_dims(config, use.spec)
        used = FLOAT * on.elements(spec.dims)
        state.weights += held(stored, _itemsize(on, spec, lossless_dtype))
        state.work += _traffic(on, use)
        if config.fetches_weights and spec.decays:
            state.fetched += (2 + spec.trainable * (1 + prefetches)) * used
        if not spec.trainable:
            continue
        updated = slots.update_dims(config, spec)
        slot_bytes = sum(map(held, slots.slot_dims(config, spec).values()))
        update, scratch = Work(streamed=4 * held(updated) + 2 * slot_bytes), 0.0
        if updated != stored:  # ZeRO-1 gathers the new weights.
            update, scratch = update + on.all_gather(used, "batch"), used
        if config.gradient_combination == "adasum":  # Each replica sees all the others' gradients.
            scratch = used * on.shards("batch")
            update += on.all_gather(scratch, "batch")
        if slots.rule_for(config, spec) == "muon":
            work, scratch = _muon(on, spec, updated)
            update += work
        state.slots += slot_bytes
        is_looped = use.is_in_block if on.schedule else use.is_looped and on.hardware.on_xla
        if is_looped:
            state.stacked += held(stored, on.itemsize if spec.is_only_multiplied else FLOAT)
        # A loop that sums its gradients as it goes keeps only its own share of them.
        is_summed = is_looped and not on.accumulates and config.gradient_combination == "mean"
        state.gradients += FLOAT * on.elements(updated if is_summed else stored)
        state.scratch += scratch
        state.work += update
    return state


def _itemsize(on: Slices, spec: WeightSpec, lossless_dtype: str | None) -> float:
    if not lossless_dtype or not (packing := packing_of(on.config, spec)):
        return FLOAT
    own = [on.size(*dim) for dim in slots.weight_dims(on.config, spec)]
    if not packing.cuts_blocks(own, spec.shape):
        dtype = lossless_dtype if packing.dtype == "auto" else packing.dtype
        if on.hardware.on_xla:
            return BYTES_PER_ELEMENT[dtype]
        size = packing.of_one.matrix_shape(own[packing.stacked :])
        return math.prod(packed_shape(*size, dtype)) / math.prod(size)  # Panels are padded.
    # The native kernels hold such a slice in float32, and the `xla` engine repeats its scales.
    kind, run = INTEGER_TYPES[packing.dtype], packing.shared_run(own, spec.shape)
    return (kind.bytes_for(run) + kind.scale_type.itemsize) / run if on.hardware.on_xla else FLOAT


def _traffic(on: Slices, use: _Use) -> Work:
    """Of fetching a weight and summing its gradient, in one step."""
    config, hardware, spec = on.config, on.hardware, use.spec
    used, is_sharded = on.elements(spec.dims), slots.replica_axis(config, spec) is not None
    itemsize = BYTES_PER_ELEMENT[config.reduce_dtype] if not hardware.shared_cores else FLOAT
    gradient = used * itemsize
    others = ("sequence",) if use.is_in_block else ("sequence", "layers")
    if not spec.trainable:
        summed = rest = Work()
    elif is_sharded:
        summed = on.all_gather(gradient, "batch", all_to_all=hardware.is_cpu or itemsize < FLOAT)
        rest = on.all_reduce(gradient / on.shards("batch"), *others, itemsize=itemsize)
    else:
        summed, rest = on.all_reduce(gradient, "batch", *others, itemsize=itemsize), Work()
    if not (config.fetches_weights and spec.decays):
        # A bucket holds many gradients, so latency is left out.
        buckets = Work(transfers=tuple(one._replace(hops=0) for one in (summed + rest).transfers))
        is_last = use.first_reads or config.gradient_combination != "mean"
        is_last = is_last or (hardware.on_xla and on.accumulates)
        return buckets if is_last else buckets.during("last backward")

    is_cast = spec.is_only_multiplied and not hardware.is_cpu  # The compiler casts it first.
    fetch = (
        on.all_gather(used * (on.itemsize if is_cast else FLOAT), "batch") if is_sharded else Work()
    )
    if config.offload:
        copy = Work(transfers=(Transfer(FLOAT * on.elements(slots.weight_dims(config, spec))),))
        fetch, summed = fetch + copy, summed + (copy + rest) * spec.trainable
        rest = Work()
    # A block is recomputed, and that second fetch always has a later block's work to hide behind.
    again = fetch * (use.is_recomputed * (use.first_reads + use.later_reads))
    hidden = (fetch.during("forward") + summed.during("backward")) * use.later_reads
    each = hidden + again.during("backward") + (fetch + summed) * use.first_reads
    return each * on.microbatches + rest


def _muon(on: Slices, spec: WeightSpec, dims: NamedShape) -> tuple[Work, float]:
    """Each process joins the whole matrix, and orthogonalizes it."""
    stack = tuple(dims[axis] for axis in slots.matrix_axes(spec).stack)
    short, long = sorted(slots.matrix_shape(spec))
    joined = on.elements(stack) * short * long
    flops = on.config.muon_steps * joined * (4 * short + 2 * short**2 / long)
    split = [name for name in names(dims) if name not in names(stack)]
    work = Work(flops=flops * on.share_held(stack)) + on.all_gather(FLOAT * joined, *split)
    return work, _MUON_COPIES * FLOAT * joined
