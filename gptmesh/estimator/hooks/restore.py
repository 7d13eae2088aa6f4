"""Filling the variables, slice by slice, when a session starts."""

from collections.abc import Mapping
from typing import Any

from gptmesh.cluster.job import Job
from gptmesh.errors import InputError
from gptmesh.estimator.hooks.state import TrainState
from gptmesh.mesh.variables import VariableStore
from gptmesh.optim.resuming import starting_values
from gptmesh.runs.reference import DIGEST, Reference, digest_of
from gptmesh.runs.sources import check_shapes, starting_point
from gptmesh.runtime import tf
from gptmesh.waiting import waiting


class RestoreHook(tf.compat.v1.train.SessionRunHook):
    def __init__(self, store: VariableStore, params: Mapping[str, Any], training: bool) -> None:
        self._store, self._params, self._training = store, params, training

    def begin(self) -> None:
        if self._training:
            self._state = TrainState.of_default_graph()
            self._global_step = tf.compat.v1.train.get_global_step()

    def after_create_session(self, session: tf.compat.v1.Session, coord: Any) -> None:
        missing = [name for name in self._store.variables if name not in self._store.loaded]
        if not missing:
            return
        config, job = self._params["config"], Job.of(self._params)
        start = self._params.get("start") or starting_point(config, job, self._training)
        if start is None:
            raise InputError(f"{config.model_path}: has no checkpoint yet. Train first.")
        if self._training and not self._params.get("start"):
            # An evaluation may have loaded a newer checkpoint, of which only the weights are whole.
            missing = list(self._store.variables)
        check_shapes(config, start.weights)
        read = starting_values(config, start.weights, start.step, self._training)
        fresh = self._training and not start.step
        with waiting("Initializing the weights" if fresh else "Loading the weights"):
            self._store.load(session, missing, read)
        if self._training:
            self._global_step.load(start.step, session)
            self._state.session = session
            self._state.resume_from(start)


class ReferenceHook(tf.compat.v1.train.SessionRunHook):
    """Loads a teacher or DPO's reference, which never change."""

    def __init__(self, store: VariableStore, reference: Reference, training: bool) -> None:
        self._store, self._reference, self._training = store, reference, training

    def begin(self) -> None:
        self._state = TrainState.of_default_graph() if self._training else None

    def after_create_session(self, session: tf.compat.v1.Session, coord: Any) -> None:
        if missing := [name for name in self._store.variables if name not in self._store.loaded]:
            with waiting("Loading the reference model"):
                self._store.load(session, missing, self._reference.weights.read)
        if self._state and self._state.job.is_chief and DIGEST not in self._state.memory:
            self._state.memory[DIGEST] = digest_of(self._reference.stored)
