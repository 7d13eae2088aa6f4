"""AdamW, clipping, the schedule and the guard, against NumPy."""

import math

import numpy as np
import pytest

from gptmesh.optim import optimizer
from gptmesh.optim.optimizer import rate_share
from gptmesh.runtime import tf
from tests.helpers import assert_all_close, on_mesh, random_weights, small_config
from tests.optim.driver import only, optimize

CONFIG = small_config(
    n_layer=1, attention_types=None, weight_decay=0.1, train_steps=6, **on_mesh("x:2 batch:x")
)


def is_matrix(name):
    return name in ("wte", "wpe") or name.endswith("kernel")


def numpy_adamw(config, weights, all_gradients):
    weights = {name: x.astype(np.float64) for name, x in weights.items()}
    m, v, t, norms = dict.fromkeys(weights, 0), dict.fromkeys(weights, 0), 0, []
    for step, gradients in enumerate(all_gradients):
        norms.append(math.sqrt(sum(np.square(g, dtype=float).sum() for g in gradients.values())))
        if not math.isfinite(norms[-1]):
            continue
        t += 1
        rate = 0.01 * min(1, (step + 1) / 2) * (0.1 + 0.45 * (1 + math.cos(math.pi * step / 6)))
        for name, g in gradients.items():
            g = g * min(1, (config.gradient_clipping or math.inf) / norms[-1])
            m[name], v[name] = 0.9 * m[name] + 0.1 * g, 0.95 * v[name] + 0.05 * g * g
            c1, c2 = (1 - 0.9**t, 1 - 0.95**t) if config.bias_correction else (1, 1)
            direction = m[name] / c1 / (np.sqrt(v[name] / c2) + 1e-8)
            weights[name] -= rate * (direction + 0.1 * is_matrix(name) * weights[name])
    return weights, norms


@pytest.mark.parametrize(("clipping", "bias_correction"), [(20.0, True), (None, False)])
def test_adamw_and_clipping_match_numpy(clipping, bias_correction):
    config = CONFIG.replace(gradient_clipping=clipping, bias_correction=bias_correction)
    weights = random_weights(config)
    gradients = [random_weights(config, seed, std=0.05 * seed) for seed in range(1, 7)]
    gradients[2]["wpe"][0, 0] = np.nan
    found, figures = optimize(config, weights, gradients)
    expected, norms = numpy_adamw(config, weights, gradients)
    assert_all_close(only(found, weights), expected, rtol=0, atol=1e-6)
    np.testing.assert_allclose([step["grad_norm"] for step in figures], norms, rtol=1e-5)
    assert [step["skipped_steps"] for step in figures] == [0, 0, 1, 1, 1, 1]
    assert [step["skipped_in_a_row"] for step in figures] == [0, 0, 1, 0, 0, 0]
    assert {step["clipped"] for step in figures} == {False, bool(clipping)}


@pytest.mark.parametrize(
    ("decay", "expected"),
    [
        ("none", [0.25, 1, 1, 1]),
        ("wsd", [0.25, 1, 0.1, 0.1]),
        ("linear", [0.25, 0.775, 0.1, 0.1]),
        ("cosine", [0.25, 0.1 + 0.45 * (1 + 0.5**0.5), 0.1, 0.1]),
    ],
)
def test_the_rate_warms_up_and_decays_to_a_tenth(decay, expected):
    config = CONFIG.replace(warmup_steps=4, lr_decay=decay, lr_decay_end=100)
    rates = [float(rate_share(config, tf.constant(step))) for step in (0, 25, 100, 500)]
    assert rates == pytest.approx(expected)


def test_wsd_holds_the_rate_and_then_falls_in_a_line_to_the_final_share():
    keys = {"lr_decay": "wsd", "lr_decay_share": 0.4, "lr_final_share": 0, "train_steps": 100}
    config = CONFIG.replace(**keys)
    rates = [float(rate_share(config, tf.constant(step))) for step in (0, 1, 60, 70, 99, 100)]
    assert rates == pytest.approx([0.5, 1, 1, 0.75, 0.025, 0])


def test_the_loss_scale_halves_on_overflow_and_doubles_after_a_calm_stretch(monkeypatch):
    monkeypatch.setattr(optimizer, "GROWTH_INTERVAL", 2)
    config = CONFIG.replace(precision="float16")
    weights = random_weights(config)
    overflow = {name: x * np.inf for name, x in weights.items()}
    _, figures = optimize(config, weights, [weights, overflow, weights, weights, weights])
    assert [step["loss_scale"] / 2**14 for step in figures] == [2, 2, 1, 1, 2]
    assert figures[2]["grad_norm"] == pytest.approx(2 * figures[0]["grad_norm"])
