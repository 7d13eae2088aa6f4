"""What the optimizer keeps for each weight, and under which dimensions. Needs no TensorFlow."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from gptmesh.config import Config
from gptmesh.config.plugins import registered
from gptmesh.model.layers.base import NamedShape
from gptmesh.model.weights import WeightSpec


class CustomRule(NamedTuple):
    """The optimizer that a plug-in registers."""

    function: Callable[..., Any]
    slots: tuple[str, ...]


class MatrixAxes(NamedTuple):
    """A weight's axes, when it is seen as a stack of matrices."""

    stack: tuple[int, ...]
    rows: tuple[int, ...]
    columns: tuple[int, ...]


def matrix_axes(spec: WeightSpec) -> MatrixAxes:
    """Of a weight that decays. The others are gains and biases."""
    axes = tuple(range(len(spec.dims)))
    first_row, first_column = int(spec.dims[0][0] == "experts"), -(spec.output_axes or 1)
    return MatrixAxes(axes[:first_row], axes[first_row:first_column], axes[first_column:])


def matrix_shape(spec: WeightSpec) -> tuple[int, ...]:
    """The inputs and outputs of one matrix in the stack."""
    axes = matrix_axes(spec)
    return tuple(math.prod(spec.shape[i] for i in side) for side in (axes.rows, axes.columns))


def rule_for(config: Config, spec: WeightSpec) -> str:
    return "adam" if config.opt_name == "muon" and not spec.output_axes else config.opt_name


def replica_axis(config: Config, spec: WeightSpec) -> int | None:
    """The axis that ZeRO-1 or FSDP shards over the replicas, from those not already split."""
    replicas = config.shards("batch")
    if not (config.split_slots or config.split_weights) or replicas == 1 or not spec.decays:
        return None
    free = [axis for axis, (name, _) in enumerate(spec.dims) if config.shards(name) == 1]
    return min(free, key=lambda axis: -spec.shape[axis] % replicas / spec.shape[axis], default=None)


def scatter_axis(config: Config, spec: WeightSpec) -> int | None:
    """With ZeRO-1, the axis along which a whole weight's gradient and update are sharded."""
    return None if config.fetches_weights else replica_axis(config, spec)


def update_dims(config: Config, spec: WeightSpec) -> NamedShape:
    """The dimensions that a weight is updated under. The name `batch` splits as the batch does."""
    sharded_axis = replica_axis(config, spec)
    return tuple(
        ("batch" if axis == sharded_axis else name, size)
        for axis, (name, size) in enumerate(spec.dims)
    )


def weight_dims(config: Config, spec: WeightSpec) -> NamedShape:
    """The dimensions that a weight is stored under."""
    return update_dims(config, spec) if config.fetches_weights else spec.dims


def slot_dims(config: Config, spec: WeightSpec) -> dict[str, NamedShape]:
    """Each slot of a trainable weight, in the order in which its rule takes them."""
    dims, rule = update_dims(config, spec), rule_for(config, spec)
    if rule == "adam":
        return {"adam_m": dims, "adam_v": dims}
    if rule == "muon":
        return {"muon_m": dims}
    if rule != "adafactor":
        return {f"{rule}_{slot}": dims for slot in registered("optimizer")[rule].slots}
    slots = {"adafactor_m": dims} if config.beta1 else {}
    if not spec.decays:
        return slots | {"adafactor_v": dims}
    axes = matrix_axes(spec)
    return slots | {
        "adafactor_rows": tuple(dims[axis] for axis in axes.stack + axes.rows),
        "adafactor_columns": tuple(dims[axis] for axis in axes.stack + axes.columns),
    }
