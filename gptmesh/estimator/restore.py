"""Putting the model's variables in a graph, and the hooks that fill them when a session starts."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from gptmesh.cluster.job import Job
from gptmesh.config import Config
from gptmesh.errors import InputError
from gptmesh.estimator.hooks.state import TrainState
from gptmesh.estimator.tpu import on_tpu
from gptmesh.mesh.session import make_mesh
from gptmesh.mesh.variables import VariableStore
from gptmesh.objectives import needs_second_model, objective_of
from gptmesh.optim.optimizer import starting_values
from gptmesh.runs.reference import DIGEST, Reference, digest_of, open_reference
from gptmesh.runs.sources import check_shapes, starting_point
from gptmesh.runtime import tf
from gptmesh.steps.binding import BoundModel, bind_weights
from gptmesh.waiting import waiting


def bind_model(
    params: Mapping[str, Any], training: bool = False, reference: bool = False
) -> tuple[BoundModel, list[Any]]:
    """The model in the default graph, with its hooks. `reference` adds any second model."""
    config: Config = params["config"]
    job, store, rules = Job.of(params), VariableStore.of_default_graph(), config.layout_rules
    hooks: list[Any] = [RestoreHook(store, params, training)]
    reference = reference and objective_of(config).reference is not None
    if tpu := on_tpu(config, store):
        if reference:
            raise InputError(f'the "objective" {config.objective} cannot train on a TPU.')
        return tpu.model_on_host(), hooks
    if not training:
        # Sequences then come in any length. No weight has these dimensions, so none moves.
        rules = {dim: rules[dim] for dim in rules.keys() - {"sequence", "memory_length"}}
    model = bind_weights(config, store, make_mesh(config, rules, job), params.get("frozen", False))
    if not reference:
        return model, hooks
    if not needs_second_model(config):
        return dataclasses.replace(model, reference=model.without_adapters()), hooks
    opened = open_reference(config, params.get("start"), job, params.get("tokenizer"))
    store = VariableStore.of_default_graph("reference")
    second = bind_weights(opened.config, store, model.mesh, frozen=True)
    model = dataclasses.replace(model, reference=second, n_reference_ids=opened.n_ids)
    return model, [*hooks, ReferenceHook(store, opened, training)]


class RestoreHook(tf.compat.v1.train.SessionRunHook):
    def __init__(self, store: VariableStore, params: Mapping[str, Any], training: bool) -> None:
        self._store, self._params, self._training = store, params, training

    def begin(self) -> None:
        if self._training:
            self._state = TrainState.of_default_graph()
            self._global_step = tf.compat.v1.train.get_global_step()

    def after_create_session(self, session: tf.compat.v1.Session, coord: Any) -> None:
        missing = self._store.missing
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
    """Loads the objective's second model, which never changes."""

    def __init__(self, store: VariableStore, reference: Reference, training: bool) -> None:
        self._store, self._reference, self._training = store, reference, training

    def begin(self) -> None:
        self._state = TrainState.of_default_graph() if self._training else None

    def after_create_session(self, session: tf.compat.v1.Session, coord: Any) -> None:
        if missing := self._store.missing:
            with waiting("Loading the reference model"):
                self._store.load(session, missing, self._reference.weights.read)
        if self._state and self._state.job.is_chief and DIGEST not in self._state.memory:
            self._state.memory[DIGEST] = digest_of(self._reference.stored)
