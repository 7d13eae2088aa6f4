"""What the hooks of a training run know and share."""

import copy
import functools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from gptmesh.cluster.job import Job
from gptmesh.config import Config
from gptmesh.mesh.calling import call_from_graph
from gptmesh.mesh.session import make_mesh
from gptmesh.mesh.simd import SimdMesh
from gptmesh.mesh.tracing import XlaFunction
from gptmesh.mesh.variables import Location, PackedVariable, VariableStore
from gptmesh.model.weights import weight_specs
from gptmesh.optim.optimizer import squared_norms
from gptmesh.runs.checkpoint import Piece, Snapshot
from gptmesh.runtime import tf

_COLLECTION = ("gptmesh_train_state",)  # A tuple key is never exported with the graph.


class TrainState:
    """
    Attributes:
        job: The processes that train together.
        step: Batches consumed so far.
        figures: The last step's `loss`, `lr`, `grad_norm` and so on.
        evaluation: The metrics if this step has been evaluated, else None.
        memory: JSON values that are saved in each checkpoint, and are back after a resume.
        stop_reason: Why training ends before `train_steps`, if it does.
    """

    def __init__(
        self, config: Config, metrics: Mapping[str, tf.Tensor], store: VariableStore, job: Job
    ) -> None:
        self.config, self.job = config, job
        self.step = 0
        self.figures: dict[str, float] = {}
        self.evaluation: dict[str, float] | None = None
        self.memory: dict[str, Any] = {}
        self.stop_reason: str | None = None
        self.interrupted = False
        self.signal: int | None = None
        self.save_requested = False
        self.can_save = True  # False in the middle of a step, after divergence or a failed save.
        self.replicas_found_equal = False  # Since the weights last changed.
        self.seconds_waiting = 0.0
        self.seconds_paused = 0.0  # In evaluating, sampling and saving.
        self.session: tf.compat.v1.Session = None
        self.wait_for_saves: Callable[[], None] = lambda: None
        self.save_now: Callable[[], None] = lambda: None
        # One vector, because every hook asks for it at every step.
        self.report = tf.stack([tf.cast(value, tf.float64) for value in metrics.values()])
        self._metric_names, self._store = list(metrics), store
        self._weights = list(weight_specs(config))
        self._packed = [x for x in self._weights if isinstance(store.variables[x], PackedVariable)]
        self._plain = [name for name in self._weights if name not in self._packed]
        variables = [store.variables[name] for name in self._plain]
        # On the training step's mesh, this would be ordered after that step's collectives.
        mesh = make_mesh(config, config.layout_rules, job)

        def squares() -> tf.Tensor:
            return squared_norms(mesh, {v: v.held_values() for v in variables})

        if isinstance(mesh, SimdMesh):
            like = tf.TensorSpec([len(variables)])
            self._squared_weight_norms = call_from_graph(XlaFunction(mesh, squares), (), like)
        else:
            self._squared_weight_norms = squares()

    @classmethod
    def create(
        cls, config: Config, metrics: Mapping[str, tf.Tensor], store: VariableStore, job: Job
    ) -> None:
        tf.compat.v1.add_to_collection(_COLLECTION, cls(config, metrics, store, job))

    @classmethod
    def of_default_graph(cls) -> "TrainState":
        return tf.compat.v1.get_collection(_COLLECTION)[-1]

    def request_stop(self, reason: str) -> None:
        """Makes this step the last. It is saved, and a later `train` goes on from it."""
        self.stop_reason = self.stop_reason or reason

    def request_save(self) -> None:
        self.save_requested = True

    @property
    def finished(self) -> bool:
        return self.step >= self.config.train_steps or self.stop_reason is not None

    @property
    def is_final_step(self) -> bool:
        """Whether the run ends here of its own accord, not by a signal."""
        return self.step >= self.config.train_steps or (self.finished and not self.interrupted)

    def weight_norms(self) -> dict[str, float]:
        norms = np.sqrt(self.session.run(self._squared_weight_norms))
        found = dict(zip(self._plain, norms.tolist(), strict=True)) | self._packed_norms
        return {name: found[name] for name in self._weights}

    @functools.cached_property
    def _packed_norms(self) -> dict[str, float]:
        """These never change. The graph would have to unpack whole matrices, many at once."""
        if not self._packed:
            return {}
        squares = dict.fromkeys(self._packed, 0.0)
        for name, _, value in self._store.fetch(self.session, self._packed):
            squares[name] += float(np.square(value).sum())
        shares = self.job.gather("the frozen weights' norms", list(squares.values()))
        return dict(zip(squares, np.sqrt(np.sum(shares, 0)).tolist(), strict=True))

    def weight_pieces(self) -> Iterator[Piece]:
        """This process's share of the weights. The job's shares cover each weight once."""
        return self._store.fetch(self.session, self._weights)

    def replica_checksums(self) -> list[tuple[str, Location, int]]:
        """Of the slices of weights that have a copy in another process, or on another device."""
        return self._store.checksums(self.session, self._weights)

    def resume_from(self, start: Snapshot) -> None:
        self.step, self.replicas_found_equal = start.step, False
        self.memory = {"started_at": time.time()} | copy.deepcopy(dict(start.memory))

    def observe(self, report: np.ndarray) -> None:
        """Takes in a step's metrics. Every hook calls this, so repeated calls do nothing."""
        if report[0] != self.step:
            self.figures = dict(zip(self._metric_names, report.tolist(), strict=True))
            self.step, self.evaluation = int(self.figures.pop("step")), None
            self.replicas_found_equal = False
