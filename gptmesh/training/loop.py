"""The steps of a run that is set up: its model, its hooks, and the Estimator."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from gptmesh import ownership, storage
from gptmesh.config import write_run_config
from gptmesh.data import Corpus
from gptmesh.errors import InputError
from gptmesh.estimator.hooks.base import Hook
from gptmesh.estimator.hooks.state import TrainState
from gptmesh.evaluator.validation import Validation
from gptmesh.language_model import LanguageModel
from gptmesh.mesh.session import make_mesh
from gptmesh.model.weights import count_parameters
from gptmesh.runs.checkpoint import TOKENIZER
from gptmesh.runs.checkpoints import Checkpoints
from gptmesh.runs.folder import has_own_validation, note_owner, settle_claim
from gptmesh.runs.journal import Journal
from gptmesh.runs.reference import keep_reference
from gptmesh.runs.trackers import reporting
from gptmesh.training.hooks.evaluation import EvaluationHook, SampleHook
from gptmesh.training.hooks.log import LogHook, RateJumpHook
from gptmesh.training.hooks.profile import profile_hook
from gptmesh.training.hooks.stopping import DivergenceHook, InterruptionHook
from gptmesh.training.on_policy import OnPolicy
from gptmesh.training.run_setup import Run, report_changes

logger = logging.getLogger(__name__)


def take_steps(run: Run, extra_hooks: Sequence[Hook], profile: bool) -> TrainState:
    job, config, first, folder = run.job, run.config, run.start.step, run.config.model_path
    with contextlib.ExitStack() as stack:
        model = LanguageModel(config, run.tokenizer, run.start, job)
        stack.callback(model.close)
        corpus = run.corpus
        source = corpus if isinstance(corpus, Corpus) else OnPolicy(model, corpus, first)
        validation = Validation(model, corpus if isinstance(corpus, Corpus) else None)
        if evaluates := validation.has_data and config.eval_steps != 0:
            validation.check_best_metric()
        elif config.early_stopping_patience:
            raise InputError(
                f'{config.source}: "early_stopping_patience" needs evaluation during training. '
                'Give validation data, and leave "eval_steps" above 0.'
            )
        job.from_chief("the description", lambda: _write_description(run))
        _announce(run)
        if evaluates and (config.is_on_policy or has_own_validation(folder)):
            validation.note_if_partial()
        wants_evaluation = config.eval_every or config.eval_every_secs or config.export_on_best
        if wants_evaluation and not validation.has_data:
            logger.warning("There is no validation data, so nothing is evaluated or kept as best.")
        journal = Journal(folder if job.is_chief else None, first or -1)
        if job.is_chief:
            note_owner(folder)
            settle_claim(folder)
        interruption = stack.enter_context(InterruptionHook())
        hooks = [interruption, LogHook(config, journal, stack), DivergenceHook()]
        if isinstance(source, OnPolicy):  # The log needs its metrics.
            hooks.insert(0, source)
        if job.is_chief:
            journal.trackers = stack.enter_context(reporting(config, resumed=first > 0))
        if run.resumed_config:
            hooks.append(RateJumpHook(run.resumed_config))
        if evaluates:
            hooks.append(EvaluationHook(run, validation, journal))
        if config.asks_for_samples and run.tokenizer and not config.mlm_training:
            hooks.append(SampleHook(config, model, journal))
        if profile and job.is_chief:
            hooks.insert(0, profile_hook(stack))
        rows = make_mesh(config, config.layout_rules, job).own_rows(config.train_batch_size)
        batches = (
            _batches(source, first, rows) if isinstance(source, Corpus) else source.batches(rows)
        )
        model.estimator.train(lambda: batches, [*hooks, *extra_hooks])
        state = interruption.state
        state.signal = state.signal or interruption.signal
        return state


def _batches(corpus: Corpus, step: int, rows: range | None) -> Iterator[tuple[dict[str, Any], Any]]:
    """From `step` on. Each batch is read while the step before it runs."""
    with ThreadPoolExecutor(1, "input") as reader:
        coming = reader.submit(corpus.train_batch, step, rows)
        while True:
            batch, step = coming.result(), step + 1
            coming = reader.submit(corpus.train_batch, step, rows)
            yield batch.features, batch.labels


def _write_description(run: Run) -> None:
    folder = run.config.model_path
    if not run.start.step:  # It may be from an attempt with other settings.
        ownership.remove_within(Checkpoints(folder, "best").folder, ownership.CHECKPOINTS)
    keep_reference(run.config, run.start)
    write_run_config(folder, run.config)
    if run.tokenizer:
        run.tokenizer.save(storage.join(folder, TOKENIZER))


def _announce(run: Run) -> None:
    config, step, job = run.config, run.start.step, run.job
    if run.note_on_tokens:
        logger.info("%s", run.note_on_tokens)
    if run.resumed_config:
        report_changes(config, run.resumed_config, run.has_other_data)
    total, trainable = count_parameters(config), count_parameters(config, trainable_only=True)
    trained = f" ({trainable:,} trained)" if trainable != total else ""
    spread = f", over {job.size} processes" if job.size > 1 else ""
    logger.info(
        'Model: %s parameters%s. Mesh: "%s", layout "%s"%s.',
        *(f"{total:,}", trained, config.mesh_shape, config.layout or "", spread),
    )
    if config.auto_precision:
        is_kept = run.resumed_config and run.resumed_config.precision == config.precision
        why = "keeps from the checkpoint" if is_kept else "chose for this machine"
        logger.info('Precision: %s, which "auto" %s.', config.precision, why)
    if config.rounds_weights and not config.lora_rank:
        logger.info(
            'All weights are trained, so "weight_dtype" applies only once this run is loaded.'
        )
    if step:
        logger.info("Resuming %s at step %d.", config.model_path, step)
    else:
        stored = Checkpoints(config.model_path).is_finished(0)
        source = config.init_from or ("its imported weights" if stored else "random weights")
        logger.info("Starting %s from %s.", config.model_path, source)
        if run.tokenizer:
            run.corpus.log_examples(run.tokenizer)
    if isinstance(run.corpus, Corpus):
        run.corpus.log_notes(run.tokenizer)
    for note in run.notes:
        logger.warning("%s", note)
