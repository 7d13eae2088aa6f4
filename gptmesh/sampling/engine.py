"""The decoding engine: continuous batching over a state that has a row, or slot, for each sample.

A waiting prompt takes a slot as soon as one is free. What some slot has already read of it is
copied from there, and the rest is prefilled. Then all slots decode one token together.

A context starts as the last `n_ctx` tokens of its prompt. When it outgrows `n_ctx`, its newest half
is read again. This file needs no TensorFlow: the steps are behind `Device`.
"""

import collections
import dataclasses
import itertools
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np

from gptmesh.config import Config
from gptmesh.errors import InputError
from gptmesh.model.decoder import decoder_of
from gptmesh.sampling.options import SampledIds, SamplingOptions

# A prefill pass reads at most about this many tokens in each shard, which bounds its memory.
_PREFILL_TOKENS = 1024
# A shared beginning is rounded down to this, so that more prompts go on from the same position.
_PREFIX_UNIT = 8
_CAPACITY_UNIT = 128


class Step(NamedTuple):
    """The input of one decoding step. Each is int32, with an entry for each slot."""

    tokens: np.ndarray
    positions: np.ndarray
    n_sampled: np.ndarray  # With `numbers` and the seed, this decides the slot's random draw.
    numbers: np.ndarray
    seen: np.ndarray  # [slots, any]: the tokens that the repetition penalty falls on, or -1.


class Rounding(NamedTuple):
    """Sizes are rounded up, and the more so where each new shape costs a compilation."""

    sizes_per_doubling: int
    least_width: int = 8  # Of a prefill.


class Device(Protocol):
    """Holds the state, and runs the functions of `steps/decode.py` on it."""

    n_shards: int  # Of the batch.
    rounding: Rounding

    def allocate(self, n_slots: int, capacity: int) -> None: ...

    def free(self) -> None: ...

    def rearrange(self, sources: np.ndarray, capacity: int) -> None: ...

    def prefill(
        self, slots: np.ndarray, tokens: np.ndarray, lengths: np.ndarray, start: int
    ) -> None: ...

    def decode(self, step: Step, options: SamplingOptions, logprobs: bool) -> Sequence[np.ndarray]:
        """Each slot's next token and, if asked for, its log-probability and its draw's entropy."""


@dataclasses.dataclass
class Sample:
    """A prompt's continuation, which the engine fills in."""

    prompt: Sequence[int]  # With any BOS token.
    number: int  # Its place among the prompts.
    ends_with: Callable[[int], bool] = lambda _: False  # Is shown each new token.
    max_tokens: int | None = None  # Its own limit, beside that of the options.
    tokens: list[int] = dataclasses.field(default_factory=list)  # Without an end-of-text.
    end: int | None = None  # The end-of-text that it stopped at.
    logprobs: list[float] = dataclasses.field(default_factory=list)
    finish_reason: Literal["stop", "length"] | None = None
    # With `logprobs`, the sum over its draws, an end-of-text's too, of the entropy in nats of the
    # model's softmax at the temperature, before the other filters.
    entropy: float = 0.0


@dataclasses.dataclass(eq=False)
class _Slot:
    sample: Sample | None = None  # None if it is free. It may still hold something of use.
    context: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.int32))
    n_read: int = 0  # How many of the context's tokens its state has read.
    row: int = 0  # Where that state lies in its shard, until `_lay_out` moves it.

    @property
    def n_unread(self) -> int:
        """Of the tokens to prefill. The context's last token is for `decode`."""
        return len(self.context) - 1 - self.n_read if self.sample else 0


class Engine:
    def __init__(self, config: Config, ids: SampledIds, device: Device) -> None:
        self._config, self._ids, self._device = config, ids, device
        self._can_rewind = decoder_of(config).can_rewind
        self._sizes_per_doubling, self._least_width = device.rounding
        self._shards: list[list[_Slot]] = [[] for _ in range(device.n_shards)]
        self._n_rows = self._capacity = 0
        self._in_use = threading.Lock()

    def run(
        self,
        samples: Iterable[Sample],
        options: SamplingOptions,
        logprobs: bool = False,
        keep_state: bool = False,
    ) -> Generator[Sample, None, None]:
        """Takes each sample when there is a slot for it, and gives them back finished, in order.

        With `keep_state`, the next run can reuse what this one read. The weights must then stay.
        """
        if not self._in_use.acquire(blocking=False):
            raise InputError("the model is already generating. Give all prompts in one call.")
        waiting, finished = iter(samples), False
        admitted: collections.deque[Sample] = collections.deque()
        try:
            while True:
                n_free = self._config.predict_batch_size - len(self._busy())
                for sample in itertools.islice(waiting, n_free):
                    admitted.append(sample)
                    self._admit(sample, options)
                if not admitted:
                    break
                if self._busy():
                    self._prefill()
                    self._decode(options, logprobs)
                while admitted and admitted[0].finish_reason:
                    yield admitted.popleft()
            finished = True
        finally:
            try:
                if not (finished and keep_state):
                    self._forget(free_memory=finished)
            finally:
                self._in_use.release()

    def free(self) -> None:
        """Drops the state that a finished run kept. A run under way keeps its own."""
        if self._in_use.acquire(blocking=False):
            try:
                self._forget(free_memory=True)
            finally:
                self._in_use.release()

    def _busy(self) -> list[_Slot]:
        return [slot for shard in self._shards for slot in shard if slot.sample]

    def _forget(self, free_memory: bool) -> None:
        """After a failure the device is left alone, since other ranks may be elsewhere by now."""
        held, self._shards = self._n_rows, [[] for _ in self._shards]
        self._n_rows = self._capacity = 0
        if held and free_memory:
            self._device.free()

    def _admit(self, sample: Sample, options: SamplingOptions) -> None:
        if not options.max_tokens:
            sample.finish_reason = "length"
            return
        shard = min(self._shards, key=lambda slots: sum(bool(x.sample) for x in slots))
        if all(slot.sample for slot in shard):
            shard.append(_Slot())
        slot = next(slot for slot in shard if not slot.sample)
        slot.sample = sample
        self._set_context(slot, self._config.n_ctx)
        self._borrow(slot, shard)

    def _all_tokens(self, sample: Sample) -> list[int]:
        return [*(sample.prompt if len(sample.prompt) else [self._ids.start]), *sample.tokens]

    def _set_context(self, slot: _Slot, most: int) -> None:
        """Makes it the sample's newest tokens."""
        assert slot.sample is not None
        tokens = self._all_tokens(slot.sample)
        context = np.array(tokens[-most:], np.int32)
        # Models rest their attention on the BOS token, and go astray without it.
        if tokens[0] == self._ids.bos and len(context) > 1:
            context[0] = tokens[0]
        slot.n_read, slot.context = self._n_usable(slot.context[: slot.n_read], context), context

    def _n_usable(self, read: np.ndarray, context: np.ndarray) -> int:
        """How much of `context` is served by a state that has `read` these tokens."""
        most = min(len(read), len(context) - 1)
        shared = int(np.argmin(np.append(read[:most] == context[:most], False)))
        if not self._can_rewind:
            return shared if shared == len(read) else 0
        return shared if shared == len(context) - 1 else shared - shared % _PREFIX_UNIT

    def _borrow(self, slot: _Slot, others: Iterable[_Slot]) -> None:
        """Takes the state of whichever has read the most of the slot's context."""
        for other in others if slot.n_unread else ():
            usable = self._n_usable(other.context[: other.n_read], slot.context)
            if usable > slot.n_read:
                slot.n_read, slot.row = usable, other.row

    def _lay_out(self) -> None:
        """Fits the state to the busy slots, and moves each slot's state to its own row."""
        most_rows = -(-self._config.predict_batch_size // len(self._shards))
        n_busy = max(sum(bool(slot.sample) for slot in shard) for shard in self._shards)
        n_rows = min(_round_up(n_busy, 1, self._sizes_per_doubling), most_rows)
        longest = max(len(slot.context) for slot in self._busy())
        room = _round_up(longest, _CAPACITY_UNIT, min(2, self._sizes_per_doubling))
        capacity = min(room, self._config.n_ctx)
        if capacity <= self._capacity <= 2 * capacity:  # Too little to gain from shrinking.
            capacity = self._capacity
        if (n_rows, capacity) != (self._n_rows, self._capacity):
            for shard in self._shards:
                shard[:] = [slot for slot in shard if slot.sample]
        for shard in self._shards:
            shard += [
                _Slot(row=min(i, max(0, self._n_rows - 1))) for i in range(len(shard), n_rows)
            ]
        sources = [slot.row for shard in self._shards for slot in shard]
        is_in_place = sources == list(range(n_rows)) * len(self._shards)
        if not self._n_rows:
            self._device.allocate(n_rows, capacity)
        elif (n_rows, capacity) != (self._n_rows, self._capacity) or not is_in_place:
            self._device.rearrange(np.array(sources, np.int32), capacity)
        self._n_rows, self._capacity = n_rows, capacity
        for shard in self._shards:
            for row, slot in enumerate(shard):
                slot.row = row

    def _prefill(self) -> None:
        """Reads each context up to its last token. Alike ones share a pass."""
        self._lay_out()
        while first := next((slot for slot in self._busy() if slot.n_unread), None):
            start, width = first.n_read, self._width(first)
            groups = [self._alike(shard, start, width) for shard in self._shards]
            n_rows = _round_up(max(map(len, groups)), 1, self._sizes_per_doubling)
            rows = np.full((len(groups), n_rows), -1, np.int32)
            lengths, tokens = np.zeros_like(rows), np.zeros((*rows.shape, width), np.int32)
            for number, group in enumerate(groups):
                for index, slot in enumerate(group):
                    new = slot.context[:-1][start : start + width]
                    rows[number, index], lengths[number, index] = slot.row, len(new)
                    tokens[number, index, : len(new)] = new
                    slot.n_read += len(new)
            self._device.prefill(rows.ravel(), tokens.reshape(-1, width), lengths.ravel(), start)
            for shard, group in zip(self._shards, groups, strict=True):
                for slot in shard:
                    self._borrow(slot, group)
            self._lay_out()

    def _width(self, slot: _Slot) -> int:
        width = _round_up(slot.n_unread, self._least_width, self._sizes_per_doubling)
        return min(width, _PREFILL_TOKENS, self._capacity - slot.n_read)

    def _alike(self, shard: list[_Slot], start: int, width: int) -> list[_Slot]:
        """The slots for one pass. One that can copy another's state afterwards waits for that."""
        group: list[_Slot] = []
        for slot in shard:
            fits = slot.n_unread and (slot.n_read, self._width(slot)) == (start, width)
            if fits and (len(group) + 1) * width <= _PREFILL_TOKENS:
                gains = (self._n_usable(x.context[:-1], slot.context) > start for x in group)
                group += [] if any(gains) else [slot]
        return group

    def _decode(self, options: SamplingOptions, logprobs: bool) -> None:
        slots = [slot for shard in self._shards for slot in shard]
        columns = np.zeros((4, len(slots)), np.int32)
        seen: list[list[int]] = [[] for _ in slots]
        for index, slot in enumerate(slots):
            if sample := slot.sample:
                columns[:, index] = slot.context[-1], slot.n_read, len(sample.tokens), sample.number
                if options.repetition_penalty != 1:
                    seen[index] = self._all_tokens(sample)
            else:  # A free slot computes too, which overwrites what it held.
                slot.n_read = 0
        step = Step._make([*columns, _padded(seen)])
        results = (x.tolist() for x in self._device.decode(step, options, logprobs))
        for slot, token, logprob, entropy in zip(slots, *results, strict=True):
            if slot.sample:
                slot.sample.entropy += entropy
                self._add(slot, token, [logprob] * logprobs, options.max_tokens)

    def _add(self, slot: _Slot, token: int, logprob: list[float], max_tokens: int) -> None:
        sample = slot.sample
        assert sample is not None
        slot.n_read, slot.context = slot.n_read + 1, np.append(slot.context, np.int32(token))
        if token in self._ids.eos:
            sample.end = token
        else:
            sample.tokens.append(token)
            sample.logprobs += logprob
        if token in self._ids.eos or sample.ends_with(token):
            sample.finish_reason, slot.sample = "stop", None
        elif len(sample.tokens) in (max_tokens, sample.max_tokens):
            sample.finish_reason, slot.sample = "length", None
        elif len(slot.context) > self._config.n_ctx:
            self._set_context(slot, (self._config.n_ctx + 1) // 2)


def _round_up(size: int, least_unit: int, sizes_per_doubling: int) -> int:
    """To one of a few sizes."""
    unit = max(least_unit, 2 ** (size.bit_length() - 1) // sizes_per_doubling)
    return size + -size % unit


def _padded(rows: list[list[int]]) -> np.ndarray:
    padded = np.full((len(rows), max(map(len, rows))), -1, np.int32)
    for own, row in zip(padded, rows, strict=True):
        own[: len(row)] = row
    return padded
