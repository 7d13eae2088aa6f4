"""The model in its three modes, for an Estimator."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from gptmesh.cluster.job import Job
from gptmesh.config import Config
from gptmesh.errors import InputError
from gptmesh.estimator.hooks.replicas import AgreementHook, ReplicaHook
from gptmesh.estimator.hooks.restore import ReferenceHook, RestoreHook
from gptmesh.estimator.hooks.saver import SaverHook
from gptmesh.estimator.hooks.state import TrainState
from gptmesh.estimator.inference import evaluation, prediction
from gptmesh.estimator.spec import EstimatorSpec, ModeKeys, make_spec
from gptmesh.estimator.tpu import on_tpu
from gptmesh.mesh.placement import PlacementMesh
from gptmesh.mesh.session import make_mesh
from gptmesh.mesh.variables import VariableStore
from gptmesh.model.objectives import Objective, objective_of
from gptmesh.model.second_model import needs_second_model
from gptmesh.runs.reference import open_reference
from gptmesh.runtime import tf
from gptmesh.steps.binding import BoundModel, bind_weights
from gptmesh.steps.train import Rows, train_step


def model_fn(
    features: Mapping[str, tf.Tensor],
    labels: tf.Tensor | None,
    mode: str,
    params: Mapping[str, Any],
) -> EstimatorSpec:
    """Builds one mode's mesh graph, and lowers it into the default TensorFlow graph.

    Args:
        features: `tokens`, int32 [batch, sequence]. To sample, PREDICT also needs `lengths`
            [batch], and takes the sampling options as scalars; without, it gives logits.
            With `many_rows` present, it samples from a transposed copy of the kernels.
            With `n_reused`, one row's KV cache is kept, and that much of the last is reused.
            To train or evaluate on packed examples, add `positions`, like `tokens`: 0 begins one.
            They, or a present `unbroken`, keep `mask_documents` from cutting at end-of-text.
            With `preferences` present too, EVAL gives DPO's figures, summed over the pairs.
            In a job of several processes, TRAIN takes only this one's rows.
        labels: For TRAIN and EVAL, each token's successor, or -1 where none is scored.
        params: `config`, with `n_vocab` set. Optionally `tokenizer`, which is saved in checkpoints
            and gives bits per byte, and `start`, a `Snapshot` to restore in place of the newest
            checkpoint in `model_path`. With `frozen` true it can never train, and holds all its
            matrices as `weight_dtype` says. Without `job`, a `Job`, it runs in one process.
    """
    config: Config = params["config"]
    job, store = Job.of(params), VariableStore.of_default_graph()
    tpu = on_tpu(config, store)
    frozen = params.get("frozen", False)
    if frozen and mode == ModeKeys.TRAIN:
        raise InputError('a model with "frozen" in its params cannot train. Leave that out.')
    if tpu:
        model = tpu.model_on_host()
    else:
        model = bind_weights(config, store, _make_mesh(config, mode, job), frozen)
    if "unbroken" in features:
        model = dataclasses.replace(model, config=config.replace(mask_documents=False))
    hooks = [RestoreHook(store, params, training=mode == ModeKeys.TRAIN)]
    objective, positions = objective_of(config), features.get("positions")
    if config.objective in ("dpo", "distill") and (
        mode == ModeKeys.TRAIN or "preferences" in features
    ):
        if tpu:
            raise InputError(f'the "objective" {config.objective} cannot train on a TPU.')
        model, objective = _with_reference(model, params, hooks, mode == ModeKeys.TRAIN)
    if mode == ModeKeys.TRAIN:
        rows = Rows(features["tokens"], labels, positions)
        if tpu:
            train_op, figures = tpu.train_step(bind_weights, objective, rows)
        else:
            train_op, figures = train_step(model, store, objective, rows)
        TrainState.create(config, figures, store, job)
        hooks += [AgreementHook(), ReplicaHook(), SaverHook(store, params)]
        return make_spec(mode, loss=figures["loss"], train_op=train_op, training_hooks=hooks)
    if mode == ModeKeys.EVAL and "preferences" in features:
        sums = model.preference_sums(features["tokens"], labels, positions)
        return make_spec(mode, loss=sums["loss"], predictions=sums, evaluation_hooks=hooks)
    if mode == ModeKeys.EVAL:
        parts = evaluation(model, features["tokens"], labels, params.get("tokenizer"), positions)
        return make_spec(mode, **parts, evaluation_hooks=hooks)
    predictions = prediction(model, features, params.get("tokenizer"), params.get("listener"))
    return make_spec(mode, predictions=predictions, prediction_hooks=hooks)


def _with_reference(
    model: BoundModel, params: Mapping[str, Any], hooks: list[Any], training: bool
) -> tuple[BoundModel, Objective]:
    """Adds the frozen model that the objective compares with, and the hook that loads it."""
    config = model.config
    if not needs_second_model(config):
        return dataclasses.replace(model, reference=model.without_adapters()), objective_of(config)
    opened = open_reference(config, params.get("start"), Job.of(params), params.get("tokenizer"))
    store = VariableStore.of_default_graph("reference")
    reference = bind_weights(opened.config, store, model.mesh, frozen=True)
    hooks.append(ReferenceHook(store, opened, training))
    return dataclasses.replace(model, reference=reference), objective_of(config, opened.n_ids)


def _make_mesh(config: Config, mode: str, job: Job) -> PlacementMesh:
    rules = config.layout_rules
    if mode != ModeKeys.TRAIN:
        # Sequences then come in any length. No weight has these dimensions, so none moves.
        rules = {dim: rules[dim] for dim in rules.keys() - {"sequence", "memory_length"}}
    return make_mesh(config, rules, job)
