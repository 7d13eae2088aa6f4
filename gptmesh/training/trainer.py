"""A whole training run: set it up, choose its hooks, and run the Estimator."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from gptmesh import storage
from gptmesh.cluster.job import Job
from gptmesh.config import Config, ConfigValues, is_run_folder
from gptmesh.data import Corpus
from gptmesh.data.readers.containers import Source
from gptmesh.errors import InputError, option
from gptmesh.interop.formats import check_exportable
from gptmesh.mesh.native import describe_device
from gptmesh.model.weights import count_parameters
from gptmesh.plan.mesh_choice import Auto
from gptmesh.report.history import read_history
from gptmesh.runs.checkpoints import Checkpoints
from gptmesh.runs.folder import claimed_by_job, has_own_validation, settle_claim
from gptmesh.runs.links import lies_in, note_owner
from gptmesh.runs.trackers import require_trackers
from gptmesh.training.resuming import refuse_idle_changes, report_changes
from gptmesh.training.run_setup import Run, set_up
from gptmesh.waiting import waiting

if TYPE_CHECKING:
    from gptmesh.estimator.hooks.base import Hook

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TrainResult:
    model_path: str
    step: int
    steps_taken: int = 0
    stop_reason: str | None = None  # Why it ended before `train_steps`.
    signal: int | None = None  # The signal that interrupted it.
    # The last validation's metrics with its "step", and "train_loss".
    metrics: dict[str, float] = dataclasses.field(default_factory=dict, hash=False)


def train(
    job: Job,
    given: ConfigValues,
    data: Sequence[Source] = (),
    hooks: Sequence["Hook"] = (),
    new: bool = False,
    profile: bool = False,
    auto: Auto | None = None,
    eval_data: Sequence[Source] = (),
) -> TrainResult:
    """`job` and `given` come from `join_to_train`."""
    if new:
        _require_inputs_outside(given, [x for x in (*data, *eval_data) if isinstance(x, str)])
    deferred = []
    if job.size > 1:
        from gptmesh.training.hooks.stopping import DeferredFailureHook

        hooks = deferred = [DeferredFailureHook(hook) for hook in hooks]
    logger.info("%s", describe_device(given.values.get("precision")), extra={"heading": True})
    with job.depending_on_others(), contextlib.ExitStack() as stack:
        stack.enter_context(claimed_by_job(given, job, new, keep_text=not data))
        result = _train(set_up(job, given, data, auto, eval_data), hooks, profile)
        job.barrier()
    for hook in deferred:
        if hook.failure:
            raise hook.failure
    return result


def _require_inputs_outside(given: ConfigValues, files: Sequence[str]) -> None:
    """--new moves the whole run folder aside."""
    folder, keys, flag = given.model_path, given.values, option("new", True)
    named = [keys.get(key) for key in ("init_from", "teacher", "chat_template", "lambada_path")]
    if files and not keys.get("init_from"):
        named.append(keys.get("tokenizer"))
    named += [ref.name for ref in keys.get("datasets", ())]
    for path in filter(None, [*named, *files]):
        if lies_in(path, folder) and storage.glob(path) and is_run_folder(folder):
            raise InputError(
                f"{path}: is needed for the new run, and {flag} would move it aside with the old "
                f'one. Drop {flag}, and set "model_path" to another folder.'
            )


def train_batches(
    corpus: Corpus, first_step: int, rows: range | None = None
) -> Iterator[tuple[dict[str, Any], Any]]:
    """Each batch is read while the step before it runs."""
    with ThreadPoolExecutor(1, "input") as reader:
        step, coming = first_step, reader.submit(corpus.train_batch, first_step, rows)
        while True:
            batch, step = coming.result(), step + 1
            coming = reader.submit(corpus.train_batch, step, rows)
            yield batch.features, batch.labels


def _train(run: Run, extra_hooks: Sequence["Hook"], profile: bool) -> TrainResult:
    job, config, first = run.job, run.config, run.start.step
    job.from_chief("the trackers", lambda: require_trackers(config))
    if config.export_on_best:
        check_exportable(config.export_on_best, config, run.tokenizer)
    if first >= config.train_steps:
        key = "train_epochs" if config.train_epochs else "train_steps"
        _say_it_is_over(run, f'The run is already at step {first}. Raise "{key}" to go on.')
        return TrainResult(config.model_path, first, metrics=_logged_metrics(config, first))
    # Imported here so that bad input is refused before TensorFlow loads.
    with waiting("Importing Mesh TensorFlow"):
        from gptmesh.evaluator.validation import Validation
        from gptmesh.language_model import LanguageModel
        from gptmesh.mesh.session import make_mesh
        from gptmesh.runs.journal import Journal, NoJournal
        from gptmesh.training.hooks.profile import ProfileHook
        from gptmesh.training.hooks.standard import standard_hooks
        from gptmesh.training.hooks.stopping import InterruptionHook, out_of_patience

    if reason := out_of_patience(config, run.start.memory):
        _say_it_is_over(run, 'The run has stopped early. Raise "early_stopping_patience" to go on.')
        metrics = _logged_metrics(config, first)
        return TrainResult(config.model_path, first, stop_reason=reason, metrics=metrics)
    with contextlib.ExitStack() as stack:
        model = stack.enter_context(
            contextlib.closing(LanguageModel(config, run.tokenizer, run.start, job))
        )
        validation = Validation(model, run.corpus)
        evaluates = validation.has_data and config.eval_steps != 0
        if config.early_stopping_patience and not evaluates:
            raise InputError(
                f'{config.source}: "early_stopping_patience" needs evaluation during training. '
                'Give validation data, and leave "eval_steps" above 0.'
            )
        if evaluates:
            validation.check_best_metric()
        run.write_description()
        if run.resumed_config:
            report_changes(config, run.resumed_config, run.has_other_data)
        _announce(config, first, job)
        if run.tokenizer and not first:
            run.corpus.log_examples(run.tokenizer)
        run.corpus.log_notes(run.tokenizer)
        for note in run.notes:
            logger.warning("%s", note)
        if evaluates and has_own_validation(config.model_path):
            validation.note_if_partial()
        wants_evaluation = config.eval_every or config.eval_every_secs or config.export_on_best
        if wants_evaluation and not validation.has_data:
            logger.warning("There is no validation data, so nothing is evaluated or kept as best.")
        journal = Journal(config.model_path, first or -1) if job.is_chief else NoJournal()
        stack.callback(journal.close)
        if job.is_chief:
            note_owner(config.model_path)
            settle_claim(config.model_path)
        interruption = stack.enter_context(InterruptionHook())
        hooks = standard_hooks(run, model, validation if evaluates else None, journal, stack)
        hooks += [ProfileHook()] if profile and job.is_chief else []
        rows = make_mesh(config, config.layout_rules, job).own_rows(config.train_batch_size)
        hooks += extra_hooks
        model.estimator.train(
            lambda: train_batches(run.corpus, first, rows), [interruption, *hooks]
        )
        state = interruption.state
        if state.evaluation:
            metrics = {"step": state.step, **state.evaluation}
        else:
            metrics = _logged_metrics(config, state.step)
        return TrainResult(
            config.model_path,
            state.step,
            state.step - first,
            state.stop_reason,
            state.signal or interruption.signal,
            metrics | {"train_loss": state.figures["loss"]},
        )


def _logged_metrics(config: Config, step: int) -> dict[str, float]:
    try:
        return read_history(config.model_path).last_metrics(step)
    except InputError:  # A damaged log does not fail a run.
        return {}


def _say_it_is_over(run: Run, ending: str) -> None:
    if run.resumed_config:
        refuse_idle_changes(run.config, run.resumed_config, run.has_other_data, ending)
    logger.info("%s", ending)


def _announce(config: Config, step: int, job: Job) -> None:
    total, trainable = count_parameters(config), count_parameters(config, trainable_only=True)
    trained = f" ({trainable:,} trained)" if trainable != total else ""
    spread = f", over {job.size} processes" if job.size > 1 else ""
    logger.info(
        'Model: %s parameters%s. Mesh: "%s", layout "%s"%s.',
        *(f"{total:,}", trained, config.mesh_shape, config.layout or "", spread),
    )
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
