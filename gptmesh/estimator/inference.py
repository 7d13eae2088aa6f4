"""The graphs of the EVAL and PREDICT modes."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gptmesh.eval.streaming import streaming_metrics
from gptmesh.runtime import sizes, tf
from gptmesh.sampling.loop import generate
from gptmesh.sampling.options import OPTION_TYPES, SamplingOptions
from gptmesh.sampling.vocabulary import SampledIds
from gptmesh.steps.binding import BoundModel
from gptmesh.tokenizer import Tokenizer


def evaluation(
    model: BoundModel,
    tokens: tf.Tensor,
    labels: tf.Tensor,
    tokenizer: Tokenizer | None,
    positions: tf.Tensor | None = None,
) -> dict[str, Any]:
    """The fields of an EVAL spec. Its predictions are each token's scores."""
    scores = model.scores(tokens, labels, positions)
    byte_lengths = np.zeros(model.n_vocab, np.int32)
    if tokenizer:
        known = tokenizer.byte_lengths[: model.n_vocab]
        byte_lengths[: len(known)] = known
    n_scored = tf.math.count_nonzero(labels >= 0, dtype=tf.float32)
    return {
        "loss": tf.math.divide_no_nan(tf.reduce_sum(scores["nll"]), n_scored),
        "predictions": scores,
        "eval_metric_ops": streaming_metrics(scores, labels, byte_lengths),
    }


def prediction(
    model: BoundModel,
    features: Mapping[str, tf.Tensor],
    tokenizer: Tokenizer | None,
    listener: Callable[[np.ndarray], np.ndarray] | None,
) -> dict[str, tf.Tensor]:
    """Samples if the features have `lengths`, and else gives logits."""
    if "lengths" not in features:
        return {"logits": model.logits(features["tokens"])}
    defaults = SamplingOptions()
    options = {
        name: tf.cast(features.get(name, getattr(defaults, name)), dtype)
        for name, dtype in OPTION_TYPES.items()
    }

    def tell_listener(tokens: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.numpy_function(listener, [tokens], tf.bool), [-1])

    return generate(
        model,
        features["tokens"],
        features["lengths"],
        options,
        row_numbers=features.get("row_numbers", tf.range(sizes(features["tokens"])[0])),
        ids=SampledIds.of(model.config, tokenizer),
        many_rows="many_rows" in features,
        n_reused=features.get("n_reused"),
        listener=tell_listener if listener else None,
    )
