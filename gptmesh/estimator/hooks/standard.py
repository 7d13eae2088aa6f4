"""The hooks that a config asks for, in the order in which they run."""

import contextlib

from gptmesh.estimator.hooks.base import Every, Hook
from gptmesh.estimator.hooks.divergence import DivergenceHook
from gptmesh.estimator.hooks.early_stopping import EarlyStoppingHook
from gptmesh.estimator.hooks.evaluation import EvaluationHook
from gptmesh.estimator.hooks.log import LogHook
from gptmesh.estimator.hooks.progress import Progress
from gptmesh.estimator.hooks.samples import SampleHook
from gptmesh.estimator.language_model import LanguageModel
from gptmesh.estimator.run_files.best import BestKeeper
from gptmesh.estimator.run_files.journal import Journal
from gptmesh.estimator.run_setup import Run
from gptmesh.estimator.validation import Validation


def standard_hooks(
    run: Run,
    model: LanguageModel,
    validation: Validation | None,
    journal: Journal,
    cleanup: contextlib.ExitStack,
) -> list[Hook]:
    config = run.config

    def own_period_or_checkpoints(steps: int | None, seconds: float | None) -> Every:
        if steps or seconds:
            return Every(steps, seconds)
        return Every(config.steps_per_checkpoint, config.checkpoint_every_secs)

    progress = cleanup.enter_context(contextlib.closing(Progress()))
    log_period = Every(config.log_every, config.log_every_secs)
    hooks: list[Hook] = [LogHook(log_period, journal, progress.show), progress, DivergenceHook()]
    if validation:
        every = own_period_or_checkpoints(config.eval_every, config.eval_every_secs)
        hooks.append(EvaluationHook(every, validation, journal, BestKeeper(config, run.tokenizer)))
    if config.early_stopping_patience:
        hooks.append(EarlyStoppingHook())
    samples = config.predict_steps or config.sample_every or config.sample_every_secs
    if samples and run.tokenizer and not config.mlm_training:
        every = own_period_or_checkpoints(config.sample_every, config.sample_every_secs)
        hooks.append(SampleHook(every, model, journal))
    return hooks
