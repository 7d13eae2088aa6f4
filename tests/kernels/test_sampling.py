"""The sampling kernel picks the tokens that a sort in float64 and TensorFlow's version pick."""

import dataclasses

import numpy as np
import pytest
import torch

from gptmesh.estimator.decoding import as_arrays
from gptmesh.mesh.random import make_key, uniform
from gptmesh.ops import Head
from gptmesh.runtime import tf
from gptmesh.sampling.filters import sample
from gptmesh.sampling.options import SampledIds, SamplingOptions
from tests.kernels.harness import BUILDS, load, run

OPTIONS = {
    "greedy": SamplingOptions(temperature=0, top_k=3, top_p=0.5),
    "greedy with a penalty": SamplingOptions(temperature=0, repetition_penalty=1.7),
    "plain": SamplingOptions(seed=2**62 + 5),
    "hot": SamplingOptions(temperature=50, repetition_penalty=0.1),
    "cold": SamplingOptions(temperature=1e-30, top_p=0.9),
    "top_k 1": SamplingOptions(top_k=1),
    "top_k 5": SamplingOptions(temperature=4, top_k=5),
    "top_k 900": SamplingOptions(temperature=9, top_k=900),
    "top_p 0.9": SamplingOptions(temperature=1.5, top_p=0.9),
    "top_p 0.05": SamplingOptions(temperature=5, top_p=0.05),
    "top_p near 0": SamplingOptions(temperature=5, top_p=1e-30),
    "all": SamplingOptions(temperature=2, top_k=40, top_p=0.6, repetition_penalty=1.3, seed=7),
}


@dataclasses.dataclass
class Batch:
    logits: np.ndarray  # [rows, padded vocabulary]
    head: Head
    n_ids: int

    def __post_init__(self):
        random, rows = np.random.default_rng(0), len(self.logits)
        self.logits = np.float32(self.logits)
        self.n_sampled, self.numbers = random.integers(-9, 2**31, (2, rows), np.int32)
        # The likeliest ids, one of them twice, and ids that have no logit.
        likeliest = np.argsort(-self.logits[:, : self.n_ids])[:, :3]
        absent = np.tile([-1, self.n_ids, 2**31 - 1], (rows, 1))
        self.seen = np.int32(np.hstack([likeliest, likeliest[:, :1], absent]))

    def sample(self, kernels, options, logprobs=True):
        arrays = self.logits[:, None], self.seen, self.n_sampled, self.numbers, as_arrays(options)
        inputs = tf.nest.map_structure(tf.constant, arrays)
        ids, asks = SampledIds(self.n_ids, False, 0, ()), logprobs is not None
        return sample(kernels, *inputs, self.head, ids, tf.constant(logprobs) if asks else None)

    def on_every_version(self, options, logprobs=True):
        versions = {"tensorflow": None} | {name: load(name) for name in BUILDS}
        versions |= {f"{name} alone": load(name, threads=1) for name in BUILDS}
        found = run(lambda: {k: self.sample(x, options, logprobs) for k, x in versions.items()})
        for name in BUILDS:
            for x, y in zip(found[name], found[f"{name} alone"], strict=True):
                assert x.tobytes() == y.tobytes(), f"{name} depends on its threads"
        return found

    def in_float64(self, options):
        logits, cap = np.float64(self.logits[:, : self.head.n_vocab]), self.head.soft_cap
        logits = cap * np.tanh(logits / cap) if cap else logits
        numbers = np.int64(options.seed), np.int64(self.n_sampled), np.int64(self.numbers)
        # tests/mesh/test_random.py checks this hash.
        draws = run(lambda: uniform(make_key(*map(tf.constant, numbers)), [tf.range(self.n_ids)]))
        rows = zip(logits[:, : self.n_ids], self.seen, np.float64(draws), strict=True)
        tokens = [pick(*row, options) for row in rows]
        logprobs = logits[range(len(logits)), tokens] - np.logaddexp.reduce(logits, 1)
        if not options.temperature:
            return tokens, logprobs, np.zeros(len(logits))
        probabilities = torch.tensor(logits / options.temperature).softmax(-1)
        return tokens, logprobs, torch.special.entr(probabilities).sum(-1)


def pick(logits, seen, draws, options):
    penalty = np.where(np.isin(range(len(logits)), seen), options.repetition_penalty, 1)
    logits = np.where(logits > 0, logits / penalty, logits * penalty)
    if not options.temperature:
        return logits.argmax()
    logits = (logits - logits.max()) / options.temperature
    kept = np.sort(logits)[::-1]
    kept = kept[kept >= kept[: options.top_k or None][-1]]
    mass = np.exp(kept).cumsum()
    least = kept[np.searchsorted(mass, options.top_p * mass[-1])]
    noise = -np.log(-np.log(np.maximum(draws, 2.0**-25)))
    return np.where(logits >= least, logits + noise, -np.inf).argmax()


def check(batch, options):
    tokens, logprobs, entropies = batch.in_float64(options)
    for name, found in batch.on_every_version(options).items():
        np.testing.assert_array_equal(found[0], tokens, name)
        np.testing.assert_allclose(found[1], logprobs, rtol=0, atol=1e-5, err_msg=name)
        np.testing.assert_allclose(found[2], entropies, rtol=0, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_picks_the_same_tokens(name):
    logits = np.random.default_rng(1).normal(0, 3, (48, 5008))
    logits[::4] = np.round(logits[::4] / 2) * 2  # Ties, also at the top and at each cutoff.
    logits[1::8] = np.sort(logits[1::8])  # The likeliest ids share a block.
    logits[2::8] -= 30
    logits[3::8, 3:] = -np.inf  # Fewer ids than top_k are possible.
    logits[7] = 0
    logits[:, 4999:] = 20  # These may not be chosen.
    check(Batch(logits, Head(5003), n_ids=4999), OPTIONS[name])


@pytest.mark.parametrize("size", [1, 3, 64, 65, 49152])
def test_any_size_of_vocabulary(size):
    batch = Batch(np.random.default_rng(size).normal(0, 2, (9, size)), Head(size), size)
    for name in ("greedy", "top_p 0.9", "all"):
        check(batch, OPTIONS[name])


@pytest.mark.parametrize("cap", [2.0, 30.0, 1e4])
def test_the_soft_cap_comes_before_the_filters(cap):
    logits = np.random.default_rng(2).normal(0, 3, (32, 301))
    check(Batch(logits, Head(299, cap), 290), OPTIONS["all"])


def test_many_draws_from_a_long_tail_are_the_same():
    """Few of them are won by the largest noise, which is where the kernel's bounds matter."""
    logits = np.zeros((4000, 200))
    logits[:, :190] = np.linspace(-13, -2, 190)
    check(Batch(logits, Head(200), 200), OPTIONS["plain"])


@pytest.mark.parametrize("name", ["greedy", "plain", "all"])
def test_logits_that_are_not_finite_give_a_real_id_and_no_probability(name):
    logits = np.random.default_rng(3).normal(size=(7, 131))
    logits[0], logits[1], logits[2, :70], logits[3, 130] = np.nan, -np.inf, np.nan, np.nan
    logits[4, 77], logits[5, [9, 99]] = np.inf, np.inf
    found = Batch(logits, Head(131), 131).on_every_version(OPTIONS[name])
    for version, (tokens, logprobs, entropies) in found.items():
        np.testing.assert_array_equal(tokens, found["tensorflow"][0], version)
        assert ((tokens >= 0) & (tokens < 131)).all()
        assert np.isnan(logprobs).tolist() == [True] * 6 + [False], version
        assert np.isnan(entropies).tolist() == [name != "greedy"] * 6 + [False], version


def test_rows_may_share_their_count_and_go_without_log_probabilities():
    batch = Batch(np.random.default_rng(4).normal(size=(5, 70)), Head(70), 70)
    batch.n_sampled = np.int32(3)
    tokens, *_ = batch.in_float64(OPTIONS["plain"])
    for logprobs, expected in ((None, [tokens]), (False, [tokens, [0] * 5, [0] * 5])):
        for found in batch.on_every_version(OPTIONS["plain"], logprobs).values():
            np.testing.assert_array_equal(found, expected)
