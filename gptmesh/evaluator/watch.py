"""The separate evaluator: scores each checkpoint of a run as it appears."""

import contextlib
import logging
import time
from collections.abc import Iterator, Sequence

from gptmesh import ownership, storage
from gptmesh.cluster.job import ONE_PROCESS
from gptmesh.config import Config, is_run_folder, load_config, read_config_values, shipped_configs
from gptmesh.config.run_folder import find_run
from gptmesh.errors import InputError, RunError
from gptmesh.evaluator.validation import Validation
from gptmesh.language_model import LanguageModel
from gptmesh.mesh.precision import for_inference
from gptmesh.plan.mesh_choice import check_machine
from gptmesh.runs.best import BestKeeper
from gptmesh.runs.checkpoint import Checkpoint, DamagedCheckpoint, Snapshot
from gptmesh.runs.checkpoints import Checkpoints
from gptmesh.runs.folder import require_own_links
from gptmesh.runs.journal import METRICS, Journal, read_lines
from gptmesh.runs.lock import is_locked, locked
from gptmesh.runs.sources import initial_snapshot, run_config
from gptmesh.tokenizer import Tokenizer
from gptmesh.waiting import waiting

logger = logging.getLogger(__name__)

POLL_SECONDS = 1.0
RESTART_SECONDS = 600.0  # How long a run may be without its trainer.
_PLAN_KEYS = ("train_steps", "early_stopping_patience")


def watch(model: str, overrides: Sequence[str], initial: bool) -> Iterator[dict[str, float]]:
    """Gives each new checkpoint's step and metrics, and ends after the run's last."""
    if (found := find_run(model)) and found[1] is not None:
        raise InputError(f"{model}: is one checkpoint. Give --watch the run folder.")
    checkpoints = _wait_for_first_checkpoint(model, overrides)
    config = run_config(model, overrides)
    check_machine(config)
    require_own_links(config.model_path)
    folder = storage.join(config.model_path, "evaluator")
    with locked(folder), contextlib.ExitStack() as stack:
        ownership.require_own(storage.join(folder, METRICS), ownership.LOG)
        seen = {line["step"] for line in read_lines(storage.join(folder, METRICS))}
        journal = Journal(folder, max(seen, default=-1))
        evaluator = _Evaluator(config, _saved_tokenizer(checkpoints), journal)
        stack.callback(evaluator.model.close)
        if initial and 0 not in seen and not checkpoints.is_finished(0):
            yield evaluator.score(initial_snapshot(config, ONE_PROCESS))
        trainer = _Trainer(config.model_path)
        while True:
            steps = checkpoints.steps()
            for step in [step for step in steps if step not in seen]:
                seen.add(step)
                try:
                    yield evaluator.score(Checkpoint(checkpoints.path(step)).snapshot())
                except DamagedCheckpoint as fault:
                    reason = fault if checkpoints.is_finished(step) else "it was pruned."
                    logger.warning("Step %d is skipped: %s", step, reason)
            if steps and _is_last(checkpoints, steps[-1], config.model_path):
                return
            trainer.wait()


def _wait_for_first_checkpoint(model: str, overrides: Sequence[str]) -> Checkpoints:
    """The evaluator may start before the trainer has made its folder."""
    names_a_config = model in shipped_configs() or (
        not storage.is_dir(model) and (storage.exists(model) or model.endswith(".json"))
    )
    folder = read_config_values(model, overrides).model_path if names_a_config else model
    checkpoints = Checkpoints(folder)
    if not checkpoints.steps():
        logger.info("Waiting for a checkpoint in %s.", checkpoints.folder)
    trainer = _Trainer(folder)
    while not checkpoints.steps():
        trainer.wait()
    return checkpoints


def _saved_tokenizer(checkpoints: Checkpoints) -> Tokenizer | None:
    """Only a checkpoint holds all the tokenizer's settings. The trainer may prune it meanwhile."""
    tried: list[int] = []
    while (steps := checkpoints.steps()) != tried:
        tried = steps
        for step in reversed(steps):
            with contextlib.suppress(DamagedCheckpoint):
                return Checkpoint(checkpoints.path(step)).tokenizer()
    raise InputError(f"{checkpoints.folder}: no checkpoint is whole. Restore one from a copy.")


class _Trainer:
    """The trainer counts as alive while it holds the lock or, on another machine, keeps logging."""

    def __init__(self, folder: str) -> None:
        self._folder, self._log_size, self._seen_at = folder, 0, time.monotonic()

    def wait(self) -> None:
        folder, log = self._folder, storage.join(self._folder, METRICS)
        size = storage.size(log) if storage.exists(log) else 0
        if size != self._log_size or not is_run_folder(folder) or is_locked(folder):
            self._log_size, self._seen_at = size, time.monotonic()
        elif time.monotonic() - self._seen_at > RESTART_SECONDS:
            raise RunError(
                f"{folder}: has had no trainer for {RESTART_SECONDS:.0f} s, and is unfinished. "
                "Resume the run, and watch it again."
            )
        time.sleep(POLL_SECONDS)


def _is_last(checkpoints: Checkpoints, step: int, model_path: str) -> bool:
    plan = load_config(model_path)
    with contextlib.suppress(DamagedCheckpoint):
        checkpoint = Checkpoint(checkpoints.path(step))
        same_plan = all(getattr(plan, key) == getattr(checkpoint.config, key) for key in _PLAN_KEYS)
        if checkpoint.memory.get("final") and same_plan:
            return True  # It stopped early.
    return step >= plan.train_steps


class _Evaluator:
    def __init__(self, config: Config, tokenizer: Tokenizer | None, journal: Journal) -> None:
        self._config, self._journal = config, journal
        trainer = load_config(config.model_path)
        has_own_type = config.weight_dtype != trainer.weight_dtype
        self.model = LanguageModel(
            for_inference(config), tokenizer, None, ONE_PROCESS, frozen=has_own_type
        )
        self._validation = Validation.of_run(self.model)
        self._validation.check_best_metric()
        self._best = BestKeeper(config, tokenizer, ONE_PROCESS)
        self._started_at: float | None = None
        keys = ["n_ctx", "weight_dtype", "round_experts"]
        if trainer.eval_steps != 0:
            keys += ["datasets", "best_metric", "best_mode", "eval_tasks", "eval_steps"]
            keys += ["rewards", "answer_tokens"] * trainer.answers_in_validation
        if trainer.eval_steps:  # These decide what its batches hold.
            keys += ["pack_examples", "eval_batch_size"]
            keys += ["predict_batch_size"] * trainer.answers_in_validation
        self._keeps_best = all(getattr(config, key) == getattr(trainer, key) for key in keys)
        if not self._keeps_best:
            logger.warning(
                "These metrics are not comparable with the run's, so `best` is left alone."
            )

    def score(self, snapshot: Snapshot) -> dict[str, float]:
        started_at = snapshot.memory.get("started_at", self._started_at)
        if self._started_at not in (None, started_at):
            raise RunError(f"{self._config.model_path}: now holds another run. Watch it anew.")
        self._started_at, runner = started_at, self.model.runner
        runner.restore(snapshot)
        with waiting(f"Evaluating step {snapshot.step}"):
            metrics = self._validation()
        # The weights come from memory, since the checkpoint may be pruned by now. The metrics are
        # logged last, so that a restart after a kill does the whole step again.
        if self._keeps_best:
            self._best.offer(snapshot.step, metrics, runner.fetch_variables)
        self._journal.answers(snapshot.step, self._validation.samples())
        self._journal.metrics(snapshot.step, "eval", metrics)
        return {"step": snapshot.step, **metrics}
