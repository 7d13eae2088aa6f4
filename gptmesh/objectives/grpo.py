"""GRPO (Shao et al., 2024), as TRL has it by default: one update for each batch of answers.

The sampler is the model being trained, so the importance ratio is 1 and nothing is clipped. What is
left is cross-entropy, with each answer's tokens weighted by its advantage.
"""

from collections.abc import Sequence

import numpy as np

from gptmesh.config import Config
from gptmesh.model.lazy import Slice, Tensor, ops, tf
from gptmesh.model.objective import Microbatch, Objective, Prediction

_LEAST_DEVIATION = 1e-4


def advantages_of(rewards: np.ndarray) -> np.ndarray:
    """[prompts, answers]: each reward's distance from its group's mean, in deviations.

    A NaN is an answer that nothing could score. It is left out, and its advantage is 0.
    """
    advantages = np.zeros(rewards.shape)
    for own, group in zip(advantages, rewards, strict=True):
        scored = ~np.isnan(group)
        if len(set(values := group[scored])) > 1:
            own[scored] = (values - values.mean()) / (values.std(ddof=1) + _LEAST_DEVIATION)
    return advantages


class GroupRelativePolicy(Objective):
    data_shape = "prompts"

    def loss(self, batch: Microbatch) -> Sequence[Tensor]:
        temperature = self.config.grpo_temperature
        batch = batch._replace(
            model=_at_temperature(batch.model, temperature),
            reference=batch.reference and _at_temperature(batch.reference, temperature),
        )
        columns = [batch.advantages]
        if batch.reference:
            columns += [x.nll(batch.labels) for x in (batch.model, batch.reference)]
        *sums, slopes = ops.sums_and_factors(self._weigh, columns, len(self.metrics))
        _, d_hidden, d_table = batch.token_loss(factors=slopes)
        return [*sums, ops.scale(d_hidden, 1 / temperature), d_table]

    def _weigh(self, advantages: Slice, *nlls: Slice) -> list[Slice]:
        """The sum of each metric, and then the loss's slope in each token's `nll`.

        Each column is 0 where a token has no label.
        """
        loss = -tf.reduce_sum(advantages)
        if not nlls:
            return [loss, advantages]
        beta, log_ratio = self.config.grpo_beta, nlls[0] - nlls[1]
        kl = tf.reduce_sum(tf.math.expm1(log_ratio) - log_ratio)
        # With the importance ratio's own slope, this is an unbiased gradient of the divergence.
        return [loss + beta * kl, kl, advantages + beta * log_ratio]


class PenalizedPolicy(GroupRelativePolicy):
    reference = "start"
    metrics = ("loss", "kl")
    n_scoring_passes = 1


def _at_temperature(prediction: Prediction, temperature: float) -> Prediction:
    """Dividing capped logits is the same as dividing the raw ones and the cap."""
    cap = prediction.head.soft_cap
    return prediction._replace(
        hidden=ops.scale(prediction.hidden, 1 / temperature),
        head=prediction.head._replace(soft_cap=cap and cap / temperature),
    )


def _of(config: Config) -> Objective:
    return (PenalizedPolicy if config.grpo_beta else GroupRelativePolicy)(config)


OBJECTIVE = _of
