"""The loss and every gradient, against PyTorch's autograd in float64."""

import numpy as np
import pytest

from gptmesh.mesh import tiling
from tests.helpers import (
    DROPOUT,
    assert_all_close,
    counting_batch,
    gradients,
    on_mesh,
    random_weights,
    small_config,
    train_steps,
)
from tests.reference_model import reference_gradients
from tests.sizes import sized


@pytest.mark.parametrize(
    "changes",
    [
        {"z_loss": 0.01},
        {
            "qkv_bias": False,
            "scale_attention": False,
            "no_weight_tie": True,
            "activation_function": "relu",
        },
        {"activation_function": "gelu_exact", "n_vocab": 257, **on_mesh("x:2 vocab:x")},
        {"activation_function": "silu", "lora_rank": 2, "lora_alpha": 3, **on_mesh("x:2 heads:x")},
        # Several blocks of attention, the last one short, and several chunks of the loss.
        {"n_ctx": 200, "local_attention_radius": 70, "train_batch_size": 3, "recompute_grad": True},
    ],
    ids=lambda changes: ",".join(changes),
)
def test_loss_and_gradients_match_pytorch(changes, monkeypatch):
    monkeypatch.setattr(tiling, "LOSS_TILE_IDS", 20)
    config = small_config(**changes)
    arrays = random_weights(config)
    loss, found = gradients(config, arrays)
    expected_loss, expected = reference_gradients(config, arrays, *counting_batch(config, 0))
    assert loss == pytest.approx(expected_loss, abs=1e-5)
    assert_all_close(found, expected, rtol=1e-4, atol=2e-6)


def test_gradients_with_dropout_match_finite_differences():
    config = small_config(**DROPOUT, lr=0.0, n_layer=1, attention_types=None)
    arrays = random_weights(config)
    _, slope = gradients(config, arrays)
    step = 0.003
    up, down = (
        train_steps(config, 1, {k: v + sign * step * slope[k] for k, v in arrays.items()}).series(
            "loss"
        )
        for sign in (1, -1)
    )
    expected = sum(np.square(gradient).sum() for gradient in slope.values())
    assert (up - down)[0] / (2 * step) == pytest.approx(expected, rel=2e-3)


def test_microbatches_are_averaged_by_tokens_and_padding_alone_gives_no_nan():
    def uneven(config, step):
        features, labels = counting_batch(config, step)
        labels[:] = features["tokens"]
        labels[0, 10:] = labels[2] = -1
        return features, labels

    config = small_config(n_ctx=100, train_batch_size=3)
    arrays = random_weights(config)
    whole = gradients(config, arrays, uneven)
    in_parts = gradients(config.replace(tokens_per_mb_per_replica=100), arrays, uneven)
    assert np.isfinite(whole[0]) and in_parts[0] == pytest.approx(whole[0], abs=1e-5)
    assert_all_close(in_parts[1], whole[1], rtol=1e-4, atol=1e-6, equal_nan=False)


@pytest.mark.parametrize("precision", sized(["bfloat16"], slow=["float16"]))
def test_low_precision_gives_nearly_the_same_float32_gradients(precision):
    config = small_config(**on_mesh("x:2 heads:x,vocab:x"), precision=precision)
    arrays = random_weights(config)
    loss, found = gradients(config, arrays)
    expected_loss, expected = reference_gradients(config, arrays, *counting_batch(config, 0))
    found, expected = (np.concatenate([x[k].ravel() for k in expected]) for x in (found, expected))
    assert loss == pytest.approx(expected_loss, abs=0.01)
    assert 1e-5 < np.linalg.norm(found - expected) / np.linalg.norm(expected) < 0.03
