"""Adafactor (Shazeer and Stern, 2018), with the schedule's rate as its relative step size."""

import math
from collections.abc import Generator, Mapping
from typing import NamedTuple

from gptmesh.config import Config
from gptmesh.mesh.fused import Sum
from gptmesh.mesh.placement import PlacementMesh
from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.variables import group_of
from gptmesh.optim.parameter import Parameter
from gptmesh.optim.slots import matrix_axes
from gptmesh.optim.tasks import PerDevice, Step, Steps, Task, run_tasks

_FORGETTING_EXPONENT = -0.8


class _Span(NamedTuple):
    """Some axes of a weight, and how many elements they span in the whole, without padding."""

    axes: tuple[int, ...]
    dims: tuple[mtf.Dimension, ...]
    size: int

    def mean(self, x: tf.Tensor) -> Generator[Sum, tf.Tensor, tf.Tensor]:
        return (yield Sum(tf.reduce_sum(x, self.axes, keepdims=True), self.dims)) / self.size


def numbers(config: Config, schedule: tf.Tensor, n_updates: tf.Tensor) -> list[tf.Tensor]:
    return [config.lr * schedule, n_updates**_FORGETTING_EXPONENT]


def _adafactor(
    step: Step,
    gradient: tf.Tensor,
    weight: tf.Tensor,
    *slots: tf.Tensor,
    whole: _Span,
    factors: tuple[_Span, _Span] | None,
    decay: float,
    beta1: float,
    epsilons: tuple[float, float],
) -> Steps:
    gradient_factor, rate, forgetting = tf.unstack(step.numbers)
    gradient *= gradient_factor
    squares = tf.square(gradient)

    def blend(old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
        return (1 - forgetting) * tf.reshape(old, new.shape) + forgetting * new

    # The first epsilon is added to the means, not kept in them, so that padding stays zero.
    if factors:
        rows, columns = factors
        of_rows = blend(slots[-2], (yield from columns.mean(squares)))
        of_columns = blend(slots[-1], (yield from rows.mean(squares)))
        overall = yield from rows.mean(of_rows)
        direction = gradient * tf.math.rsqrt(of_rows + epsilons[0]) * tf.sqrt(overall + epsilons[0])
        direction *= tf.math.rsqrt(of_columns + epsilons[0])
        state = [tf.reshape(of_rows, slots[-2].shape), tf.reshape(of_columns, slots[-1].shape)]
    else:
        state = [blend(slots[-1], squares)]
        direction = gradient * tf.math.rsqrt(state[0] + epsilons[0])
    direction_size = tf.sqrt((yield from whole.mean(tf.square(direction))))
    weight_size = tf.sqrt((yield from whole.mean(tf.square(weight))))
    step_size = rate * tf.maximum(weight_size, epsilons[1])
    change = direction * (step_size / tf.maximum(direction_size, 1))
    if beta1:
        change = beta1 * slots[0] + (1 - beta1) * change
        state.insert(0, change)
    pairs = zip([weight - change - rate * decay * weight, *state], [weight, *slots], strict=True)
    yield [tf.where(step.apply, new, old) for new, old in pairs]


def update(
    config: Config, mesh: PlacementMesh, step: Step, arguments: Mapping[Parameter, list[PerDevice]]
) -> list[list[PerDevice]]:
    tasks = []
    for parameter, own in arguments.items():
        axes = matrix_axes(parameter.spec)
        reduced = axes.rows + axes.columns if axes else tuple(range(len(parameter.spec.dims)))
        settings = {
            "whole": _span(parameter, reduced),
            "factors": axes and (_span(parameter, axes.rows), _span(parameter, axes.columns)),
            "decay": parameter.decay,
            "beta1": config.beta1,
            "epsilons": (config.ada_epsilon1, config.ada_epsilon2),
        }
        tasks.append(Task(parameter.split, own, settings, group_of(parameter.name)))
    return run_tasks(mesh, _adafactor, step, tasks)


def _span(parameter: Parameter, axes: tuple[int, ...]) -> _Span:
    size = math.prod(parameter.spec.shape[axis] for axis in axes)
    return _Span(axes, tuple(parameter.split.dims[axis] for axis in axes), size)
