"""What each stage of a pipeline does when. Needs no TensorFlow; its numbers may be tensors.

A stage's items of work are its chunks of layers, each on each microbatch. Microbatches go in
groups, of one for each stage. A group passes through all stages' first chunks, then through their
second ones. At each tick every stage does one item, and passes its result on.

A round is the forward ticks that finish a group, that group's losses, of which each stage computes
one, and as many backward ticks. The pipeline stays full between rounds, as in 1F1B.
"""

from typing import Any, NamedTuple

Number = Any  # An int, or an int32 scalar.


class Item(NamedTuple):
    microbatch: Number
    chunk: Number  # Among the stage's own.
    is_real: Number  # If not, the stage is idle.


class Schedule(NamedTuple):
    stages: int
    interleave: int
    microbatches: Number

    @property
    def n_rounds(self) -> Number:
        return -(-self.microbatches // self.stages)

    @property
    def round_ticks(self) -> int:
        """In each direction, besides those that fill the pipeline and drain it."""
        return self.stages * self.interleave

    @property
    def n_ticks(self) -> Number:
        """In each direction. A stage is busy for `interleave * microbatches` of them."""
        return self.n_rounds * self.round_ticks + (self.microbatches - 1) % self.stages

    def forward_ticks(self, round_: Number) -> tuple[Number, Number]:
        """The first, and the one after the last. The first stage runs ahead of the round."""
        start, ahead = round_ * self.round_ticks, self.stages - 1
        return _where(round_ > 0, start + ahead, 0), self._stop(round_, ahead)

    def backward_ticks(self, round_: Number) -> tuple[Number, Number]:
        return round_ * self.round_ticks, self._stop(round_, 0)

    def forward_item(self, tick: Number, stage: Number) -> Item:
        return self._item(tick - stage)

    def backward_item(self, tick: Number, stage: Number) -> Item:
        item = self._item(tick - (self.stages - 1 - stage))
        return item._replace(chunk=self.interleave - 1 - item.chunk)

    @property
    def n_kept(self) -> int:
        """For how many items a stage has room to keep what the backward pass needs."""
        return self._n_first_kept + (self.interleave - 1) * self.stages

    def kept_at(self, item: Item) -> Number:
        """Where among those. A later chunk's backward pass is in the round of its forward pass."""
        later = self._n_first_kept + (item.chunk - 1) * self.stages + item.microbatch % self.stages
        return _where(item.chunk > 0, later, item.microbatch % self._n_first_kept)

    @property
    def _n_first_kept(self) -> int:
        """The first stage is `stages - 1` ahead of a group going forward, and behind going back."""
        is_one_round = isinstance(self.microbatches, int) and self.microbatches <= self.stages
        return self.microbatches if is_one_round else 3 * self.stages - 2

    def _item(self, number: Number) -> Item:
        microbatch = number // self.round_ticks * self.stages + number % self.stages
        chunk = number // self.stages % self.interleave
        return Item(microbatch, chunk, (number >= 0) & (microbatch < self.microbatches))

    def _stop(self, round_: Number, ahead: int) -> Number:
        """The last round goes on until every stage is done."""
        usual = (round_ + 1) * self.round_ticks + ahead
        return _where(round_ + 1 < self.n_rounds, usual, self.n_ticks)


def _where(condition: Any, x: Number, y: Number) -> Number:
    if isinstance(condition, bool):
        return x if condition else y
    from gptmesh.runtime import tf

    return tf.where(condition, x, y)
