"""The public `model_fn`: an adapter from an Estimator's three modes to the typed steps."""

import collections
from collections.abc import Callable, Mapping
from typing import Any, cast

from gptmesh.cluster.engine import on_xla
from gptmesh.cluster.job import Job
from gptmesh.config import Config
from gptmesh.errors import InputError
from gptmesh.estimator.hooks.replicas import AgreementHook, ReplicaHook
from gptmesh.estimator.hooks.saver import SaverHook
from gptmesh.estimator.hooks.state import TrainState
from gptmesh.estimator.on_xla import call_generate, call_step, call_train_step
from gptmesh.estimator.restore import Binder, model_binder
from gptmesh.estimator.spec import EstimatorSpec, ModeKeys, make_spec
from gptmesh.eval.streaming import streaming_metrics
from gptmesh.mesh.native import register_kernels
from gptmesh.mesh.precision import for_training
from gptmesh.runs.checkpoints import Checkpoints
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
            GRPO also takes float32 `advantages`, like `tokens`.
            In a job of several processes, TRAIN takes only this one's rows.
        labels: For TRAIN and EVAL, each token's successor, or -1 where none is scored.
        params: `config`, with `n_vocab` set. Optionally `tokenizer`, which is saved in checkpoints
            and gives bits per byte, and `start`, a `Snapshot` to restore in place of the newest
            checkpoint in `model_path`. With `frozen` true it can never train, and holds all its
            matrices as `weight_dtype` says. Without `job`, a `Job`, it runs in one process.
    """
    rows = Rows(features["tokens"], labels, features.get("positions"))
    if mode == ModeKeys.TRAIN:
        of_answers = {name: features.get(name) for name in ("last_readers", "advantages")}
        return _training(rows._replace(**of_answers), params)
    binder, config = model_binder(params), params["config"]
    hooks = binder.hooks
    if mode == ModeKeys.EVAL:
        scores = _run(binder, score, rows)
        n_scored = tf.math.count_nonzero(rows.labels >= 0, dtype=tf.float32)
        return make_spec(
            mode,
            loss=tf.math.divide_no_nan(tf.reduce_sum(scores["nll"]), n_scored),
            predictions=scores,
            eval_metric_ops=streaming_metrics(
                scores, labels, params.get("tokenizer"), config.n_vocab
            ),
            evaluation_hooks=hooks,
        )
    if "lengths" in features:
        options = {
            name: tf.cast(features.get(name, getattr(SamplingOptions, name)), dtype)
            for name, dtype in OPTION_TYPES.items()
        }
        ids = SampledIds.of(config, params.get("tokenizer"))
        inputs = rows.tokens, features["lengths"], options, ids
        predictions = (
            call_generate(binder, *inputs) if on_xla() else generate(binder.bind(), *inputs)
        )
    else:
        predictions = {"logits": _run(binder, logits, rows.tokens)}
    return make_spec(mode, predictions=predictions, prediction_hooks=hooks)


def _run(binder: Binder, step: Callable[..., Any], *inputs: Any) -> Any:
    if on_xla():
        return call_step(binder, step, *inputs)
    return binder.mesh.in_programs(lambda: step(binder.bind(), *inputs))


def _training(rows: Rows, params: Mapping[str, Any]) -> EstimatorSpec:
    if params.get("frozen"):
        raise InputError('a model with "frozen" in its params cannot train. Leave that out.')
    config = _with_precision(params["config"], Job.of(params))
    # Not a copy, since `Runner.restore` later changes "start".
    params = collections.ChainMap({"config": config}, cast(dict[str, Any], params))
    binder = model_binder(params, training=True, reference=True)
    store, hooks = binder.store, binder.hooks
    global_step = tf.compat.v1.train.get_or_create_global_step()
    step = tf.identity(global_step)
    if on_xla():
        metrics = call_train_step(binder, rows, step)
    else:
        metrics = binder.mesh.in_programs(lambda: train_step(binder.bind(), store, rows, step))
    train_op = global_step.assign(metrics["step"]).op
    TrainState.create(config, metrics, store, Job.of(params))
    hooks += [AgreementHook(), ReplicaHook(), SaverHook(store, params)]
    return make_spec(ModeKeys.TRAIN, loss=metrics["loss"], train_op=train_op, training_hooks=hooks)


def _with_precision(config: Config, job: Job) -> Config:
    def recorded() -> str | None:
        last = Checkpoints(config.model_path).newest()
        return last.config.precision if last and last.step else None

    register_kernels(config.precision)  # If TensorFlow refuses them, int16 cannot run.
    is_auto = config.precision == "auto"
    return for_training(config, job, job.from_chief("the record", recorded) if is_auto else None)
