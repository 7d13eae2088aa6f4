"""A whole training run: claim its folder, set it up, and take any steps that are left."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from gptmesh import storage
from gptmesh.cluster.job import Job
from gptmesh.config import Config, ConfigValues, is_run_folder
from gptmesh.data.readers.containers import Source
from gptmesh.errors import InputError, option
from gptmesh.interop.formats import check_exportable
from gptmesh.mesh.native import describe_device
from gptmesh.plan.mesh_choice import Auto
from gptmesh.report import summarize
from gptmesh.report.history import read_history
from gptmesh.runs.folder import claimed_by_job, lies_in
from gptmesh.runs.trackers import require_trackers
from gptmesh.training.run_setup import Run, out_of_patience, refuse_idle_changes, set_up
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

    def summary(self, with_metrics: bool = True) -> str:
        text = summarize(self.model_path, self.step) if with_metrics else ""
        stopped = f"Stopped at step {self.step}: {self.stop_reason}.\n"
        return text + (stopped if self.stop_reason else "")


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
    with job.depending_on_others(), claimed_by_job(given, job, new, keep_text=not data):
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


def _train(run: Run, hooks: Sequence["Hook"], profile: bool) -> TrainResult:
    config, first = run.config, run.start.step
    run.job.from_chief("the trackers", lambda: require_trackers(config))
    if config.export_on_best:
        check_exportable(config.export_on_best, config, run.tokenizer)
    reason, ending = None, ""
    if first >= config.train_steps:
        key = "train_epochs" if config.train_epochs else "train_steps"
        key = "min_train_steps" if config.train_epochs and first == config.min_train_steps else key
        ending = f'The run is already at step {first}. Raise "{key}" to go on.'
    elif reason := out_of_patience(config, run.start.memory):
        ending = 'The run has stopped early. Raise "early_stopping_patience" to go on.'
    if ending:
        if run.resumed_config:
            refuse_idle_changes(config, run.resumed_config, run.has_other_data, ending)
        logger.info("%s", ending)
        metrics = _logged(config, first)
        if config.judges_answers and metrics.get("step", first) < first:  # A reward failed there.
            logger.warning(
                "Step %d was never validated, so `best` may be out of date. "
                "`gptmesh eval %s --watch` mends that, with the run's --plugin if it has one.",
                *(first, config.model_path),
            )
        return TrainResult(config.model_path, first, 0, reason, None, metrics)
    # Imported here so that bad input is refused before TensorFlow loads.
    with waiting("Importing Mesh TensorFlow"):
        from gptmesh.training.loop import take_steps

    state = take_steps(run, hooks, profile)
    step, evaluation = state.step, state.evaluation
    metrics = {"step": step, **evaluation} if evaluation else _logged(config, step)
    metrics["train_loss"] = state.figures["loss"]
    return TrainResult(
        config.model_path, step, step - first, state.stop_reason, state.signal, metrics
    )


def _logged(config: Config, step: int) -> dict[str, float]:
    try:
        return read_history(config.model_path).last_metrics(step)
    except InputError:  # A damaged log does not fail a run.
        return {}
