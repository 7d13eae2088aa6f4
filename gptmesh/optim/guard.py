"""Counting the updates that are skipped as non-finite, and float16's dynamic loss scale."""

from collections.abc import Mapping

from gptmesh.config import Config
from gptmesh.runtime import tf

# Saved with the slots. These are the values of a new run.
INITIAL_STATE = {
    "guard/skipped_steps": 0.0,
    "guard/skipped_in_a_row": 0.0,
    "guard/steps_at_scale": 0.0,
    "guard/loss_scale": 2.0**15,
}
GROWTH_INTERVAL = 1000
_LARGEST_SCALE = 2.0**24


def loss_scale(config: Config, state: Mapping[str, tf.Tensor]) -> tf.Tensor:
    return state["guard/loss_scale"] if config.precision == "float16" else tf.constant(1.0)


def next_state(
    config: Config, state: Mapping[str, tf.Tensor], finite: tf.Tensor
) -> dict[str, tf.Tensor]:
    """The scale halves at an overflow, and doubles after a long stretch without one."""
    scale, steps = state["guard/loss_scale"], state["guard/steps_at_scale"] + 1
    grow = steps >= GROWTH_INTERVAL
    if config.precision == "float16":
        factor = tf.where(finite, tf.where(grow, 2.0, 1.0), 0.5)
        scale = tf.clip_by_value(scale * factor, 1.0, _LARGEST_SCALE)
    return {
        "guard/skipped_steps": state["guard/skipped_steps"] + tf.where(finite, 0.0, 1.0),
        "guard/skipped_in_a_row": tf.where(finite, 0.0, state["guard/skipped_in_a_row"] + 1),
        "guard/steps_at_scale": tf.where(finite & ~grow, steps, 0.0),
        "guard/loss_scale": scale,
    }
