"""An Estimator's `eval_metric_ops`: totals that grow batch by batch, and figures made from them."""

import math
from collections.abc import Mapping

import numpy as np

from gptmesh.runtime import tf
from gptmesh.tokenizer import Tokenizer


def streaming_metrics(
    scores: Mapping[str, tf.Tensor], labels: tf.Tensor, tokenizer: Tokenizer | None, n_vocab: int
) -> dict[str, tuple[tf.Tensor, tf.Operation]]:
    """From the results of `score`."""
    byte_lengths = np.zeros(n_vocab, np.int32)
    if tokenizer:
        byte_lengths[: tokenizer.n_vocab] = tokenizer.byte_lengths[:n_vocab]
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
