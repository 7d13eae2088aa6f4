"""Losses from logits [tokens, vocabulary] that come in tiles of the vocabulary.

A criterion first takes each token's statistics over all tiles and devices. A tile's gradient then
needs only that tile and those statistics.
"""

from collections.abc import Generator, Sequence
from typing import NamedTuple

from gptmesh.mesh.fused import Max, Sum
from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.xla import compiled, to_float32
from gptmesh.ops.attention import MASKED_LOGIT, soft_capped

ENTMAX_ALPHA = 1.3
_POWER = 1 / (ENTMAX_ALPHA - 1)
_NEWTON_STEPS = 10  # Enough for float32, on flat and steep logits alike.

# Each token's loss, and the statistics that its gradient needs.
Statistics = Generator[Sum | Max, tf.Tensor, tuple[tf.Tensor, tuple[tf.Tensor, ...]]]


class Head(NamedTuple):
    """How the output of the last matmul becomes logits."""

    n_vocab: int
    soft_cap: float | None = None

    @property
    def native_settings(self) -> dict[str, float]:
        return {"n_vocab": self.n_vocab, "soft_cap": self.soft_cap or 0}

    def capped(self, raw_logits: tf.Tensor) -> tf.Tensor:
        return soft_capped(to_float32(raw_logits), self.soft_cap)

    def slope(self, raw_logits: tf.Tensor) -> tf.Tensor:
        """The derivative of `capped`."""
        return 1 - tf.square(self.capped(raw_logits) / self.soft_cap) if self.soft_cap else 1.0

    def logits(self, raw_logits: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
        """Gives no probability to the ids that only pad the vocabulary."""
        return tf.where(ids < self.n_vocab, self.capped(raw_logits), MASKED_LOGIT)


class Tile(NamedTuple):
    raw_logits: tf.Tensor  # [tokens, ids]
    ids: tf.Tensor


def softmax_parts(
    logits: tf.Tensor, labels: tf.Tensor, ids: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Of part of the vocabulary: the top logit, the sum of exp(logit - top), the label's logit."""
    top = tf.reduce_max(logits, -1)
    total = tf.reduce_sum(tf.exp(logits - top[:, None]), -1)
    local, size = labels - ids[0], ids.shape[0]
    picked = tf.gather(logits, tf.clip_by_value(local, 0, size - 1), batch_dims=1)
    return top, total, tf.where((local >= 0) & (local < size), picked, 0.0)


@compiled
def tile_parts(tile: Tile, labels: tf.Tensor, *, head: Head) -> tf.Tensor:
    return tf.stack(softmax_parts(head.logits(*tile), labels, tile.ids))


class CrossEntropy(NamedTuple):
    head: Head
    z_loss: float = 0.0

    def statistics(
        self, tiles: Sequence[Tile], parts: tf.Tensor, vocab: mtf.Dimension
    ) -> Statistics:
        """`parts` is [3, tiles, tokens], from `tile_parts`."""
        tops, totals, picked = tf.unstack(parts)
        top = yield Max(tf.reduce_max(tops, 0), [vocab])
        sums = yield Sum(tf.reduce_sum([totals * tf.exp(tops - top), picked], 1), [vocab])
        log_z = top + tf.math.log(sums[0])
        return log_z - sums[1], (log_z,)

    def gradient(self, logits: tf.Tensor, log_z: tf.Tensor) -> tf.Tensor:
        """The loss's gradient by the logits, before 1 is subtracted at the label."""
        return tf.exp(logits - log_z[:, None]) * (1 + 2 * self.z_loss * log_z[:, None])


def _entmax_base(logits: tf.Tensor, top: tf.Tensor, threshold: tf.Tensor) -> tf.Tensor:
    return tf.nn.relu((logits - top[:, None]) / _POWER - threshold[:, None])


@compiled
def _entmax_sums(tile: Tile, top: tf.Tensor, threshold: tf.Tensor, *, head: Head) -> tf.Tensor:
    base = _entmax_base(head.logits(*tile), top, threshold)
    slope = base ** (_POWER - 1)
    return tf.stack([tf.reduce_sum(x, -1) for x in (slope, slope * base, slope * base * base)])


class Entmax(NamedTuple):
    """Probabilities are relu((alpha - 1) * logit - threshold) ^ (1 / (alpha - 1)): often 0."""

    head: Head

    def threshold(self, tiles: Sequence[Tile], top: tf.Tensor, vocab: mtf.Dimension) -> Statistics:
        """The sum of each token's probabilities to the power alpha, and its threshold."""
        # Newton's method on a norm, which is convex and nearly straight, so it never overshoots.
        threshold = -tf.ones_like(top)
        for _ in range(_NEWTON_STEPS):
            sums = [_entmax_sums(tile, top, threshold, head=self.head) for tile in tiles]
            slope, total, powers = tf.unstack((yield Sum(tf.add_n(sums), [vocab])))
            threshold += (total - total ** (1 - 1 / _POWER)) / slope
        return powers, (top, threshold)

    def statistics(
        self, tiles: Sequence[Tile], parts: tf.Tensor, vocab: mtf.Dimension
    ) -> Statistics:
        top = yield Max(tf.reduce_max(parts[0], 0), [vocab])
        picked = yield Sum(tf.reduce_sum(parts[2], 0), [vocab])
        powers, (_, threshold) = yield from self.threshold(tiles, top, vocab)
        # The Fenchel-Young loss: the expected logit plus Tsallis entropy, less the label's logit.
        expected = (powers + threshold) * _POWER
        return top - picked + expected + (1 - powers) * _POWER / ENTMAX_ALPHA, (top, threshold)

    def gradient(self, logits: tf.Tensor, top: tf.Tensor, threshold: tf.Tensor) -> tf.Tensor:
        """The probabilities, which are also the gradient before 1 is subtracted at the label."""
        return _entmax_base(logits, top, threshold) ** _POWER


Criterion = CrossEntropy | Entmax
