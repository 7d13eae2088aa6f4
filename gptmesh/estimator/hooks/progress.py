"""A progress bar on a terminal, and plain lines anywhere else."""

import logging
import math
from collections.abc import Mapping

from tqdm import tqdm

from gptmesh.estimator.hooks.base import Hook
from gptmesh.estimator.hooks.state import TrainState
from gptmesh.mesh.processes import peers

logger = logging.getLogger(__name__)


class Progress(Hook):
    _bar: tqdm | None = None

    def before_training(self, state: TrainState) -> None:
        self._bar = tqdm(
            initial=state.step,
            total=state.config.train_steps,
            bar_format="{n_fmt}/{total_fmt} |{bar}| {remaining} left{postfix}",
            dynamic_ncols=True,
            disable=None if peers.is_chief() else True,
            leave=False,
        )

    def after_step(self, state: TrainState) -> None:
        assert self._bar is not None
        self._bar.update()

    def show(self, state: TrainState, line: Mapping[str, float]) -> None:
        config, speed = state.config, line["tokens_per_second"]
        text = (
            f"loss {line['loss']:.4f}, {speed:,.0f} tokens/s, "
            f"{line['flops_per_second'] / 1e9:,.0f} GFLOP/s, "
            f"data wait {line['data_wait_share']:.0%}"
        )
        if self._bar is not None and not self._bar.disable:
            self._bar.set_postfix_str(text, refresh=False)
            return
        seconds = (config.train_steps - state.step) * config.train_batch_size * config.n_ctx / speed
        left = tqdm.format_interval(seconds) if math.isfinite(seconds) else "?"
        logger.info("step %d/%d: %s, %s left", state.step, config.train_steps, text, left)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
