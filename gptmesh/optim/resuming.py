"""The values that weights, slots and the optimizer's counters start a session with."""

import logging
from collections.abc import Callable

import numpy as np

from gptmesh.config import Config
from gptmesh.model.weights import Region, Weights, weight_specs
from gptmesh.optim.slots import slot_dims

logger = logging.getLogger(__name__)

# Saved with the slots. These are the values of a new run.
COUNTERS = {
    "guard/skipped_steps": 0.0,
    "guard/skipped_in_a_row": 0.0,
    "guard/steps_at_scale": 0.0,
    "guard/loss_scale": 2.0**15,
    "guard/first_update": 0.0,  # How many updates had been made when the slots were last zero.
}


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
    values = {name: value for name, value in COUNTERS.items() if name not in held}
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
