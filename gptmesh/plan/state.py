"""The weights, their slots and their gradients on one device, and the work of keeping them."""

import collections
import dataclasses
import math

from gptmesh.config import Config
from gptmesh.kernels.packing import BYTES_PER_ELEMENT
from gptmesh.model.weights import NamedShape, WeightSpec, is_packable, weight_specs
from gptmesh.optim import slots
from gptmesh.plan.work import FLOAT, Slices, Work, all_gather, all_reduce, total

# Muon holds a matrix's momentum, its joined copy, and two steps of the iteration.
_MUON_COPIES = 4


@dataclasses.dataclass(frozen=True)
class State:
    """In bytes."""

    weights: float
    slots: float
    gradients: float
    visiting: float  # Weights fetched for the block that runs and the next, and their gradients.
    updating: float  # What an update needs besides.
    per_microbatch: Work
    per_step: Work


class Inventory:
    """A model's weights. Those that are alike are reckoned once."""

    def __init__(self, config: Config, packs: bool) -> None:
        """With `packs`, frozen matrices are held as `weight_dtype` says; `auto` counts in full."""
        groups = collections.defaultdict(list)
        for name, spec in weight_specs(config).items():
            groups[name.split("/")[0]].append(spec)
        self._packable = {
            spec
            for name, spec in weight_specs(config).items()
            if packs and is_packable(name) and not spec.trainable
        }
        self._groups = {tuple(specs) for specs in groups.values()}
        self._counts = collections.Counter(spec for specs in groups.values() for spec in specs)

    def state(self, on: Slices, shared_memory: bool) -> State:
        each = {spec: _of_weight(on, spec, shared_memory) for spec in self._counts}
        if on.config.rounds_weights and not on.config.fetches_weights:
            share = BYTES_PER_ELEMENT[on.config.weight_dtype] / FLOAT
            for spec in self._packable:
                each[spec] = dataclasses.replace(each[spec], weights=each[spec].weights * share)
        counted = [(each[spec], count) for spec, count in self._counts.items()]
        return State(
            weights=sum(one.weights * count for one, count in counted),
            slots=sum(one.slots * count for one, count in counted),
            gradients=sum(one.gradients * count for one, count in counted),
            visiting=max(sum(each[spec].visiting for spec in group) for group in self._groups),
            updating=max(sum(each[spec].updating for spec in group) for group in self._groups),
            per_microbatch=total(one.per_microbatch * count for one, count in counted),
            per_step=total(one.per_step * count for one, count in counted),
        )


def _of_weight(on: Slices, spec: WeightSpec, shared_memory: bool) -> State:
    config = on.config

    def held(dims: NamedShape) -> float:
        """In shared memory a slice is stored once, and each of its holders counts a share."""
        return FLOAT * on.elements(dims) * (on.pieces(dims) / on.devices if shared_memory else 1)

    stored, updated = slots.weight_dims(config, spec), slots.update_dims(config, spec)
    used, sharers = on.elements(spec.dims), on.pieces(updated) // on.pieces(spec.dims)
    fetched = config.fetches_weights and spec.decays
    fetch = all_gather(used, sharers) + Work(sent=FLOAT * on.elements(stored) * config.offload)
    per_microbatch, visiting = (fetch * 2, 2 * FLOAT * used) if fetched else (Work(), 0)
    if not spec.trainable:
        return State(held(stored), 0, 0, visiting, 0, per_microbatch, Work())

    slot_bytes = sum(map(held, slots.slot_dims(config, spec).values()))
    per_step, updating = Work(streamed=4 * held(updated) + 2 * slot_bytes), 0.0
    summed = all_reduce(used, on.shards("batch", "sequence"))
    if fetched:
        per_microbatch += summed + Work(sent=FLOAT * on.elements(stored) * config.offload)
        visiting += FLOAT * used
    else:  # Gradients then travel together, and cost their bytes alone.
        per_step += Work(sent=summed.sent) + all_gather(used, sharers)
        updating = FLOAT * used * (sharers > 1)
    if config.gradient_combination == "adasum":  # Each replica sees all the others' gradients.
        per_step += all_gather(used * on.shards("batch"), on.shards("batch"))
        updating = FLOAT * used * on.shards("batch")
    if slots.rule_for(config, spec) == "muon":
        work, updating = _muon(on, spec, updated, shared_memory)
        per_step += work
    gradient = FLOAT * on.elements(stored)
    return State(held(stored), slot_bytes, gradient, visiting, updating, per_microbatch, per_step)


def _muon(
    on: Slices, spec: WeightSpec, dims: NamedShape, shared_memory: bool
) -> tuple[Work, float]:
    """Each process joins the whole matrix, and orthogonalizes it."""
    axes = slots.matrix_axes(spec)
    assert axes is not None
    stack = tuple(dims[axis] for axis in axes.stack)
    short, long = sorted(math.prod(spec.shape[i] for i in side) for side in axes[1:])
    joined = on.elements(stack) * short * long
    flops = on.config.muon_steps * joined * (4 * short + 2 * short**2 / long)
    share = on.pieces(stack) / on.devices if shared_memory else 1
    work = Work(flops=flops * share) + all_gather(joined, on.pieces(dims) // on.pieces(stack))
    return work, _MUON_COPIES * FLOAT * joined
