import numpy as np
import pytest
import torch
import transformers

from gptmesh.runtime import tf
from gptmesh.sampling import filters
from gptmesh.sampling.options import SampledIds
from gptmesh.sampling.text import Continuation
from gptmesh.tokenizer import load_tokenizer

LOGITS = np.random.default_rng(0).normal(0, 2, (4, 50)).astype(np.float32)
SEEN = np.random.default_rng(1).integers(0, 50, (4, 9), np.int32)


def theirs(processor, seen=SEEN):
    return processor(torch.tensor(seen).long(), torch.tensor(LOGITS)).numpy()


@pytest.mark.parametrize("k", [1, 7, 500])
def test_top_k_matches_transformers(k):
    found = filters.keep_top_k(tf.constant(LOGITS), k)
    np.testing.assert_array_equal(found, theirs(transformers.TopKLogitsWarper(k)))


@pytest.mark.parametrize("p", [0.01, 0.5, 0.9])
def test_top_p_matches_transformers(p):
    found = filters.keep_top_p(tf.constant(LOGITS), p)
    np.testing.assert_array_equal(found, theirs(transformers.TopPLogitsWarper(p)))


def test_the_repetition_penalty_matches_transformers_and_ignores_padding():
    found = filters.penalize_repeats(
        tf.constant(LOGITS), tf.constant(np.where(np.arange(9) < 6, SEEN, -1)), 1.3
    )
    expected = theirs(transformers.RepetitionPenaltyLogitsProcessor(1.3), SEEN[:, :6])
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_samples_follow_the_softmax_at_their_temperature():
    n, logits = 20_000, np.float32([0, 1, 2, 3])
    options = {"temperature": 2.0, "top_k": 3, "top_p": 1.0, "repetition_penalty": 1.0, "seed": 0}
    options, ids = tf.nest.map_structure(tf.constant, options), SampledIds(4, False, 0, ())
    tokens = filters.choose(tf.tile([logits], [n, 1]), None, 0, tf.range(n), options, ids)
    weights = np.exp(logits / 2) * [0, 1, 1, 1]
    np.testing.assert_allclose(np.bincount(tokens) / n, weights / weights.sum(), atol=0.01)


def test_text_is_held_back_until_it_is_a_whole_character_and_no_stop_string():
    tokenizer = load_tokenizer("bytes")
    text = Continuation(tokenizer, ["END"])
    pieces = [text.push(token) for token in tokenizer.encode("é EN😀END more")] + [text.finish()]
    assert [piece for piece in pieces if piece] == ["é", " ", "EN😀"]
    assert text.stopped
