"""Each option of the model agrees with plain PyTorch, and learns."""

import sys

import numpy as np
import pytest
import torch

import gptmesh
from gptmesh import ops
from gptmesh.config import plugins
from gptmesh.mesh import recompute
from gptmesh.mesh.xla import without_xla
from gptmesh.ops.activations import ACTIVATIONS
from gptmesh.runtime import tf
from gptmesh.sampling.filters import entmax_logits
from tests import reference_model
from tests.helpers import (
    DROPOUT,
    EXPERTS,
    assert_all_close,
    counting_batch,
    gradients,
    logged,
    on_mesh,
    random_weights,
    small_config,
    train_steps,
    write_run_inputs,
)

OPTIONS = {
    "linear attention": {"attention_types": [[["linear"], 2]], "n_ctx": 70, "train_batch_size": 4},
    "no attention": {"attention_types": [[["none", "global"], 1]]},
    "rotary": {"rotary_emb": True, "rotary_base": 100},
    "axial": {"axial_pos_emb": [2, 8]},
    "gated MLP": {"mlp_glu": True, "n_inner": 48},
    "scale norm": {"scalenorm": True},
    "ReZero": {"rezero": True},
    "RMSNorm": {"rms_norm": True, "norm_epsilon": 1e-3},
    "memory keys": {"num_mem_kv": 3},
    "macaron": {"macaron": True},
    "shared": {"share_parameters": True},
    "experts": EXPERTS,
    "entmax": {"entmax_loss": True},
    "both ways": {"mlm_training": True, "n_ctx": 150, "train_batch_size": 2},
    "grouped queries": {"n_kv_head": 2},
    "query/key norm": {"qk_norm": True},
    "soft cap": {"logit_soft_cap": 3},
    "no biases": {"no_bias": True},
    "documents": {"mask_documents": True},
    "reversible": {"reversible": True},
    "head width": {"head_dim": 12, "attention_scale": 0.4},
    "partial RoPE": {"rotary_emb": True, "rotary_fraction": 0.5, "rotary_base_local": 7},
    "NoPE": {"rotary_emb": True, "no_rotary_layers": [1]},
    "norm across heads": {"qk_norm": True, "qk_norm_across_heads": True},
    # Each branch adds a vector of unit size, which would drown the usual small embeddings.
    "norms on outputs": {"norm_placement": "output", "mlp_bias": False, "init_std": 0.5},
    "norms on both sides": {"norm_placement": "both", "scale_embedding": True},
    "parallel block": {"parallel_block": True, "attn_out_bias": False},
    "gate on heads": {"attention_gate": "heads", "v_norm": True},
    "gate on features": {"attention_gate": "features", "attention_soft_cap": 0.5},
    "constant factors": {
        "embedding_multiplier": 3,
        "residual_multiplier": 0.4,
        "logit_divisor": 1.5,
    },
    "shared keys": {
        **{"n_layer": 2, "attention_types": None, "head_dim_global": 12},
        **{"kv_shared_layers": 1, "n_inner_kv_shared": 24},
    },
    "per-layer embeddings": {"per_layer_embd": 24, "block_scales": True},
    "gated experts": {
        "moe_layers": [0],
        "moe_params": EXPERTS["moe_params"]
        | {"moe_top_k": 3, "moe_glu": True, "moe_normalize": False},
    },
}
# Options that are also run together, compiled and on a mesh.
TOGETHER = {
    "x:2 heads:x,vocab:x,experts:x": [
        *("rotary", "gated MLP", "RMSNorm", "grouped queries", "query/key norm", "soft cap"),
        *("no biases", "documents", "memory keys", "experts"),
    ],
    "x:2 embd:x": ["linear attention", "scale norm", "macaron", "shared", "entmax", "reversible"],
    "x:2 heads:x,experts:x": [
        *("head width", "partial RoPE", "norm across heads", "norms on both sides"),
        *("parallel block", "gated experts"),
    ],
    "x:1": ["no attention", "axial", "ReZero"],
}


def assert_matches_pytorch(config):
    arrays = random_weights(config)
    loss, found = gradients(config, arrays)
    expected_loss, expected = reference_model.reference_gradients(
        config, arrays, *counting_batch(config, 0)
    )
    assert loss == pytest.approx(expected_loss, abs=1e-5)
    assert_all_close(found, expected, rtol=1e-4, atol=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", TOGETHER)
def test_options_together_match_pytorch(mesh):
    keys = {key: value for name in TOGETHER[mesh] for key, value in OPTIONS[name].items()}
    assert_matches_pytorch(small_config(**keys, **on_mesh(mesh)))


@pytest.mark.usefixtures("tensorflow_kernels")
def test_attention_blocks_that_wait_for_one_another_match_pytorch(monkeypatch):
    monkeypatch.setattr(sys.modules["gptmesh.ops.attention"], "_SHORTEST_SERIALIZED", 0)
    with without_xla():
        assert_matches_pytorch(small_config(n_ctx=150, train_batch_size=2))


def test_the_activations_match_pytorch():
    x = np.linspace(-7, 7, 100, dtype=np.float32)
    for name in plugins.built_in("activation"):
        activation = ops.activation(
            small_config(activation_function=name).meaning("activation_function")
        )
        ours, theirs = tf.Variable(x), torch.tensor(x, dtype=torch.float64, requires_grad=True)
        with tf.GradientTape() as tape:
            y = activation(ours)
        expected = reference_model.ACTIVATIONS[name](theirs)
        expected.sum().backward()
        np.testing.assert_allclose(y, expected.detach(), atol=1e-5, err_msg=name)
        np.testing.assert_allclose(tape.gradient(y, ours), theirs.grad, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("spread", [0, 0.1, 1, 5, 100])
def test_entmax_sampling_has_entmaxs_probabilities(spread):
    logits = np.random.default_rng(0).normal(0, spread, (4, 50257)).astype(np.float32)
    expected = reference_model.entmax(torch.tensor(logits, dtype=torch.float64))
    found = np.exp(entmax_logits(tf.constant(logits)))
    np.testing.assert_allclose(found, expected, atol=2e-6)
    np.testing.assert_allclose(found.sum(-1), 1, atol=1e-4)
    assert (found == 0).any() == bool((expected == 0).any())


@pytest.mark.usefixtures("uncompiled")
class TestUncompiled:
    @pytest.mark.slow
    @pytest.mark.parametrize("name", OPTIONS)
    def test_an_option_matches_pytorch(self, name):
        assert_matches_pytorch(small_config(**OPTIONS[name]))

    @pytest.mark.release
    @pytest.mark.parametrize("name", OPTIONS)
    def test_a_model_learns_with_each_option(self, name):
        losses = train_steps(small_config(**OPTIONS[name]), 60).series("loss")
        assert losses[-1] < losses[0] / 4

    @pytest.mark.release
    @pytest.mark.parametrize("name", ACTIVATIONS)
    def test_a_model_learns_with_each_activation(self, name):
        config = small_config(n_layer=1, attention_types=[[["none"], 1]], activation_function=name)
        losses = train_steps(config, 60).series("loss")
        assert losses[-1] < losses[0] / 4

    @pytest.mark.slow
    def test_masked_tokens_are_learned_from_those_around_them(self, tmp_path):
        keys = {"mlm_training": True, "rotary_emb": True, "n_embd": 32, "train_batch_size": 32}
        config, text = write_run_inputs(tmp_path, **keys, train_steps=300, steps_per_checkpoint=300)
        text.write_text("abcdefg" * 2000)
        gptmesh.train(config, text)
        # With no context, seven letters in turn cost ln 7 = 1.95.
        assert logged(tmp_path / "run", "eval")[-1]["loss"] < 0.3

    def test_reversing_gives_the_gradients_of_backpropagation_with_dropout(self, monkeypatch):
        config = small_config(**DROPOUT, reversible=True)
        arrays = random_weights(config)
        loss, found = gradients(config, arrays)
        monkeypatch.setattr(ops, "reversible", recompute.two_streams)
        expected_loss, expected = gradients(config, arrays)
        assert loss == expected_loss
        assert_all_close(found, expected, rtol=1e-4, atol=1e-6)
        assert any((found[name] != expected[name]).any() for name in found)  # Two ways were taken.
