import numpy as np
import pytest

from gptmesh.model.initial import InitialWeights
from gptmesh.model.weights import count_parameters
from gptmesh.plan.layer_costs import flops_per_token
from tests.helpers import small_config

GPT2 = {"n_layer": 12, "n_head": 12, "n_embd": 768, "n_ctx": 1024, "n_vocab": 50257}


def test_a_slice_of_the_initial_weights_is_that_slice_of_the_whole():
    weights = InitialWeights(small_config(n_vocab=20_000))
    region = (slice(8000, 17_000), slice(8, 16))
    np.testing.assert_array_equal(weights.read("wte", region), weights.read("wte")[region])


def test_initial_deviations_follow_the_config():
    config = small_config(n_embd=256, scale_by_depth=True, scale_by_in=True, scale_attention=False)
    weights = InitialWeights(config)
    expected = {
        "wte": 0.02,
        "h0/attn/k/kernel": 0.02 / 16,
        "h0/attn/q/kernel": 0.02 / 16 / 8,
        "h0/mlp/c_proj/kernel": 0.02 / 32 / 2**0.5,
    }
    for name, std in expected.items():
        assert weights.read(name).std() == pytest.approx(std, rel=0.03)
    assert (weights.read("ln_f/g") == 1).all() and not weights.read("ln_f/b").any()
    assert (weights.read("wte") != InitialWeights(config.replace(seed=1)).read("wte")).any()


def test_gpt2_has_its_published_size():
    config = small_config(**GPT2, attention_types=None)
    assert count_parameters(config) == 124_439_808
    assert flops_per_token(config) == 6 * (12 * 12 * 768**2 + 50257 * 768) + 6 * 12 * 768 * 1024
