"""Hooks that report on training: its metrics and progress, and a jump in its rate."""

import contextlib
import json
import logging
import math
import sys
import time
from collections.abc import Mapping

from tqdm import tqdm

from gptmesh.cluster.machine import memory_in_use
from gptmesh.config import Config
from gptmesh.estimator.hooks.base import Every, Hook, PeriodicHook
from gptmesh.estimator.hooks.state import TrainState
from gptmesh.objectives import objective_of
from gptmesh.optim.optimizer import rate_share
from gptmesh.plan.layer_costs import flops_per_token
from gptmesh.runs.journal import Journal
from gptmesh.runtime import tf
from gptmesh.training.notebook import is_showing_messages

logger = logging.getLogger(__name__)


_SCHEDULE_KEYS = ("warmup_steps", "lr_decay", "lr_decay_end", "lr_decay_share", "lr_final_share")


def _mark(state: TrainState) -> tuple[int, float, float]:
    """The step, and clocks of the seconds spent training and waiting for data."""
    return state.step, time.perf_counter() - state.seconds_paused, state.seconds_waiting


def _describe(config: Config, line: Mapping[str, float]) -> str:
    # GRPO's loss is near 0 however well it goes, so the reward takes its place.
    parts = [f"reward {line['reward']:.3f}" if "reward" in line else f"loss {line['loss']:.4f}"]
    if config.is_on_policy:
        parts += [
            f"{line['answer_tokens']:.0f} tokens an answer",
            f"{line['truncated_share']:.0%} cut off",
            f"entropy {line['entropy']:.2f}",
            f"lr {line['lr']:.3g}",
            f"{line['answers_per_second']:,.1f} answers/s",
        ]
    else:
        parts += [
            f"lr {line['lr']:.3g}",
            f"{line['tokens_per_second']:,.0f} tokens/s",
            f"{line['flops_per_second'] / 1e9:,.0f} GFLOP/s",
            f"data wait {line['data_wait_share']:.0%}",
        ]
    others = [name for name in objective_of(config).metrics if name != "loss"]
    return ", ".join(parts + [f"{name.replace('_', ' ')} {line[name]:.3f}" for name in others])


class LogHook(PeriodicHook):
    """Logs the step's loss, rate and norms, and the speed and shares since the previous line.

    It shows them in a progress bar on a terminal or in a notebook, and as lines anywhere else.
    """

    def __init__(self, config: Config, journal: Journal, cleanup: contextlib.ExitStack) -> None:
        super().__init__(Every(config.log_every, config.log_every_secs))
        self._journal, self._cleanup = journal, cleanup
        self._flops_per_token = flops_per_token(config)

    def before_training(self, state: TrainState) -> None:
        self._mark, self._first_step = _mark(state), state.step + 1
        in_cell = is_showing_messages()
        self._bar = tqdm(
            initial=state.step,
            total=state.config.train_steps,
            bar_format="{n_fmt}/{total_fmt} |{bar}| {remaining} left{postfix}",
            file=sys.stdout if in_cell else sys.stderr,  # A cell shows stderr as an error.
            dynamic_ncols=not in_cell,
            disable=(False if in_cell else None) if state.job.is_chief else True,
            leave=False,
        )
        self._cleanup.callback(self._bar.close)

    def after_step(self, state: TrainState) -> None:
        counts = state.memory.setdefault("clipping", {"steps": 0, "clipped": 0})
        counts["steps"] += 1
        counts["clipped"] += int(state.figures["clipped"])
        super().after_step(state)
        self._bar.update()
        if state.step == self._first_step:  # It includes compiling, so it is not timed.
            self._mark = _mark(state)

    def act(self, state: TrainState) -> None:
        # Read the clock first: this call's own time is later subtracted as a pause.
        before, self._mark = self._mark, _mark(state)
        config, counts, norms = state.config, state.memory.pop("clipping"), state.weight_norms()
        steps, seconds, waiting = (now - then for now, then in zip(self._mark, before, strict=True))
        if not steps:
            seconds = math.nan
        rows_per_second = steps * config.train_batch_size / seconds
        line = {k: v for k, v in state.figures.items() if k not in ("clipped", "skipped_in_a_row")}
        line |= {
            "skipped_steps": int(line["skipped_steps"]),
            "weight_norm": math.hypot(*norms.values()),
            "clipped_share": counts["clipped"] / counts["steps"],
            **self._speeds(config, rows_per_second, waiting / seconds),
            "memory_bytes": memory_in_use(),
        }
        if config.log_grads:
            line |= {f"weight_norm/{name}": norm for name, norm in norms.items()}
        self._journal.metrics(state.step, "train", line)
        self._show(state, line, rows_per_second)

    def _speeds(self, config: Config, rows_per_second: float, wait: float) -> dict[str, float]:
        if config.is_on_policy:  # A step's wait for data is then its sampling and scoring.
            return {"answers_per_second": rows_per_second, "sampling_share": wait}
        tokens = rows_per_second * config.n_ctx
        flops = tokens * self._flops_per_token
        return {"tokens_per_second": tokens, "flops_per_second": flops, "data_wait_share": wait}

    def _show(self, state: TrainState, line: Mapping[str, float], rows_per_second: float) -> None:
        config, text = state.config, _describe(state.config, line)
        if not self._bar.disable:
            self._bar.set_postfix_str(text, refresh=False)
            return
        seconds = (config.train_steps - state.step) * config.train_batch_size / rows_per_second
        left = tqdm.format_interval(seconds) if math.isfinite(seconds) else "?"
        logger.info("step %d/%d: %s, %s left", state.step, config.train_steps, text, left)


class RateJumpHook(Hook):
    """Warns, before the first step, if a resumed run's learning rate leaves its old schedule."""

    def __init__(self, resumed_config: Config) -> None:
        self._before = resumed_config

    def begin(self) -> None:
        super().begin()
        step = tf.compat.v1.train.get_global_step()
        self._shares = [rate_share(config, step) for config in (self._before, self._state.config)]

    def before_training(self, state: TrainState) -> None:
        before, now = self._before, state.config
        old_share, new_share = state.session.run(self._shares)
        for peak in ("lr", "muon_lr") if before.opt_name == now.opt_name == "muon" else ("lr",):
            old, new = getattr(before, peak) * old_share, getattr(now, peak) * new_share
            if math.isclose(old, new, rel_tol=0.01):
                continue
            kept = {key: getattr(before, key) for key in (peak, *_SCHEDULE_KEYS)}
            if before.train_steps != now.train_steps and before.lr_decay != "none":
                kept["lr_decay_end"] = before.lr_decay_end or before.train_steps
            undo = {key: value for key, value in kept.items() if value != getattr(now, key)}
            logger.warning(
                "The learning rate%s jumps from %.3g to %.3g at step %d. To avoid that, set %s.",
                *(" of Muon" if peak == "muon_lr" else "", old, new, state.step + 1),
                " and ".join(f'"{key}" to {json.dumps(value)}' for key, value in undo.items()),
            )
