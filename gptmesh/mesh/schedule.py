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
        """In each direction. The first round goes forward `stages - 1` more, to fill the stages."""
        return self.stages * self.interleave

    @property
    def n_ticks(self) -> Number:
        """In each direction. A stage is busy for `interleave * microbatches` of them."""
        return self.n_rounds * self.round_ticks + (self.microbatches - 1) % self.stages

    def forward_tick(self, round_: Number) -> Number:
        """A round's first. For the round after the last, it is `n_ticks`."""
        is_later = (round_ + self.n_rounds - 1) // self.n_rounds
        return self.backward_tick(round_) + (is_later - self._is_end(round_)) * (self.stages - 1)

    def backward_tick(self, round_: Number) -> Number:
        """A round's first. For the round after the last, it is `n_ticks`."""
        draining = self.n_ticks - self.n_rounds * self.round_ticks
        return round_ * self.round_ticks + self._is_end(round_) * draining

    def _is_end(self, round_: Number) -> Number:
        return round_ // self.n_rounds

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
        is_later = (item.chunk + self.interleave - 1) // self.interleave
        first = item.microbatch % self._n_first_kept
        later = self._n_first_kept + (item.chunk - 1) * self.stages + item.microbatch % self.stages
        return first + is_later * (later - first)

    @property
    def _n_first_kept(self) -> int:
        """The first stage is `stages - 1` ahead of a group going forward, and behind going back."""
        is_one_round = isinstance(self.microbatches, int) and self.microbatches <= self.stages
        return self.microbatches if is_one_round else 3 * self.stages - 2

    def _item(self, number: Number) -> Item:
        microbatch = number // self.round_ticks * self.stages + number % self.stages
        chunk = number // self.stages % self.interleave
        return Item(microbatch, chunk, (number >= 0) & (microbatch < self.microbatches))
