"""From gradients to new weights: clip, skip what is not finite, update at the scheduled rate."""

import collections
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from gptmesh.config import Config
from gptmesh.kernels.operation import like
from gptmesh.mesh.pending import split_axes
from gptmesh.mesh.placement import PlacementMesh
from gptmesh.mesh.simd import SimdMesh
from gptmesh.mesh.variables import Split, VariableStore, group_of
from gptmesh.model.weights import Region, Weights, weight_specs
from gptmesh.optim import rules
from gptmesh.optim.parameter import Parameter, PerDevice, Step
from gptmesh.optim.slots import slot_dims
from gptmesh.runtime import tf

logger = logging.getLogger(__name__)

_Split = TypeVar("_Split", bound=Split)

# The counters that are saved with the slots. These are the values of a new run.
_COUNTERS = {
    "guard/skipped_steps": 0.0,
    "guard/skipped_in_a_row": 0.0,
    "guard/steps_at_scale": 0.0,
    "guard/loss_scale": 2.0**15,
    "guard/first_update": 0.0,  # How many updates had been made when the slots were last zero.
}
# The share of the decay that is still to come, given its progress from 0 to 1.
_REMAINING = {
    "cosine": lambda progress: (1 + tf.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
    "wsd": lambda progress: 1 - progress,
    "none": tf.ones_like,
}
# Up to this many weights are updated all at once. More go block by block, to save memory.
ROUND_ELEMENTS = 2**22
GROWTH_INTERVAL = 1000  # Steps without an overflow, after which float16's loss scale doubles.
_LARGEST_SCALE = 2.0**24


class Update(NamedTuple):
    operation: tf.Operation
    metrics: dict[str, tf.Tensor]


class Optimizer:
    def __init__(self, config: Config, store: VariableStore, mesh: PlacementMesh) -> None:
        self._config, self._mesh = config, mesh
        self._parameters = [
            Parameter(config, name, spec, store, mesh)
            for name, spec in weight_specs(config).items()
            if spec.trainable
        ]
        self._counters = {name: store.get(name, (), mesh).slices[0].variable for name in _COUNTERS}
        self._state = {name: variable.value() for name, variable in self._counters.items()}
        self._scales = config.precision == "float16"
        # What the loss is to be multiplied by before its gradients are taken.
        self.loss_scale = self._state["guard/loss_scale"] if self._scales else tf.constant(1.0)

    def apply(self, gradients: Mapping[str, PerDevice], loss: tf.Tensor, step: tf.Tensor) -> Update:
        """Takes each device's slice of each gradient. With ZeRO-1, it is sharded like the slots.

        Every write depends on the global norm, and so waits until the backward pass has read all
        the weights that it needs.
        """
        config, scale = self._config, self.loss_scale
        owned = {
            p.split: p.split.owned(gradients[p.weight.name_in_graph]) for p in self._parameters
        }
        squares = squared_norms(self._mesh, owned)
        norm, finite, factor = self._clip(squares, loss)
        share = rate_share(config, step)
        uncounted = self._state["guard/skipped_steps"] + self._state["guard/first_update"]
        n_updates = tf.cast(step, tf.float64) + 1 - tf.cast(uncounted, tf.float64)
        steps: dict[str, Step] = {}
        for rule in dict.fromkeys(parameter.rule for parameter in self._parameters):
            own = rules.numbers(config, rule, share, n_updates)
            steps[rule] = Step(tf.stack([factor, *(tf.cast(x, tf.float32) for x in own)]), finite)
        state = self._next_state(finite)
        with tf.control_dependencies(self._update(gradients, steps)):
            writes = [self._counters[name].assign(value) for name, value in state.items()]
        metrics = {
            "lr": tf.cast(config.lr * share, tf.float32),
            "grad_norm": norm,
            "clipped": norm > (config.gradient_clipping or math.inf),
            "skipped_steps": state["guard/skipped_steps"],
            "skipped_in_a_row": state["guard/skipped_in_a_row"],
        }
        if self._scales:
            metrics["loss_scale"] = scale
        if config.log_grads:
            norms = tf.unstack(tf.sqrt(squares) / scale)
            named = zip(self._parameters, norms, strict=True)
            metrics |= {f"grad_norm/{parameter.name}": x for parameter, x in named}
        return Update(tf.group(writes), metrics)

    def _clip(self, squares: tf.Tensor, loss: tf.Tensor) -> Sequence[tf.Tensor]:
        """The norm, whether it and the loss are finite, and the factor for the gradients."""
        scale, limit = self.loss_scale, self._config.gradient_clipping
        if kernels := self._mesh.kernels:
            inputs = {"squares": squares, "loss": loss, "scale": scale}
            results = [like(loss), like(loss, tf.bool), like(loss)]
            return kernels.run("clip", inputs, results, limit=limit or 0)
        norm = tf.sqrt(tf.reduce_sum(squares)) / scale
        finite = tf.math.is_finite(norm) & tf.math.is_finite(loss)
        return norm, finite, clipping_factor(norm, limit) / scale

    def _next_state(self, finite: tf.Tensor) -> dict[str, tf.Tensor]:
        """The loss scale halves at an overflow, and doubles after a long stretch without one."""
        state = self._state
        scale, steps = state["guard/loss_scale"], state["guard/steps_at_scale"] + 1
        grow = steps >= GROWTH_INTERVAL
        if self._scales:
            factor = tf.where(finite, tf.where(grow, 2.0, 1.0), 0.5)
            scale = tf.clip_by_value(scale * factor, 1.0, _LARGEST_SCALE)
        return {
            "guard/skipped_steps": state["guard/skipped_steps"] + tf.where(finite, 0.0, 1.0),
            "guard/skipped_in_a_row": tf.where(finite, 0.0, state["guard/skipped_in_a_row"] + 1),
            "guard/steps_at_scale": tf.where(finite & ~grow, steps, 0.0),
            "guard/loss_scale": scale,
        }

    def _update(
        self, gradients: Mapping[str, PerDevice], steps: Mapping[str, Step]
    ) -> list[tf.Tensor]:
        writes: list[tf.Tensor] = []
        joins: list[list[tf.Tensor]] = []
        at_once = len(self._mesh.devices)
        for rule, parameters in self._rounds():
            step, joined = steps[rule], any(map(self._is_joined, parameters))
            if joined and len(joins) >= at_once:
                # Without this wait, every matrix would be all-gathered at the same moment.
                with tf.control_dependencies(joins[-at_once]):
                    step = Step(tf.identity(step.numbers), step.apply)
            arguments = {p: p.arguments(gradients[p.name]) for p in parameters}
            results = rules.update(self._config, self._mesh, rule, step, arguments)
            done = list(dict.fromkeys(x for p, result in results.items() for x in p.write(result)))
            writes += done
            joins += [done] if joined else []
        return writes

    def _rounds(self) -> list[tuple[str, list[Parameter]]]:
        """The parameters that are updated together, with their rule."""
        small = sum(p.spec.size for p in self._parameters) <= ROUND_ELEMENTS
        rounds = collections.defaultdict(list)
        for parameter in self._parameters:
            if not parameter.weight.stage:  # A later stage's is updated in its first peer's place.
                rounds[parameter.rule, small or group_of(parameter.name)].append(parameter)
        return [(rule, parameters) for (rule, _), parameters in rounds.items()]

    def _is_joined(self, parameter: Parameter) -> bool:
        is_split = bool(split_axes(self._mesh, parameter.split.dims))
        return parameter.split is not parameter.weight or (parameter.rule == "muon" and is_split)


def rate_share(config: Config, step: tf.Tensor) -> tf.Tensor:
    """The schedule: the share of the peak rate, as a float64, after `step` finished steps."""
    done, end = tf.cast(step, tf.float64), config.lr_decay_end or config.train_steps
    start = end * (1 - config.lr_decay_share) if config.lr_decay == "wsd" else 0
    progress = tf.clip_by_value((done - start) / max(1, end - start), 0.0, 1.0)
    final = config.lr_final_share
    warm_up = tf.minimum((done + 1) / max(1, config.warmup_steps), 1.0)
    return (final + (1 - final) * _REMAINING[config.lr_decay](progress)) * warm_up


def squared_norms(mesh: PlacementMesh, tensors: Mapping[_Split, Sequence[tf.Tensor]]) -> tf.Tensor:
    """One number per tensor, given as one part for each of its split's `slices`.

    Each element counts once, however many devices and processes hold it.
    """
    sums, shares, owners = [], [], []
    for index, (split, parts) in enumerate(tensors.items()):
        for held, part in zip(split.slices, parts, strict=True):
            with tf.device(held.device):
                if mesh.kernels:
                    sums += mesh.kernels.run("sum_squares", {"x": part}, [(tf.float32, [])])
                else:
                    sums.append(2 * tf.nn.l2_loss(part))
            shares.append(1 / held.copies)
            owners.append(index)
    # A plain stack can join a program of kernels, where a product with a list would cut it.
    squares = tf.stack(sums) if min(shares) == 1 else tf.stack(sums) * shares
    if isinstance(mesh, SimdMesh) and (n_stages := mesh.shards("layers")) > 1:
        # A block's slice is another block's on each stage, so only one stage's are its copies.
        stage = mesh.stage()
        factors = (1.0 if x.stage is None else float(n_stages) for x in tensors)
        is_own = [x.stage is None or tf.equal(stage, x.stage) for x in tensors]
        squares = tf.where(tf.stack(is_own), squares * list(factors), 0.0)
    if len(sums) > len(tensors):
        squares = tf.math.unsorted_segment_sum(squares, owners, len(tensors))
    return mesh.sum_over_processes(squares)


def clipping_factor(norm: tf.Tensor, limit: float | None) -> tf.Tensor:
    return limit / tf.maximum(norm, limit) if limit else tf.ones_like(norm)


def starting_values(
    config: Config, stored: Weights, step: int, training: bool
) -> Callable[[str, Region], np.ndarray]:
    """Reads `stored`, which is from `step`. If it lacks any slot, all of them start afresh."""
    slots = [
        f"{name}/{slot}"
        for name, spec in weight_specs(config).items()
        for slot in (slot_dims(config, spec) if spec.trainable and training else ())
    ]
    held = stored.shapes
    values = {name: value for name, value in _COUNTERS.items() if name not in held}
    if any(name not in held for name in slots):
        skipped = stored.read("guard/skipped_steps") if "guard/skipped_steps" in held else 0
        values |= dict.fromkeys(slots, 0.0) | {"guard/first_update": step - float(skipped)}
        if step:
            logger.warning(
                'Step %d was not saved with the slots that "opt_name" %s now needs. The weights, '
                "the step and the schedule go on; the optimizer's means start again from zero.",
                step,
                config.opt_name,
            )

    def read(name: str, region: Region) -> np.ndarray:
        if name in held and name not in values:
            return stored.read(name, region)
        return np.array(values.get(name, 0.0), np.float32)

    return read
