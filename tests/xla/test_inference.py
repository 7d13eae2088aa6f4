"""Scoring and decoding on the xla engine."""

import contextlib

import numpy as np
import pytest

import gptmesh
from gptmesh.sampling.options import SamplingOptions
from tests.helpers import (
    EXPERTS,
    counting_batch,
    language_model,
    on_mesh,
    random_weights,
    sampled,
    small_config,
    snapshot_of,
)
from tests.sampling.checks import assert_decoding_equals_the_full_pass, full_pass
from tests.sizes import sized
from tests.xla.engines import natively
from tests.xla.test_training import draw_for_xla

PROMPTS = [[1, 2, 3, 4, 5], [1, 2, 3, 4, 5], [7], [3, 4, 5, 6, 7, 8, 9, 1, 2]]
GREEDY = SamplingOptions(max_tokens=12, temperature=0)  # The longest outgrows the context.
FILTERED = SamplingOptions(max_tokens=4, top_k=5, top_p=0.9, repetition_penalty=1.3, seed=1)


def test_tokens_and_scores_are_the_native_engines():
    keys = {"attention_types": [[["linear", "local"], 1]], "n_kv_head": 2, "eos_id": None}
    config = small_config(**keys, **EXPERTS, **on_mesh("x:2,y:2 batch:x,heads:y,vocab:y"))
    features, labels = counting_batch(config, 0)

    def results(model):
        scores = model.scorer.score_batch(features["tokens"][:3, :13], labels[:3, :13])
        return [sampled(model, PROMPTS, options) for options in (GREEDY, FILTERED)], scores

    tokens, scores = results(language_model(config))
    with natively():
        expected = results(language_model(config.replace(mesh_shape=None, layout=None)))
    assert tokens == expected[0]
    for name, found in scores.items():
        np.testing.assert_allclose(found, expected[1][name], atol=1e-5, err_msg=name)


@pytest.mark.parametrize("seed", sized(release=range(8)))
def test_a_random_combination_scores_and_decodes_as_pytorch(seed):
    config = draw_for_xla(seed).replace(lora_rank=0, weight_dtype="auto")
    arrays = random_weights(config)
    model = language_model(config, arrays)
    tokens = np.random.default_rng(seed).integers(0, 8, (3, 11), np.int32)
    np.testing.assert_allclose(model.logits(tokens), full_pass(config, arrays, tokens), atol=1e-4)
    if not config.mlm_training:
        assert_decoding_equals_the_full_pass(model, arrays, [tokens[0, :6], tokens[1, :1]], 6)


@pytest.mark.parametrize(
    "keys",
    sized(
        slow=[{"weight_dtype": "int4", **EXPERTS, "moe_layers": [0]}],
        release=[{"n_ctx": 4096, "rotary_emb": True}],
    ),
)
def test_model_fn_predicts_and_evaluates_as_natively(keys):
    config = small_config(n_layer=1, attention_types=None, **keys)
    params = {"config": config, "start": snapshot_of(random_weights(config)), "frozen": True}
    features, labels = counting_batch(config.replace(n_ctx=16, train_batch_size=2), 0)
    prompts = features | {"lengths": np.int32([3, 0]), "max_tokens": np.int32(5)}

    def results():
        with contextlib.closing(gptmesh.Estimator(gptmesh.model_fn, params)) as estimator:
            rows = [
                {k: x.tolist() for k, x in row.items()}
                for row in estimator.predict(lambda: [prompts])
            ]
            logits = [row["logits"] for row in estimator.predict(lambda: [features])]
            return rows, logits, estimator.evaluate(lambda: [(features, labels)])

    found = results()
    with natively():
        expected = results()
    assert found[0] == expected[0]
    np.testing.assert_allclose(found[1], expected[1], atol=1e-5)
    assert found[2] == pytest.approx(expected[2], abs=1e-5, nan_ok=True)


@pytest.mark.release
def test_decoding_in_16_bits_reads_copies_that_are_cast_once():
    config = small_config(precision="bfloat16", eos_id=None)
    model = language_model(config)
    [tokens] = sampled(model, PROMPTS[:1], SamplingOptions(8, temperature=0), keep_state=True)
    copies = model._engine._device._copies
    assert len(copies) == 2 * 6 + 1 and {x.array.dtype.name for x in copies.values()} == {
        "bfloat16"
    }
    logits = model.logits([PROMPTS[0] + tokens])[0, 4:-1]
    assert (logits.max(-1) - logits[range(8), tokens]).max() < 0.05
