"""Models that mix layers with state and attention, on each engine and in each precision."""

import contextlib

import numpy as np
import pytest

import gptmesh
from gptmesh.model.decoder import decoder_of
from gptmesh.runtime import tf
from gptmesh.sampling.options import SamplingOptions
from tests.helpers import (
    assert_same_bits,
    counting_batch,
    language_model,
    on_mesh,
    random_weights,
    sampled,
    small_config,
    train_steps,
    write_run_inputs,
)
from tests.model.mixers.test_deltanet import SIZES
from tests.model.test_combinations import train_and_resume
from tests.sizes import sized
from tests.xla.engines import natively
from tests.xla.test_training import assert_trains_as_natively

HYBRID = SIZES | {"n_layer": 3, "attention_types": [[["deltanet", "conv", "global"], 1]]}
LOOPED = SIZES | {"n_layer": 4, "attention_types": [[["deltanet", "conv"], 2]], "n_ctx": 70}
PROMPTS = [list(range(1, 34)) * 2, [7], [3, 4, 5]]
GREEDY = SamplingOptions(max_tokens=4, temperature=0)


@pytest.mark.usefixtures("uncompiled", "native_kernels")
@pytest.mark.parametrize(
    "keys",
    sized(
        [{"precision": "int16", "opt_name": "muon"}],
        slow=[{"precision": "bfloat16", "recompute_grad": True}],
        release=[{}, {"precision": "float16"}, {"rezero": True}],
    ),
)
def test_a_hybrid_learns_from_scratch(keys):
    with natively():
        losses = train_steps(small_config(**HYBRID, **keys), 60).series("loss")
    assert losses[-1] < losses[0] / 4


@pytest.mark.slow
@pytest.mark.usefixtures("uncompiled")
def test_a_split_hybrid_trains_as_on_one_device_and_resumes_exactly(tmp_path):
    config = small_config(**HYBRID, conv_bias=True, mask_documents=True, epsilon=1e-3)
    keys = on_mesh("x:2,y:2,z:2 batch:x,embd:y,features_per_head:z") | {"recompute_grad": True}
    split = config.replace(**keys, model_path=str(tmp_path), steps_per_checkpoint=2)
    arrays = random_weights(config)
    losses, unbroken, resumed = train_and_resume(split, arrays)
    np.testing.assert_allclose(losses, train_steps(config, 4, arrays).series("loss"), 0, 1e-4)
    assert_same_bits(resumed, unbroken)


@pytest.mark.usefixtures("xla_engine")
@pytest.mark.parametrize(
    "keys",
    sized(
        slow=[on_mesh("x:2 heads:x") | {"tokens_per_mb_per_replica": 280}],
        release=[
            on_mesh("x:2 sequence:x") | {"lora_rank": 2, "recompute_grad": True},
            on_mesh("x:2 batch:x") | {"split_weights": True},
        ],
    ),
)
def test_the_xla_engine_trains_them_in_its_loop_over_layers(keys):
    config = small_config(**LOOPED, **keys, mask_documents=True, no_bias=True, epsilon=1e-3)
    assert decoder_of(config).stacks
    assert_trains_as_natively(config)


@pytest.mark.slow
@pytest.mark.usefixtures("uncompiled")
def test_a_savedmodel_scores_and_samples_as_its_run(tmp_path):
    keys = {"n_layer": 2, "attention_types": [[["deltanet", "conv"], 1]], "eval_steps": 0}
    gptmesh.train(*write_run_inputs(tmp_path, **keys, n_ctx=70, train_steps=4))
    gptmesh.export_model(tmp_path / "run", tmp_path / "out", "savedmodel")
    exported, tokens = tf.saved_model.load(tmp_path / "out"), np.int32(PROMPTS[:1])
    with contextlib.closing(gptmesh.load(tmp_path / "run")) as model:
        np.testing.assert_allclose(exported.logits(tokens)["logits"], model.logits(tokens), 0, 1e-4)
        found = exported.generate(tokens, max_tokens=4, temperature=0.0)["tokens"]
        assert found.numpy().tolist() == sampled(model, tokens, GREEDY)


def scores_and_samples(config):
    features, labels = counting_batch(config, 0)
    with contextlib.closing(language_model(config)) as model:
        scores = model.scorer.score_batch(features["tokens"][:3, :67], labels[:3, :67])
        return scores["nll"], sampled(model, PROMPTS, GREEDY)


@pytest.mark.slow
@pytest.mark.parametrize("way", sized(["xla_engine"], release=["tensorflow_kernels"]))
def test_compiled_scores_and_samples_are_the_native_ones(way, request):
    config = small_config(**LOOPED | {"n_layer": 2, "attention_types": [[["deltanet", "conv"], 1]]})
    config = config.replace(eos_id=None)
    with natively():
        expected = scores_and_samples(config)
    request.getfixturevalue(way)
    scores, tokens = scores_and_samples(config)
    np.testing.assert_allclose(scores, expected[0], atol=1e-5)
    assert tokens == expected[1]
