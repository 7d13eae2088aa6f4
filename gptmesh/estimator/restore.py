"""Putting the model's variables in a graph, and the hooks that fill them when a session starts."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gptmesh.cluster.job import Job
from gptmesh.config import Config
from gptmesh.errors import InputError
from gptmesh.estimator.hooks.state import TrainState
from gptmesh.mesh.placement import PlacementMesh
from gptmesh.mesh.precision import for_inference
from gptmesh.mesh.session import default_store, make_mesh
from gptmesh.mesh.simd import SimdMesh
from gptmesh.mesh.tracing import XlaFunction, tracing
from gptmesh.mesh.variables import VariableStore
from gptmesh.objectives import needs_second_model, objective_of
from gptmesh.optim.optimizer import starting_values
from gptmesh.runs.reference import DIGEST, Reference, digest_of, open_reference
from gptmesh.runs.sources import check_shapes, starting_point
from gptmesh.runtime import tf
from gptmesh.steps.binding import BoundModel, bind_weights
from gptmesh.waiting import waiting


@dataclasses.dataclass(frozen=True)
class Binder:
    """`bind` puts the model in the default graph. The hooks load its variables."""

    bind: Callable[[], BoundModel]
    mesh: PlacementMesh
    store: VariableStore
    configs: list[Config]  # The model's, then any second model's.
    hooks: list[Any]

    def on_xla(self, step: Callable[..., Any], *examples: Any, **options: Any) -> XlaFunction:
        """`step(model, *tensors)` as a function of arrays. The options are `XlaFunction`'s."""
        assert isinstance(self.mesh, SimdMesh)
        return XlaFunction(self.mesh, lambda *x: step(self.bind(), *x), *examples, **options)

    def declare(self) -> BoundModel:
        """On the `xla` engine, makes the variables without tracing a step."""
        with tracing():
            return self.bind()


def model_binder(
    params: Mapping[str, Any], training: bool = False, reference: bool = False
) -> Binder:
    """For the default graph's variables. `reference` adds any second model."""
    config: Config = params["config"]
    job, store, rules = Job.of(params), default_store(), config.layout_rules
    hooks: list[Any] = [RestoreHook(store, params, training)]
    if not training:
        config = for_inference(config)
        # Sequences then come in any length. No weight has these dimensions, so none moves.
        rules = {dim: rules[dim] for dim in rules.keys() - {"sequence", "memory_length"}}
    mesh, frozen = make_mesh(config, rules, job), params.get("frozen", False)
    if not (reference and needs_second_model(config)):
        bind = functools.partial(bind_model, config, store, mesh, frozen, reference)
        return Binder(bind, mesh, store, [config], hooks)
    opened = open_reference(config, params.get("start"), job, params.get("tokenizer"))
    second = SecondModel(opened.config, default_store("reference"), opened.n_ids)
    bind = functools.partial(bind_model, config, store, mesh, frozen, second=second)
    hooks.append(ReferenceHook(second.store, opened, training))
    return Binder(bind, mesh, store, [config, second.config], hooks)


class SecondModel(NamedTuple):
    config: Config
    store: VariableStore
    n_ids: int | None


def bind_model(
    config: Config,
    store: VariableStore,
    mesh: PlacementMesh,
    frozen: bool = False,
    reference: bool = True,
    second: SecondModel | None = None,
) -> BoundModel:
    """With no `second` model, any `reference` that the objective needs is the adapters' base."""
    model = bind_weights(config, store, mesh, frozen, may_loop=not frozen)
    if second:
        other = bind_weights(second.config, second.store, mesh, frozen=True, may_loop=not frozen)
        return dataclasses.replace(model, reference=other, n_reference_ids=second.n_ids)
    if reference and objective_of(config).reference:
        return dataclasses.replace(model, reference=model.without_adapters())
    return model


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
