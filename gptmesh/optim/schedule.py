"""The learning rate at each step."""

import math

from gptmesh.config import Config
from gptmesh.runtime import tf

_FINAL_SHARE = 0.1
_REMAINING = {
    "cosine": lambda progress: (1 + tf.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
    "none": tf.ones_like,
}


def learning_rate(config: Config, step: tf.Tensor) -> tf.Tensor:
    """The rate of the update that follows `step` finished ones."""
    done = tf.cast(step, tf.float64)
    progress = tf.minimum(done / max(1, config.lr_decay_end or config.train_steps), 1.0)
    decay = _FINAL_SHARE + (1 - _FINAL_SHARE) * _REMAINING[config.lr_decay](progress)
    warm_up = tf.minimum((done + 1) / max(1, config.warmup_steps), 1.0)
    return tf.cast(config.lr * decay * warm_up, tf.float32)
