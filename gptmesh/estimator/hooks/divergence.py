"""Stopping a run whose updates keep being skipped as non-finite."""

import logging

from gptmesh.errors import RunError
from gptmesh.estimator.hooks.base import Hook
from gptmesh.estimator.hooks.state import TrainState
from gptmesh.estimator.run_files.checkpoints import Checkpoints

logger = logging.getLogger(__name__)


class DivergenceHook(Hook):
    def after_step(self, state: TrainState) -> None:
        in_a_row = int(state.figures["skipped_in_a_row"])
        if in_a_row < state.config.max_skipped_steps:
            if in_a_row:
                logger.warning(
                    "Step %d was skipped: its loss or gradient is not finite.", state.step
                )
            return
        state.wait_for_saves()
        checkpoints = Checkpoints(state.config.model_path)
        good = [step for step in checkpoints.steps() if step < state.step]
        last = f"The last good checkpoint is {checkpoints.path(good[-1])}" if good else None
        raise RunError(
            f"training diverged: {in_a_row} updates in a row, up to step {state.step}, were not "
            f'finite. {last or "There is no checkpoint yet"}. Lower "lr" and train again.'
        )
