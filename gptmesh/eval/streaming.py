"""An Estimator's `eval_metric_ops`: totals that grow batch by batch, and figures made from them."""

import math
from collections.abc import Mapping

import numpy as np

from gptmesh.runtime import tf


def streaming_metrics(
    scores: Mapping[str, tf.Tensor], labels: tf.Tensor, byte_lengths: np.ndarray
) -> dict[str, tuple[tf.Tensor, tf.Operation]]:
    """From `BoundModel.scores`. `byte_lengths` gives each id's bytes, and 0 for a special one."""
    n_bytes = tf.where(labels >= 0, tf.gather(byte_lengths, tf.maximum(labels, 0)), 0)
    text_nll = tf.where(n_bytes > 0, scores["nll"], 0.0)
    parts = {**scores, "tokens": labels >= 0, "bytes": n_bytes, "text_nll": text_nll}
    sums = tf.compat.v1.Variable(
        tf.zeros(len(parts), tf.float64),
        trainable=False,
        collections=[tf.compat.v1.GraphKeys.LOCAL_VARIABLES],
        use_resource=True,
    )
    update = sums.assign_add([tf.reduce_sum(tf.cast(x, tf.float64)) for x in parts.values()]).op
    totals = dict(zip(parts, tf.unstack(sums), strict=True))
    # An Estimator keeps the name "loss" for its own mean over batches.
    figures = {
        "token_loss": totals["nll"] / totals["tokens"],
        "perplexity": tf.exp(totals["nll"] / totals["tokens"]),
        "bits_per_byte": totals["text_nll"] / math.log(2) / totals["bytes"],
        "accuracy": totals["correct"] / totals["tokens"],
        "mean_logits": totals["mean_logit"] / totals["tokens"],
    } | {f"total_{name}": total for name, total in totals.items()}
    return {name: (value, update) for name, value in figures.items()}
