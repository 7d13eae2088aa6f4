"""The weights, their slots and their gradients on one device, and the work of an update."""

import collections
import dataclasses

from gptmesh.config import Config
from gptmesh.model.weights import WeightSpec, weight_specs
from gptmesh.plan.work import FLOAT, Slices, Work, all_reduce


@dataclasses.dataclass(frozen=True)
class State:
    """In bytes."""

    weights: float = 0
    slots: float = 0
    gradients: float = 0
    update: Work = dataclasses.field(default_factory=Work)


Tally = collections.Counter[WeightSpec]


def tally(config: Config) -> Tally:
    """Weights that are alike are reckoned once."""
    return collections.Counter(weight_specs(config).values())


def state(on: Slices, specs: Tally, shared_memory: bool) -> State:
    """In shared memory a slice is stored and updated once, and each holder counts its share."""
    weights = slots = gradients = 0.0
    update, devices = Work(), on.config.n_devices
    for spec, count in specs.items():
        size = count * on.elements(spec.dims) * FLOAT
        share = size * on.pieces(spec.dims) / devices if shared_memory else size
        weights += share
        if spec.trainable:
            slots += 2 * share
            gradients += size
            update += Work(streamed=8 * share)
    update += all_reduce(gradients, on.shards("batch", "sequence"))
    return State(weights, slots, gradients, update)
