"""A folder of checkpoints: finding, choosing and pruning them."""

import contextlib
import logging
import re
from collections.abc import Iterator

from gptmesh import ownership, storage
from gptmesh.cluster.job import Job
from gptmesh.config.run_folder import best_steps
from gptmesh.errors import InputError, option
from gptmesh.runs.checkpoint import MANIFEST, Checkpoint, DamagedCheckpoint, remove_checkpoint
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

    def verified(self, step: int, job: Job, weights_only: bool = False) -> Checkpoint:
        """The job's processes each check a share of it, and come to one verdict."""
        fault = None
        try:
            checkpoint = Checkpoint(self.path(step))
            verify = checkpoint.verify_weights if weights_only else checkpoint.verify
            with waiting(f"Verifying {checkpoint.folder}"):
                verify(job.cluster)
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
            raise InputError(
                f"{faults[0]} No checkpoint in {self.folder} is whole. "
                f"Restore one from a copy, or train afresh with {option('new', True)}."
            )
        return None

    def to_resume_from(self, job: Job, weights_only: bool = False) -> Checkpoint | None:
        """`latest`, or None for a run that has never been saved."""
        checkpoint = self.latest(job, weights_only)
        if checkpoint is None and storage.exists(self._latest_note):
            raise InputError(
                f"{self.folder}: the run's checkpoints are gone. "
                f"Restore one from a copy, or train afresh with {option('new', True)}."
            )
        return checkpoint

    def note_latest(self, step: int) -> None:
        ownership.replace(
            self._latest_note, storage.json_bytes({"step": step}), ownership.STEP_NOTE
        )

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
                remove_checkpoint(self.path(step))

    def begun_steps(self) -> list[int]:
        matches = (re.fullmatch(r"step-(\d+)", name) for name in storage.list_dir(self.folder))
        return sorted(int(match[1]) for match in matches if match)
