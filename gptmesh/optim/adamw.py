"""AdamW, with decoupled weight decay."""

from collections.abc import Sequence

from gptmesh.config import Config
from gptmesh.mesh.kernel import kernel
from gptmesh.runtime import tf

SLOTS = ("adam_m", "adam_v")


def coefficients(
    config: Config, rate: tf.Tensor, gradient_factor: tf.Tensor, n_updates: tf.Tensor
) -> tf.Tensor:
    """The numbers that change from step to step. `n_updates` includes the coming one."""
    betas = tf.constant([config.beta1, config.beta2], tf.float64)
    corrections = 1 / (1 - betas**n_updates) if config.bias_correction else tf.ones_like(betas)
    return tf.concat([[rate, gradient_factor], tf.cast(corrections, tf.float32)], 0)


@kernel
def _adamw(
    step: tf.Tensor,
    apply: tf.Tensor,
    slices: Sequence[tuple[tf.Tensor, tf.Variable, tf.Variable, tf.Variable]],
    *,
    decays: tuple[float, ...],
    betas: tuple[float, float],
    epsilon: float,
) -> tf.Tensor:
    rate, gradient_factor, m_correction, v_correction = tf.unstack(step)
    writes = []
    for (gradient, weight, m, v), decay in zip(slices, decays, strict=True):
        gradient *= gradient_factor
        new_m = tf.where(apply, betas[0] * m + (1 - betas[0]) * gradient, m)
        new_v = tf.where(apply, betas[1] * v + (1 - betas[1]) * tf.square(gradient), v)
        direction = new_m * m_correction / (tf.sqrt(new_v * v_correction) + epsilon)
        new_weight = tf.where(apply, weight - rate * (direction + decay * weight), weight)
        with tf.control_dependencies([new_weight]):
            writes += [weight.assign(new_weight), m.assign(new_m), v.assign(new_v)]
    with tf.control_dependencies(writes):
        return tf.identity(apply)


def update(
    config: Config,
    step: tf.Tensor,
    apply: tf.Tensor,
    slices: Sequence[tuple[tf.Tensor, ...]],
    decays: Sequence[bool],
) -> tf.Tensor:
    """Updates slices of one device, each (gradient, weight, m, v), in place and in one call."""
    return _adamw(
        step,
        apply,
        slices,
        decays=tuple(config.weight_decay * decayed for decayed in decays),
        betas=(config.beta1, config.beta2),
        epsilon=config.epsilon,
    )
