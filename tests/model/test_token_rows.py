"""Rows of the token tables that are trained beside adapters, against PyTorch."""

import contextlib

import numpy as np
import pytest
import torch

import gptmesh
from gptmesh.config import plugins
from gptmesh.mesh import tiling
from gptmesh.mesh.shim import tf
from gptmesh.model.adapters import merge_adapters
from gptmesh.sampling.options import SamplingOptions
from tests.helpers import (
    assert_all_close,
    counting_batch,
    gradients,
    language_model,
    on_mesh,
    random_weights,
    sampled,
    small_config,
    snapshot_of,
    train_steps,
)
from tests.reference_model import adapted, reference_gradients, reference_logits
from tests.sizes import sized

pytestmark = pytest.mark.usefixtures("uncompiled")

ROWS = {"lora_rank": 2, "lora_alpha": 3, "lora_token_ids": [0, 18, 19, 36], "n_layer": 1}
ROWS |= {"attention_types": None}
UNTIED, WHOLE = {"no_weight_tie": True}, {"train_embeddings": True}
FSDP = on_mesh("x:2,y:2 batch:x,vocab:y") | {"split_weights": True, "tokens_per_mb_per_replica": 32}


def names(value):
    return ",".join(value) if isinstance(value, dict) else None


@pytest.mark.parametrize("kernels", ["native_kernels", "tensorflow_kernels"])
@pytest.mark.parametrize(
    "keys",
    sized(
        [{"scale_embedding": True}, UNTIED | on_mesh("x:2 vocab:x"), WHOLE],
        slow=[
            FSDP,
            FSDP | WHOLE | UNTIED,
            on_mesh("x:2,y:2 sequence:x,embd:y") | {"logit_soft_cap": 4},
            on_mesh("x:2,y:2 batch:x,vocab:y")
            | {"gradient_combination": "weighted", "replica_weights": [48, 56]},
            {"offload": True, "entmax_loss": True},
        ],
    ),
    ids=names,
)
def test_gradients_match_pytorch(keys, kernels, request, monkeypatch):
    request.getfixturevalue(kernels)
    monkeypatch.setattr(tiling, "LOSS_TILE_IDS", 10)
    config = small_config(**ROWS | keys)
    arrays = random_weights(config)
    loss, found = gradients(config, arrays)
    expected_loss, expected = reference_gradients(config, arrays, *counting_batch(config, 0))
    assert loss == pytest.approx(expected_loss, abs=1e-5)
    assert_all_close(found, expected, rtol=1e-4, atol=2e-6)
    assert found["wte_change"].shape == (37 if config.train_embeddings else 4, 32)


def test_a_plug_ins_loss_trains_them_too(monkeypatch):
    monkeypatch.setattr(plugins, "_registered", {})
    gptmesh.register_objective(
        "plain", lambda logits, y: tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits)
    )
    config = small_config(**ROWS, objective="plain", **on_mesh("x:2 vocab:x"))
    arrays = random_weights(config)
    _, expected = reference_gradients(config, arrays, *counting_batch(config, 0))
    assert_all_close(gradients(config, arrays)[1], expected, rtol=1e-4, atol=2e-6)


@pytest.mark.usefixtures("native_kernels")
def test_beside_a_rounded_table_they_are_not_rounded():
    config = small_config(**ROWS, weight_dtype="int8", beta1=0, gradient_clipping=None, lr=0)
    arrays = random_weights(config)
    held = train_steps(config.replace(**on_mesh("x:2 vocab:x")), 1, arrays).arrays
    assert (held["wte"] != arrays["wte"]).any() and (
        held["wte_change"] == arrays["wte_change"]
    ).all()
    rounded = {name: held[name] for name in arrays}
    _, expected = reference_gradients(config, rounded, *counting_batch(config, 0))
    assert_all_close({k: held[f"{k}/adam_m"] for k in expected}, expected, rtol=1e-4, atol=2e-6)


@pytest.mark.usefixtures("native_kernels")
def test_in_bfloat16_their_gradient_is_nearly_the_same():
    config = small_config(**ROWS, precision="bfloat16")
    arrays = random_weights(config)
    found = gradients(config, arrays)[1]["wte_change"]
    expected = reference_gradients(config, arrays, *counting_batch(config, 0))[1]["wte_change"]
    assert np.linalg.norm(found - expected) / np.linalg.norm(expected) < 0.03


@pytest.mark.parametrize("keys", sized([on_mesh("x:2 vocab:x")], slow=[UNTIED, WHOLE]), ids=names)
def test_logits_scores_samples_and_merged_weights_have_them(keys, monkeypatch):
    monkeypatch.setattr(tiling, "SCORE_TILE_IDS", 16)
    config = small_config(**ROWS | keys)
    arrays, (features, labels) = random_weights(config), counting_batch(config, 0)
    weights = adapted(config, {name: torch.tensor(x) for name, x in arrays.items()})
    loss, _ = reference_gradients(config, arrays, features, labels)
    greedy = [18, 36]
    for _ in range(6):
        greedy.append(int(reference_logits(config, weights, [greedy])[0, -1].argmax()))
    with contextlib.closing(language_model(config.replace(eos_id=None), arrays)) as model:
        expected = reference_logits(config, weights, features["tokens"])
        np.testing.assert_allclose(model.logits(features["tokens"]), expected, atol=1e-4)
        scored = model.estimator.evaluate(lambda: [(features, labels)])
        assert scored["loss"] == pytest.approx(loss, abs=1e-5)
        [sample] = sampled(model, [[18, 36]], SamplingOptions(max_tokens=6, temperature=0))
        assert list(sample) == greedy[2:]
    merged, part = merge_adapters(config, snapshot_of(arrays).weights)[1], np.s_[19:37, 8:16]
    np.testing.assert_allclose(merged.read("wte", part), weights["wte"][part], atol=1e-6)
