"""The contract between a `model_fn` and an Estimator, as `tf.estimator` defined it."""

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from gptmesh.runtime import tf


class ModeKeys:
    TRAIN = "train"
    EVAL = "eval"
    PREDICT = "infer"


@dataclasses.dataclass(frozen=True)
class EstimatorSpec:
    mode: str
    predictions: Mapping[str, tf.Tensor] | None = None
    loss: tf.Tensor | None = None
    train_op: tf.Operation | None = None
    eval_metric_ops: Mapping[str, tuple[tf.Tensor, tf.Operation]] | None = None
    training_hooks: Sequence[tf.compat.v1.train.SessionRunHook] = ()
    evaluation_hooks: Sequence[tf.compat.v1.train.SessionRunHook] = ()
    prediction_hooks: Sequence[tf.compat.v1.train.SessionRunHook] = ()


def make_spec(mode: str, **parts: Any) -> EstimatorSpec:
    """`tf.estimator.Estimator` accepts only its own class, which has the same fields."""
    original = sys.modules.get("tensorflow_estimator.python.estimator.model_fn")
    return (original.EstimatorSpec if original else EstimatorSpec)(mode, **parts)
