"""DPO (Rafailov et al., 2023), over rows of examples: chosen, rejected, chosen, rejected.

Its gradient is cross-entropy's, with each token weighted by how its pair fares.
"""

from collections.abc import Sequence

from gptmesh.model.lazy import Slice, Tensor, ops, tf
from gptmesh.model.objective import Microbatch, Objective

# In nats. A model that equals its reference differs from it by rounding, which varies by layout.
_TIE = 1e-3


class DirectPreference(Objective):
    data_shape = "preferences"
    reference = "start"
    metrics = ("loss", "reward_margin", "reward_accuracy")
    unit = "pairs"
    has_own_validation = True
    n_scoring_passes = 1

    def loss(self, batch: Microbatch) -> Sequence[Tensor]:
        assert batch.reference is not None
        nlls = [x.nll(batch.labels) for x in (batch.model, batch.reference)]
        columns = [*nlls, batch.labels, batch.tokens.documents]
        *sums, slopes = ops.sums_and_factors(self._compare, columns, len(self.metrics))
        return [*sums, *batch.token_loss(factors=slopes)[1:]]

    def counted(self, labels: Slice, examples: Slice) -> Slice:
        """The first token of each pair. Padding has no label, and so is no pair."""
        before = tf.pad(examples[:, :-1] // 2, [[0, 0], [1, 0]], constant_values=-1)
        has_label = _sum_by_pair(tf.cast(labels >= 0, tf.float32), examples) > 0
        return tf.not_equal(examples // 2, before) & has_label

    def validation_sums(
        self, nll: Slice, reference_nll: Slice, labels: Slice, examples: Slice
    ) -> Sequence[Slice]:
        return self._compare(nll, reference_nll, labels, examples)[:-1]

    def _compare(
        self, nll: Slice, reference_nll: Slice, labels: Slice, examples: Slice
    ) -> list[Slice]:
        """The sum of each metric, and then the loss's slope in each token's `nll`."""
        beta = self.config.dpo_beta
        signs = beta * tf.cast(1 - 2 * (examples % 2), tf.float32)
        margins = _sum_by_pair(signs * (reference_nll - nll), examples)
        once = tf.cast(self.counted(labels, examples), tf.float32)
        terms = tf.nn.softplus(-margins), margins, tf.cast(margins > beta * _TIE, tf.float32)
        return [*(tf.reduce_sum(term * once) for term in terms), signs * tf.sigmoid(-margins)]


def _sum_by_pair(x: Slice, examples: Slice) -> Slice:
    """[batch, sequence] gives the same, with each token's entry summed over its pair."""
    rows, length = ops.sizes(x)
    pairs = tf.range(rows)[:, None] * length + examples // 2
    return tf.gather(tf.math.unsorted_segment_sum(x, pairs, rows * length), pairs)


OBJECTIVE = DirectPreference
