"""The best weights so far. They are a copy of their own, so pruning never takes them."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from gptmesh import ownership, storage
from gptmesh.cluster.job import Job
from gptmesh.config import Config
from gptmesh.config.metric_names import sizes_behind
from gptmesh.errors import InputError
from gptmesh.runs.checkpoint import Checkpoint, DamagedCheckpoint, Piece, write_checkpoint
from gptmesh.runs.checkpoints import Checkpoints, FrozenBase
from gptmesh.runs.lock import locked
from gptmesh.runs.sources import StoredModel
from gptmesh.tokenizer import Tokenizer
from gptmesh.waiting import waiting

logger = logging.getLogger(__name__)


def chosen_metric(config: Config, metrics: Mapping[str, float]) -> float:
    if config.best_metric not in metrics:
        raise InputError(
            f'{config.source}: "best_metric" is "{config.best_metric}", which this run does not '
            f"measure. Use one of {', '.join(metrics)}."
        )
    return metrics[config.best_metric]


def basis(config: Config, metrics: Mapping[str, float]) -> list[Any]:
    """What must be equal for two evaluations to be compared: the metric, and what was scored."""
    metric, rewards = config.best_metric, config.rewards.to_json()
    sizes = sizes_behind(metric, rewards, config.is_on_policy)
    settings = [config.answer_tokens] * ("answers" in sizes) + [rewards] * (metric == "reward")
    return [metric, *map(metrics.get, sizes), *settings]


def improves(config: Config, value: float, best: float | None, by: float = 0.0) -> bool:
    if not math.isfinite(value) or best is None:
        return math.isfinite(value)
    return (value - best if config.higher_is_better else best - value) > by


def _has_beaten(newer: Checkpoint, older: Checkpoint) -> bool:
    config, ours, theirs = newer.config, newer.memory["metrics"], older.memory["metrics"]
    if basis(config, ours) != basis(older.config, theirs):
        return False
    return not improves(config, theirs[config.best_metric], ours[config.best_metric])


class BestKeeper:
    """The trainer and a separate evaluator may both offer it weights."""

    def __init__(self, config: Config, tokenizer: Tokenizer | None, job: Job) -> None:
        self._config, self._tokenizer, self._job = config, tokenizer, job
        self._kept = Checkpoints(config.model_path, "best")
        self._base = FrozenBase(config, job, may_replace=False)
        self._verified = False

    def offer(
        self, step: int, metrics: Mapping[str, float], pieces: Callable[[], Iterable[Piece]]
    ) -> None:
        """The chief decides, and each process writes its own `pieces`."""
        config, value = self._config, chosen_metric(self._config, metrics)
        chief = self._job.is_chief
        with locked(self._kept.folder, wait=True) if chief else contextlib.nullcontext():
            if self._job.from_chief("the best", lambda: self._is_new_best(step, value, metrics)):
                base = self._base.share(pieces)
                shared = set() if base is None else set(self._base.names)
                write_checkpoint(
                    self._kept.path(step),
                    (piece for piece in pieces() if piece[0] not in shared),
                    step=step,
                    config=config,
                    tokenizer=self._tokenizer,
                    memory={"metrics": dict(metrics)},
                    writers=self._job.cluster,
                    base=base,
                )
            if chief and (best := self._settle()) and config.export_on_best:
                self._export(best, config.export_on_best)

    def _is_new_best(self, step: int, value: float, metrics: Mapping[str, float]) -> bool:
        """For a new best, also removes any earlier copy of that step."""
        config, best, record = self._config, self._settle(), None
        if best and basis(best.config, best.memory["metrics"]) == basis(config, metrics):
            # A step that is scored again, after a resume or on another mesh, is no better.
            record = value if best.step == step else best.memory["metrics"][config.best_metric]
        elif best:
            logger.warning(
                "The evaluation has changed, so the best is chosen anew. %s is kept.", best.folder
            )
        if better := improves(config, value, record):
            self._kept.clear(step)
        return better

    def _settle(self) -> Checkpoint | None:
        """Returns the best, which is the newest. Removes beaten ones that a kill left behind."""
        whole = []
        for step in self._kept.steps():
            try:
                checkpoint = Checkpoint(self._kept.path(step))
                if not self._verified:
                    with waiting(f"Verifying {checkpoint.folder}"):
                        checkpoint.verify()
                whole.append(checkpoint)
            except DamagedCheckpoint as fault:
                logger.warning("%s It is no longer kept as the best.", fault)
        self._verified = True
        best = max(whole, key=lambda checkpoint: checkpoint.saved_at, default=None)
        kept = {x.step for x in whole if x is best or not (best and _has_beaten(best, x))}
        for step in self._kept.begun_steps():
            if step not in kept:
                self._kept.remove(step)
        return best

    def _export(self, best: Checkpoint, kind: str) -> None:
        folder = storage.join(self._config.model_path, "best-export")
        name, marker = f"step-{best.step}", storage.join(folder, "best.json")
        finished = {"folder": name, "format": kind, "saved_at": best.saved_at}
        is_own = ownership.is_own(folder, {})  # A linked folder may hold other runs' exports.
        ownership.require_own(marker, ownership.BEST_NOTE)
        if not storage.exists(marker) or storage.read_json(marker) != finished:
            if is_own:
                ownership.make_room(storage.join(folder, name), ownership.EXPORT)
            model = StoredModel(self._config, self._tokenizer, best.snapshot())
            model.export(kind, storage.join(folder, name))
            storage.write_json(marker, finished)
        if is_own:
            ownership.remove_within(folder, {rf"step-(?!{best.step}$)\d+": ownership.EXPORT})
