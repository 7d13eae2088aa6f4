"""AdamW, with decoupled weight decay."""

from collections.abc import Mapping

from gptmesh.config import Config
from gptmesh.kernels.operation import Kernels, like
from gptmesh.mesh.placement import PlacementMesh
from gptmesh.mesh.variables import group_of
from gptmesh.optim.parameter import Parameter
from gptmesh.optim.tasks import PerDevice, Step, Task, run_tasks
from gptmesh.runtime import tf


def numbers(config: Config, schedule: tf.Tensor, n_updates: tf.Tensor) -> list[tf.Tensor]:
    betas = [config.beta1, config.beta2]
    corrections = [1 / (1 - beta**n_updates) if config.bias_correction else 1.0 for beta in betas]
    return [config.lr * schedule, *corrections]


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
    inputs = {
        "gradient": gradient,
        **step._asdict(),
        **dict(zip(("weight", "m", "v"), state, strict=True)),
    }
    results = [like(step.apply), *(like(x) for x in state if not isinstance(x, tf.Variable))]
    settings = {"beta1": betas[0], "beta2": betas[1], "epsilon": epsilon, "decay": decay}
    done, *values = kernels.run("adamw", inputs, results, **settings)
    return [done if isinstance(x, tf.Variable) else values.pop(0) for x in state]


def update(
    config: Config, mesh: PlacementMesh, step: Step, arguments: Mapping[Parameter, list[PerDevice]]
) -> list[list[PerDevice]]:
    settings = {"betas": (config.beta1, config.beta2), "epsilon": config.epsilon}
    tasks = [
        Task(parameter.split, own, {"decay": parameter.decay, **settings}, group_of(parameter.name))
        for parameter, own in arguments.items()
    ]
    return run_tasks(mesh, _adamw, step, tasks, _native_adamw)
