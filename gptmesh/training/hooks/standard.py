"""The hooks that a config asks for, in the order in which they run."""

import contextlib

from gptmesh.estimator.hooks.base import Every, Hook
from gptmesh.evaluator.validation import Validation
from gptmesh.language_model import LanguageModel
from gptmesh.runs.best import BestKeeper
from gptmesh.runs.journal import Journal
from gptmesh.runs.trackers import reporting
from gptmesh.training.hooks.evaluation import EvaluationHook, SampleHook, extra_evaluation_steps
from gptmesh.training.hooks.log import LogHook, Progress, RateJumpHook
from gptmesh.training.hooks.stopping import DivergenceHook, EarlyStoppingHook
from gptmesh.training.run_setup import Run


def standard_hooks(
    run: Run,
    model: LanguageModel,
    validation: Validation | None,
    journal: Journal,
    cleanup: contextlib.ExitStack,
) -> list[Hook]:
    config = run.config
    if run.job.is_chief:
        journal.trackers = cleanup.enter_context(reporting(config, resumed=run.start.step > 0))

    def own_period_or_checkpoints(steps: int | None, seconds: float | None) -> Every:
        if steps or seconds:
            return Every(steps, seconds)
        return Every(config.steps_per_checkpoint, config.checkpoint_every_secs)

    progress = cleanup.enter_context(contextlib.closing(Progress()))
    log_period = Every(config.log_every, config.log_every_secs)
    hooks: list[Hook] = [LogHook(log_period, journal, progress.show), progress, DivergenceHook()]
    if run.resumed_config:
        hooks.append(RateJumpHook(run.resumed_config))
    if validation:
        every = own_period_or_checkpoints(config.eval_every, config.eval_every_secs)
        extra_steps = extra_evaluation_steps(config, run.corpus)
        best = BestKeeper(config, run.tokenizer, run.job)
        hooks.append(evaluation := EvaluationHook(every, extra_steps, validation, journal, best))
        if config.early_stopping_patience:
            hooks.append(EarlyStoppingHook(evaluation))
    if run.takes_samples:
        every = own_period_or_checkpoints(config.sample_every, config.sample_every_secs)
        hooks.append(SampleHook(every, model, journal))
    return hooks
