"""The input of training and scoring."""

from typing import NamedTuple

from gptmesh.runtime import tf


class Rows(NamedTuple):
    """Each is [batch, sequence], and all but `advantages` are int32."""

    tokens: tf.Tensor
    labels: tf.Tensor = None  # Each token's successor, or -1 where none is scored.
    # If examples are packed. One begins at 0, or at ~p if it goes on counting from position p, as a
    # masked document does.
    positions: tf.Tensor | None = None
    last_readers: tf.Tensor | None = None  # If examples share their beginnings, as in `Tokens`.
    advantages: tf.Tensor | None = None

    @property
    def examples(self) -> tf.Tensor | None:
        """Which of its row's examples each token is in, from 0."""
        if self.positions is None:
            return None
        return tf.cumsum(tf.cast(self.positions <= 0, tf.int32), 1) - 1

    @property
    def plain_positions(self) -> tf.Tensor:
        if self.positions is None:
            return tf.range(tf.shape(self.tokens)[1]) + tf.zeros_like(self.tokens)
        return tf.maximum(self.positions, -1 - self.positions)
