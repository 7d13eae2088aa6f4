"""The model in its three modes, for an Estimator."""

from collections.abc import Mapping
from typing import Any

from gptmesh.config import Config
from gptmesh.errors import InputError
from gptmesh.estimator.hooks.agreement import AgreementHook
from gptmesh.estimator.hooks.replicas import ReplicaHook
from gptmesh.estimator.hooks.restore import RestoreHook
from gptmesh.estimator.hooks.saver import SaverHook
from gptmesh.estimator.hooks.state import TrainState
from gptmesh.estimator.inference import evaluation, prediction
from gptmesh.estimator.spec import EstimatorSpec, ModeKeys, make_spec
from gptmesh.estimator.tpu import on_tpu
from gptmesh.estimator.train_step import train_step
from gptmesh.mesh.placement import PlacementMesh
from gptmesh.mesh.session import make_mesh
from gptmesh.mesh.variables import VariableStore
from gptmesh.optim.memory import bind_weights
from gptmesh.runtime import tf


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
            In a job of several processes, TRAIN takes only this one's rows.
        labels: For TRAIN and EVAL, each token's successor, or -1 where none is scored.
        params: `config`, with `n_vocab` set. Optionally `tokenizer`, which is saved in checkpoints
            and gives bits per byte, and `start`, a `Snapshot` to restore in place of the newest
            checkpoint in `model_path`. With `frozen` true it can never train, and holds all its
            matrices as `weight_dtype` says.
    """
    config: Config = params["config"]
    store = VariableStore.of_default_graph()
    tpu = on_tpu(config, store)
    frozen = params.get("frozen", False)
    if frozen and mode == ModeKeys.TRAIN:
        raise InputError('a model with "frozen" in its params cannot train. Leave that out.')
    if tpu:
        model = tpu.model_on_host()
    else:
        model = bind_weights(config, store, _make_mesh(config, mode), frozen)
    restore = RestoreHook(store, params, training=mode == ModeKeys.TRAIN)
    if mode == ModeKeys.TRAIN:
        if tpu:
            train_op, figures = tpu.train_step(bind_weights, features["tokens"], labels)
        else:
            train_op, figures = train_step(model, store, features["tokens"], labels)
        TrainState.create(config, figures, store)
        hooks = [restore, AgreementHook(), ReplicaHook(), SaverHook(store, params)]
        return make_spec(mode, loss=figures["loss"], train_op=train_op, training_hooks=hooks)
    if mode == ModeKeys.EVAL:
        parts = evaluation(model, features["tokens"], labels, params.get("tokenizer"))
        return make_spec(mode, **parts, evaluation_hooks=[restore])
    predictions = prediction(model, features, params.get("tokenizer"), params.get("listener"))
    return make_spec(mode, predictions=predictions, prediction_hooks=[restore])


def _make_mesh(config: Config, mode: str) -> PlacementMesh:
    rules = config.layout_rules
    if mode != ModeKeys.TRAIN:
        # Sequences then come in any length. No weight has these dimensions, so none moves.
        rules = {dim: rules[dim] for dim in rules.keys() - {"sequence", "memory_length"}}
    return make_mesh(config, rules)
