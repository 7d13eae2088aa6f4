"""The engine's scheduling, on a device whose state is simply the tokens that it has read."""

import itertools
import random
import zlib

import numpy as np
import pytest

from gptmesh.errors import InputError
from gptmesh.sampling.engine import Engine, Rounding, Sample
from gptmesh.sampling.options import SampledIds, SamplingOptions
from tests.helpers import language_model, small_config

IDS = SampledIds(count=37, entmax=False, start=1, eos=(0,), bos=1)


def next_token(context, n_sampled, number):
    return zlib.crc32(np.int32([*context, n_sampled, number]).tobytes()) % 37


class ListDevice:
    """It fails wherever a real one would give a wrong answer."""

    rounding = Rounding(sizes_per_doubling=2)

    def __init__(self, n_shards, recurrent):
        self.n_shards, self.recurrent = n_shards, recurrent
        self.n_prefilled, self.n_steps, self.shapes = 0, 0, set()

    def free(self):
        self.rows = None

    def allocate(self, n_slots, capacity):
        self.rows, self.capacity = [["stale"] for _ in range(n_slots * self.n_shards)], capacity

    def of_shard(self, slots, index):
        n_slots = len(self.rows) // self.n_shards
        assert 0 <= slots[index] < n_slots and len(slots) % self.n_shards == 0
        return self.rows[index * self.n_shards // len(slots) * n_slots + slots[index]]

    def rearrange(self, sources, capacity):
        self.rows = [self.of_shard(sources, i)[:capacity] for i in range(len(sources))]
        self.capacity = capacity

    def read(self, row, start, tokens):
        assert start == 0 or (start == len(row) if self.recurrent else start <= len(row))
        assert start + len(tokens) <= self.capacity
        row[start:] = tokens

    def prefill(self, slots, tokens, lengths, start):
        assert start + tokens.shape[1] <= self.capacity
        for i in np.flatnonzero(slots >= 0):
            self.read(self.of_shard(slots, i), start, tokens[i, : lengths[i]].tolist())
        self.n_prefilled += lengths.sum()
        self.shapes.add(tokens.shape)

    def decode(self, step, options, logprobs):
        for row, token, position in zip(self.rows, step.tokens, step.positions, strict=True):
            self.read(row, position, [token])
        self.n_steps += 1
        tokens = list(map(next_token, self.rows, step.n_sampled, step.numbers))
        return np.array(tokens), *np.zeros((2, len(tokens)))


def engine_of(n_slots=8, n_shards=1, n_ctx=4096, kind="global", ids=IDS):
    keys = {"attention_types": [[[kind], 2]], "n_ctx": n_ctx}
    config = small_config(**keys, predict_batch_size=n_slots)
    device = ListDevice(n_shards, kind == "linear")
    return Engine(config, ids, device), device


def alone(prompt, number, max_tokens, n_ctx):
    """The documented rule, for one prompt with nothing kept."""
    tokens, new = prompt or [1], []
    context = tokens[-n_ctx:]
    while len(new) < max_tokens:
        if tokens[0] == 1 and len(context) > 1:
            context[0] = 1
        if not (token := next_token(context, len(new), number)):
            return new, "stop"
        new.append(token)
        context = [*context, token]
        context = context[-((n_ctx + 1) // 2) :] if len(context) > n_ctx else context
    return new, "length"


@pytest.mark.parametrize("seed", range(60))
def test_a_sample_is_what_it_would_be_alone(seed):
    rng = random.Random(seed)
    n_ctx, kind = rng.choice([1, 7, 50, 300, 3000]), rng.choice(["global", "linear"])
    engine, _ = engine_of(rng.choice([1, 2, 5, 12]), rng.choice([1, 1, 2, 3]), n_ctx, kind)
    texts = [[rng.randrange(1, 4) for _ in range(2500)] for _ in range(3)]
    for _ in range(3):
        lengths = [0, 1, 2, 17, 40, 41, 130, rng.randrange(2500)]
        prompts = [rng.choice(texts)[: rng.choice(lengths)] for _ in range(rng.choice([1, 1, 20]))]
        options = SamplingOptions(max_tokens=rng.choice([0, 1, 9, 60]))
        found = list(engine.run(map(Sample, prompts, range(99)), options, keep_state=seed % 2))
        assert [(x.tokens, x.finish_reason) for x in found] == [
            alone(prompt, number, options.max_tokens, n_ctx)
            for number, prompt in enumerate(prompts)
        ]
        texts[0] = prompts[-1] + found[-1].tokens + texts[0]  # As a chat goes on.


@pytest.mark.parametrize("kind", ["global", "linear"])
def test_eight_samples_of_one_long_prompt_read_it_once(kind):
    engine, device = engine_of(kind=kind)
    samples = list(engine.run((Sample([2] * 3000, n) for n in range(8)), SamplingOptions(20)))
    assert device.n_prefilled == 2999 and len({tuple(x.tokens) for x in samples}) == 8


def test_a_beginning_that_prompts_share_is_read_once():
    engine, device = engine_of()
    list(engine.run((Sample([2] * 320 + [3 + n] * 5, n) for n in range(30)), SamplingOptions(5)))
    assert device.n_prefilled == 320 + 30 * 4


def test_a_waiting_prompt_starts_as_soon_as_a_slot_is_free():
    engine, device = engine_of(n_slots=2, ids=SampledIds(37, False, 1, eos=()))
    samples = [Sample([2], 0), *(Sample([2], n, lambda _: True) for n in range(1, 11))]
    assert list(engine.run(samples, SamplingOptions(10))) == samples
    assert device.n_steps == 10 and [len(x.tokens) for x in samples] == [10] + [1] * 10


def test_endless_prompts_stream_through_in_a_few_shapes():
    (engine, device), numbers = engine_of(), itertools.count()
    endless = (Sample([2 + n % 35] * (n * 7 % 500), n) for n in numbers)
    found = itertools.islice(engine.run(endless, SamplingOptions(5)), 500)
    assert [x.number for x in found] == list(range(500)) and next(numbers) < 550
    assert {width for _, width in device.shapes} <= {
        8,
        16,
        24,
        32,
        48,
        64,
        96,
        128,
        192,
        256,
        384,
        512,
    }


def test_a_call_from_inside_another_is_refused_and_the_next_one_works():
    engine, _ = engine_of(ids=SampledIds(37, False, 1, eos=()))
    nested = Sample([2], 0, lambda _: list(engine.run([Sample([3], 0)], SamplingOptions())))
    with pytest.raises(InputError, match="already generating"):
        list(engine.run([nested], SamplingOptions()))
    [sample] = engine.run([Sample([2], 0)], SamplingOptions(1))
    assert sample.tokens == [next_token([2], 0, 0)]


def test_closing_a_model_ends_a_call_that_is_under_way():
    model = language_model(small_config(eos_id=None))
    closing = Sample([2], 0, lambda _: model.close())
    with pytest.raises(InputError, match="is closed"):
        list(model.sample([closing], SamplingOptions(max_tokens=4)))
