"""A run's checkpoints: finding and pruning them, and the frozen base that they share."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from gptmesh import ownership, storage
from gptmesh.cluster.job import Job
from gptmesh.config import Config
from gptmesh.config.run_folder import best_steps
from gptmesh.errors import InputError, option
from gptmesh.model.weights import weight_specs
from gptmesh.runs.checkpoint import (
    BASE_FOLDER,
    MANIFEST,
    Checkpoint,
    DamagedCheckpoint,
    Piece,
    base_path,
    write_checkpoint,
)
from gptmesh.runs.lock import locked
from gptmesh.waiting import waiting

logger = logging.getLogger(__name__)


class Checkpoints:
    """A run has two such folders: `checkpoints`, and `best`, which holds weights alone."""

    def __init__(self, model_path: str, name: str = "checkpoints") -> None:
        self._model_path, self._name = model_path, name
        self.folder = storage.join(model_path, name)
        # Kept outside the folder, to tell deleted checkpoints from a run that has none yet.
        self._latest_note = storage.join(model_path, "latest.json")

    def path(self, step: int) -> str:
        return storage.join(self.folder, f"step-{step}")

    def is_finished(self, step: int) -> bool:
        return storage.exists(storage.join(self.path(step), MANIFEST))

    def steps(self) -> list[int]:
        """The steps of the finished checkpoints, oldest first."""
        if self._name == "best":
            return best_steps(self._model_path)
        return list(filter(self.is_finished, self.begun_steps()))

    def readable(self) -> Iterator[Checkpoint]:
        """Those whose manifests read, newest first. Their arrays are not verified."""
        for step in reversed(self.steps()):
            with contextlib.suppress(DamagedCheckpoint):
                yield Checkpoint(self.path(step))

    def newest(self) -> Checkpoint | None:
        return next(self.readable(), None)

    def verified(self, step: int, job: Job, weights_only: bool = False) -> Checkpoint:
        """The job's processes each check a share of it, and come to one verdict."""
        fault = None
        try:
            checkpoint = Checkpoint(self.path(step))
            with waiting(f"Verifying {checkpoint.folder}"):
                checkpoint.verify(job.cluster, weights_only)
        except DamagedCheckpoint as error:
            fault = str(error)
        for message in filter(None, job.gather("a checkpoint's state", fault)):
            raise DamagedCheckpoint(message)
        return checkpoint

    def open(self, step: int, job: Job, weights_only: bool = False) -> Checkpoint:
        if not self.is_finished(step):
            steps = ", ".join(map(str, self.steps())) or "none yet"
            raise InputError(f"{self.folder}: has no step {step}. Its steps are: {steps}.")
        return self.verified(step, job, weights_only)

    def latest(self, job: Job, weights_only: bool = False) -> Checkpoint | None:
        """The newest that is whole. If all are damaged, that is an error, never a fresh start."""
        faults: list[str] = []
        for step in reversed(job.from_chief("the checkpoints", self.steps)):
            try:
                checkpoint = self.verified(step, job, weights_only)
            except DamagedCheckpoint as fault:
                faults.append(str(fault))
                continue
            for message in faults:
                logger.warning("%s Using step %d instead.", message, step)
            return checkpoint
        if faults:
            raise _lost(f"{faults[0]} No checkpoint in {self.folder} is whole.")
        return None

    def to_resume_from(self, job: Job, weights_only: bool = False) -> Checkpoint | None:
        """`latest`, or None for a run that has never been saved."""
        checkpoint = self.latest(job, weights_only)
        if checkpoint is None and storage.exists(self._latest_note):
            raise _lost(f"{self.folder}: the run's checkpoints are gone.")
        return checkpoint

    def note_latest(self, step: int) -> None:
        note = storage.json_bytes({"step": step})
        ownership.replace(self._latest_note, note, ownership.STEP_NOTE)

    def prune(self, newest: int, keep: int, keep_every_hours: float = 0) -> None:
        """Keeps the last `keep` up to step `newest`, and older ones that many hours apart."""
        steps = [step for step in self.steps() if step <= newest]
        kept = set(steps[-keep:])
        last_kept_at = None
        for step in steps[:-keep] if keep_every_hours else []:
            with contextlib.suppress(DamagedCheckpoint):
                checkpoint = Checkpoint(self.path(step))
                last_kept_at = last_kept_at or checkpoint.memory.get("started_at", 0)
                if checkpoint.saved_at - last_kept_at >= keep_every_hours * 3600:
                    kept.add(step)
                    last_kept_at = checkpoint.saved_at
        for step in self.begun_steps():
            if step < newest and step not in kept:
                self.remove(step)

    def remove(self, step: int) -> None:
        """The manifest goes first, so that a kill leaves an unfinished save, not a damaged one."""
        ownership.remove(self.path(step), ownership.CHECKPOINT)

    def clear(self, step: int) -> None:
        """`remove`, before another is written there."""
        ownership.make_room(self.path(step), ownership.CHECKPOINT)

    def begun_steps(self) -> list[int]:
        matches = (re.fullmatch(r"step-(\d+)", name) for name in storage.list_dir(self.folder))
        return sorted(int(match[1]) for match in matches if match)


def _lost(what: str) -> InputError:
    advice = f"Restore one from a copy, or train afresh with {option('new', True)}."
    return InputError(f"{what} {advice}")


class FrozenBase:
    """The weights that LoRA leaves frozen. A run stores them once, for all its checkpoints.

    A checkpoint refers to the stored base only if that equals the weights in memory.
    With `may_replace`, one that differs is written anew, unless a checkpoint still refers to it.
    """

    def __init__(self, config: Config, job: Job, may_replace: bool) -> None:
        self._config, self._job, self._may_replace = config, job, may_replace
        self._folder = base_path(config.model_path)
        self._above = storage.join(config.model_path, BASE_FOLDER)
        self._found_equal: int | None = None
        self.names = [name for name, spec in weight_specs(config).items() if not spec.trainable]

    def share(self, pieces: Callable[[], Iterable[Piece]]) -> int | None:
        """Every process calls this with its own pieces, which are fetched only the first time.

        Gives the base's digest, or None if the checkpoint must hold every weight itself.
        """
        config, job, names = self._config, self._job, set(self.names)
        if not config.lora_rank:
            return None

        def frozen() -> Iterator[Piece]:
            return (piece for piece in pieces() if piece[0] in names)

        with locked(self._above, wait=True) if job.is_chief else contextlib.nullcontext():
            digest = job.from_chief("the base", self._stored_digest)
            if digest is not None and digest == self._found_equal:
                return digest
            with waiting("Saving the frozen base"):
                if digest is None or job.anyone(not self._equals(frozen())):
                    if not job.from_chief("room for the base", lambda: self._clear(digest)):
                        return None
                    write_checkpoint(self._folder, frozen(), config=config, writers=job.cluster)
                    digest = job.from_chief("the new base", self._stored_digest)
        self._found_equal = digest
        return digest

    def _stored_digest(self) -> int | None:
        with contextlib.suppress(DamagedCheckpoint):
            return Checkpoint(self._folder).digest
        return None

    def _equals(self, pieces: Iterable[Piece]) -> bool:
        specs = weight_specs(self._config)
        with contextlib.suppress(DamagedCheckpoint):
            stored = Checkpoint(self._folder)
            return stored.shapes == {name: specs[name].shape for name in self.names} and all(
                np.array_equal(stored.read(name, region), value) for name, region, value in pieces
            )
        return False

    def _clear(self, digest: int | None) -> bool:
        """Removes what is stored, unless it may still be needed. Gives whether it did."""
        is_needed = any(x.has_base for x in Checkpoints(self._config.model_path).readable())
        if digest is not None and (is_needed or not self._may_replace):
            return False
        if storage.kind(self._above) == "link" and storage.list_dir(self._folder):
            return False  # It may be another run's.
        ownership.make_room(self._folder, ownership.CHECKPOINT)
        return True
