"""The weights that LoRA leaves frozen. A run stores them once, for all its checkpoints."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from gptmesh import storage
from gptmesh.cluster.job import Job
from gptmesh.config import Config
from gptmesh.model.weights import weight_specs
from gptmesh.runs.checkpoint import (
    BASE_FOLDER,
    Checkpoint,
    DamagedCheckpoint,
    Piece,
    base_path,
    clear_checkpoint,
    write_checkpoint,
)
from gptmesh.runs.checkpoints import Checkpoints
from gptmesh.runs.lock import locked
from gptmesh.waiting import waiting


class FrozenBase:
    """A checkpoint refers to the stored base only if that equals the weights in memory.

    With `may_replace`, one that differs is written anew, unless a checkpoint still refers to it.
    """

    def __init__(self, config: Config, job: Job, may_replace: bool) -> None:
        self._config, self._job, self._may_replace = config, job, may_replace
        self._folder = base_path(config.model_path)
        self._found_equal: int | None = None
        self.names = [name for name, spec in weight_specs(config).items() if not spec.trainable]

    def share(self, pieces: Callable[[], Iterable[Piece]]) -> int | None:
        """Every process calls this with its own pieces, which are fetched only the first time.

        Gives the base's digest, or None if the checkpoint must hold every weight itself.
        """
        if not self._config.lora_rank:
            return None
        lock = locked(storage.join(self._config.model_path, BASE_FOLDER), wait=True)
        with lock if self._job.is_chief else contextlib.nullcontext():
            digest = self._job.from_chief("the base", self._stored_digest)
            if digest is not None and digest == self._found_equal:
                return digest
            with waiting("Saving the frozen base"):
                if digest is None or self._job.anyone(not self._equals(self._frozen(pieces()))):
                    if not self._job.from_chief("room for the base", lambda: self._clear(digest)):
                        return None
                    digest = self._write(self._frozen(pieces()))
        self._found_equal = digest
        return digest

    def _frozen(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        names = set(self.names)
        return (piece for piece in pieces if piece[0] in names)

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
        if digest is not None and (not self._may_replace or self._is_needed()):
            return False
        is_linked = storage.kind(storage.join(self._config.model_path, BASE_FOLDER)) == "link"
        if is_linked and storage.list_dir(self._folder):  # It may be another run's.
            return False
        clear_checkpoint(self._folder)
        return True

    def _is_needed(self) -> bool:
        return any(x.has_base for x in Checkpoints(self._config.model_path).readable())

    def _write(self, pieces: Iterable[Piece]) -> int:
        write_checkpoint(
            self._folder,
            pieces,
            step=0,
            config=self._config,
            tokenizer=None,
            memory={},
            writers=self._job.cluster,
        )
        return self._job.from_chief("the new base", lambda: Checkpoint(self._folder).digest)
