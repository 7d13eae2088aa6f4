"""The public `model_fn`: an adapter from an Estimator's three modes to the typed steps."""

from collections.abc import Mapping
from typing import Any

from gptmesh.cluster.job import Job
from gptmesh.config import Config
from gptmesh.errors import InputError
from gptmesh.estimator.hooks.replicas import AgreementHook, ReplicaHook
from gptmesh.estimator.hooks.saver import SaverHook
from gptmesh.estimator.hooks.state import TrainState
from gptmesh.estimator.restore import bind_model
from gptmesh.estimator.spec import EstimatorSpec, ModeKeys, make_spec
from gptmesh.estimator.tpu import on_tpu
from gptmesh.eval.streaming import streaming_metrics
from gptmesh.mesh.variables import VariableStore
from gptmesh.runtime import tf
from gptmesh.sampling.loop import generate
from gptmesh.sampling.options import OPTION_TYPES, SampledIds, SamplingOptions
from gptmesh.steps.rows import Rows
from gptmesh.steps.score import logits, score
from gptmesh.steps.train import train_step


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
            To train or evaluate on packed examples, add `positions`, like `tokens`: 0 begins one.
            In a job of several processes, TRAIN takes only this one's rows.
        labels: For TRAIN and EVAL, each token's successor, or -1 where none is scored.
        params: `config`, with `n_vocab` set. Optionally `tokenizer`, which is saved in checkpoints
            and gives bits per byte, and `start`, a `Snapshot` to restore in place of the newest
            checkpoint in `model_path`. With `frozen` true it can never train, and holds all its
            matrices as `weight_dtype` says. Without `job`, a `Job`, it runs in one process.
    """
    rows = Rows(features["tokens"], labels, features.get("positions"))
    if mode == ModeKeys.TRAIN:
        return _training(rows, params)
    model, hooks = bind_model(params)
    if mode == ModeKeys.EVAL:
        scores = score(model, rows)
        n_scored = tf.math.count_nonzero(rows.labels >= 0, dtype=tf.float32)
        return make_spec(
            mode,
            loss=tf.math.divide_no_nan(tf.reduce_sum(scores["nll"]), n_scored),
            predictions=scores,
            eval_metric_ops=streaming_metrics(
                scores, labels, params.get("tokenizer"), model.n_vocab
            ),
            evaluation_hooks=hooks,
        )
    if "lengths" in features:
        options = {
            name: tf.cast(features.get(name, getattr(SamplingOptions, name)), dtype)
            for name, dtype in OPTION_TYPES.items()
        }
        ids = SampledIds.of(model.config, params.get("tokenizer"))
        predictions = generate(model, rows.tokens, features["lengths"], options, ids)
    else:
        predictions = {"logits": logits(model, rows.tokens)}
    return make_spec(mode, predictions=predictions, prediction_hooks=hooks)


def _training(rows: Rows, params: Mapping[str, Any]) -> EstimatorSpec:
    if params.get("frozen"):
        raise InputError('a model with "frozen" in its params cannot train. Leave that out.')
    config: Config = params["config"]
    store = VariableStore.of_default_graph()
    model, hooks = bind_model(params, training=True, reference=True)
    tpu = on_tpu(config, store)
    train_op, metrics = tpu.train_step(rows) if tpu else train_step(model, store, rows)
    TrainState.create(config, metrics, store, Job.of(params))
    hooks += [AgreementHook(), ReplicaHook(), SaverHook(store, params)]
    return make_spec(ModeKeys.TRAIN, loss=metrics["loss"], train_op=train_op, training_hooks=hooks)
