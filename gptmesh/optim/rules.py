"""The update rules: AdamW, Adafactor and a plug-in's. Muon has a file of its own."""

import math
from collections.abc import Callable, Generator, Hashable
from typing import Any, NamedTuple

from gptmesh.config import Config
from gptmesh.config.plugins import registered
from gptmesh.errors import InputError
from gptmesh.kernels.operation import Kernels, like
from gptmesh.mesh.fused import Sum
from gptmesh.mesh.placement import PlacementMesh
from gptmesh.mesh.shim import mtf, tf
from gptmesh.ops.custom import checked
from gptmesh.optim import muon
from gptmesh.optim.parameter import Parameter, Step, Tensors, map_slices
from gptmesh.optim.slots import matrix_axes

_FORGETTING_EXPONENT = -0.8  # Adafactor's.


def numbers(config: Config, rule: str, schedule: tf.Tensor, n_updates: tf.Tensor) -> list[Any]:
    """What a rule finds in `Step.numbers`, after the factor for the gradient."""
    rate = (config.muon_lr if rule == "muon" else config.lr) * schedule
    if rule == "muon":
        return [rate]
    if rule == "adam":
        betas = config.beta1, config.beta2
        return [rate, *(1 / (1 - x**n_updates) if config.bias_correction else 1.0 for x in betas)]
    return [rate, n_updates**_FORGETTING_EXPONENT if rule == "adafactor" else n_updates]


def update(
    config: Config, mesh: PlacementMesh, rule: str, step: Step, arguments: Tensors
) -> Tensors:
    """From each parameter's gradient, weight and slots, its new weight and slots."""
    if rule == "muon":
        return muon.update(config, mesh, step, arguments)
    if rule == "adam":
        shared = {"betas": (config.beta1, config.beta2), "epsilon": config.epsilon}
        return map_slices(
            mesh, _adamw, step, arguments, lambda p: {"decay": p.decay, **shared}, _native_adamw
        )
    if rule == "adafactor":
        return map_slices(mesh, _adafactor, step, arguments, lambda p: _adafactor_of(config, p))
    call = registered("optimizer")[rule].function
    return map_slices(mesh, _custom, step, arguments, lambda p: {"call": call, "decay": p.decay})


def _adamw(
    step: Step,
    gradient: tf.Tensor,
    weight: tf.Tensor,
    m: tf.Tensor,
    v: tf.Tensor,
    *,
    decay: float,
    betas: tuple[float, float],
    epsilon: float,
) -> list[tf.Tensor]:
    gradient_factor, rate, m_correction, v_correction = tf.unstack(step.numbers)
    gradient *= gradient_factor
    m = tf.where(step.apply, betas[0] * m + (1 - betas[0]) * gradient, m)
    v = tf.where(step.apply, betas[1] * v + (1 - betas[1]) * tf.square(gradient), v)
    direction = m * m_correction / (tf.sqrt(v * v_correction) + epsilon)
    return [tf.where(step.apply, weight - rate * (direction + decay * weight), weight), m, v]


def _native_adamw(
    kernels: Kernels,
    step: Step,
    gradient: tf.Tensor,
    *state: tf.Tensor | tf.Variable,
    decay: float,
    betas: tuple[float, float],
    epsilon: float,
) -> list[tf.Tensor]:
    weight, m, v = state
    inputs = {"gradient": gradient, **step._asdict(), "weight": weight, "m": m, "v": v}
    results = [like(step.apply), *(like(x) for x in state if not isinstance(x, tf.Variable))]
    settings = {"beta1": betas[0], "beta2": betas[1], "epsilon": epsilon, "decay": decay}
    done, *values = kernels.run("adamw", inputs, results, **settings)
    return [done if isinstance(x, tf.Variable) else values.pop(0) for x in state]


class _Span(NamedTuple):
    """Some axes of a weight, and how many elements they span in the whole, without padding."""

    axes: tuple[int, ...]
    dims: tuple[mtf.Dimension, ...]
    size: int

    def mean(self, x: tf.Tensor) -> Generator[Sum, tf.Tensor, tf.Tensor]:
        return (yield Sum(tf.reduce_sum(x, self.axes, keepdims=True), self.dims)) / self.size


def _adafactor_of(config: Config, parameter: Parameter) -> dict[str, Hashable]:
    def span(axes: tuple[int, ...]) -> _Span:
        size = math.prod(parameter.spec.shape[axis] for axis in axes)
        return _Span(axes, tuple(parameter.split.dims[axis] for axis in axes), size)

    axes = matrix_axes(parameter.spec) if parameter.spec.decays else None
    return {
        "whole": span(axes.rows + axes.columns if axes else tuple(range(len(parameter.spec.dims)))),
        "factors": axes and (span(axes.rows), span(axes.columns)),
        "decay": parameter.decay,
        "beta1": config.beta1,
        "epsilons": (config.ada_epsilon1, config.ada_epsilon2),
    }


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
) -> Generator[Sum, tf.Tensor, list[tf.Tensor]]:
    """Shazeer and Stern (2018), with the schedule's rate as the relative step size."""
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
    return [tf.where(step.apply, new, old) for new, old in pairs]


def _custom(
    step: Step, gradient: tf.Tensor, *state: tf.Tensor, call: Callable[..., Any], decay: float
) -> list[tf.Tensor]:
    """A plug-in's rule, which treats each element of a weight alone."""
    gradient_factor, rate, n_updates = tf.unstack(step.numbers)
    weight, *slots = state
    results = call(
        weight, gradient * gradient_factor, *slots, lr=rate, step=n_updates, weight_decay=decay
    )
    results = tf.nest.flatten(results)
    if len(results) != len(state):
        raise InputError(
            f"The plug-in's optimizer returned {len(results)} values. Return the new weight, "
            f"then each of its {len(slots)} slots."
        )
    pairs = zip(results, state, strict=True)
    return [tf.where(step.apply, checked(call, new, old.shape), old) for new, old in pairs]
