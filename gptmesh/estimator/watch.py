"""The separate evaluator: scores each checkpoint of a run as it appears."""

import contextlib
import logging
import time
from collections.abc import Iterator, Sequence

from gptmesh import storage
from gptmesh.config import Config, is_run_folder, load_config
from gptmesh.data import Tokenizer
from gptmesh.estimator.best import BestKeeper
from gptmesh.estimator.checkpoint import Checkpoint, DamagedCheckpoint, Snapshot
from gptmesh.estimator.checkpoints import Checkpoints
from gptmesh.estimator.journal import METRICS, Journal, read_lines
from gptmesh.estimator.language_model import LanguageModel
from gptmesh.estimator.lock import locked
from gptmesh.estimator.mesh_choice import check_machine
from gptmesh.estimator.sources import initial_snapshot, run_config
from gptmesh.estimator.validation import Validation

logger = logging.getLogger(__name__)

POLL_SECONDS = 1.0


def watch(model: str, overrides: Sequence[str], initial: bool) -> Iterator[dict[str, float]]:
    """Gives each new checkpoint's step and metrics, and ends after the run's last."""
    checkpoints = _wait_for_first_checkpoint(model, overrides)
    config = run_config(model, overrides)
    check_machine(config)
    folder = storage.join(config.model_path, "evaluator")
    with locked(folder), contextlib.ExitStack() as stack:
        seen = {line["step"] for line in read_lines(storage.join(folder, METRICS))}
        journal = stack.enter_context(contextlib.closing(Journal(folder, max(seen, default=-1))))
        evaluator = stack.enter_context(contextlib.closing(_Evaluator(config, journal)))
        if initial and 0 not in seen and not checkpoints.is_finished(0):
            yield evaluator.score(initial_snapshot(config))
        while True:
            steps = checkpoints.steps()
            for step in [step for step in steps if step not in seen]:
                seen.add(step)
                try:
                    yield evaluator.score(Checkpoint(checkpoints.path(step)).snapshot())
                except DamagedCheckpoint as fault:
                    pruned = not checkpoints.is_finished(step)
                    logger.warning(
                        "Step %d is skipped: %s", step, "it was pruned." if pruned else fault
                    )
            if steps and _is_last(checkpoints, steps[-1], config.model_path):
                return
            time.sleep(POLL_SECONDS)


def _wait_for_first_checkpoint(model: str, overrides: Sequence[str]) -> Checkpoints:
    """The evaluator may start before the trainer has made its folder."""
    is_folder = storage.is_dir(model) and not is_run_folder(model)
    checkpoints = Checkpoints(model if is_folder else load_config(model, overrides).model_path)
    if not checkpoints.steps():
        logger.info("Waiting for a checkpoint in %s.", checkpoints.folder)
    while not checkpoints.steps():
        time.sleep(POLL_SECONDS)
    return checkpoints


def _is_last(checkpoints: Checkpoints, step: int, model_path: str) -> bool:
    planned = load_config(model_path).train_steps
    with contextlib.suppress(DamagedCheckpoint):
        checkpoint = Checkpoint(checkpoints.path(step))
        if checkpoint.memory.get("final") and checkpoint.config.train_steps == planned:
            return True  # It stopped early.
    return step >= planned


class _Evaluator:
    def __init__(self, config: Config, journal: Journal) -> None:
        self._config, self._journal = config, journal
        path = storage.join(config.model_path, "tokenizer.json")
        tokenizer = None
        if storage.exists(path):
            tokenizer = Tokenizer.from_json(storage.read_bytes(path).decode(), config.eos_id)
        self._model = LanguageModel(config, tokenizer, None)
        self._validation = Validation.of_run(self._model)
        self._best = BestKeeper(config, tokenizer)

    def score(self, snapshot: Snapshot) -> dict[str, float]:
        estimator = self._model.estimator
        estimator.restore(snapshot)
        metrics = self._validation()
        # From memory, since the checkpoint may be pruned by now. The line comes last, so that a
        # restart does the whole step again.
        self._best.offer(snapshot.step, metrics, estimator.fetch_variables)
        self._journal.metrics(snapshot.step, "eval", metrics)
        return {"step": snapshot.step, **metrics}

    def close(self) -> None:
        self._model.close()
