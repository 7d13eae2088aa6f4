"""Adafactor and Muon against other implementations, whole and split."""

import logging
import math

import numpy as np
import pytest

from gptmesh.model.weights import weight_specs
from gptmesh.optim import optimizer
from tests.helpers import assert_all_close, on_mesh, random_weights, small_config
from tests.optim.driver import only, optimize

CONFIG = small_config(
    n_layer=1,
    attention_types=None,
    moe_layers=[0],
    moe_params={"moe_num_experts": 2, "moe_hidden_size": 21},
    macaron=True,
    scalenorm=True,
    lr_decay="none",
    gradient_clipping=5.0,
)
SPECS = weight_specs(CONFIG)
WEIGHTS = random_weights(CONFIG)
GRADIENTS = [random_weights(CONFIG, seed, std=0.02 * seed) for seed in range(1, 5)]
SLOW = pytest.mark.slow
LAYOUTS = [
    pytest.param({}, id="whole", marks=SLOW),
    pytest.param(on_mesh("x:2,y:2 vocab:x,heads:x,experts:x,embd:y"), id="split"),
    pytest.param(
        on_mesh("x:3 batch:x") | {"train_batch_size": 6, "split_slots": True},
        id="padded-slots",
        marks=SLOW,
    ),
    pytest.param(on_mesh("x:2 batch:x"), id="replicas", marks=SLOW),
    pytest.param(
        on_mesh("x:2,y:2 batch:x,features_per_head:y,intermediate_expanded:y,embed_sequence:y")
        | {"split_weights": True},
        id="split-weights",
        marks=SLOW,
    ),
]
pytestmark = pytest.mark.usefixtures("uncompiled")


def as_matrices(name, x):
    """Views of a weight as PyTorch has it: each expert apart, and [outputs, inputs]."""
    if not SPECS[name].decays:
        return [x.reshape(-1)]
    if name.endswith(("w_in", "w_out")):
        return [expert.T for expert in x]
    return [x.reshape(-1, x.shape[-1]).T if "/o/" in name else x.reshape(len(x), -1).T]


def with_pytorch(make_optimizers):
    import torch

    weights = {name: x.copy() for name, x in WEIGHTS.items()}
    views = {name: list(map(torch.from_numpy, as_matrices(name, x))) for name, x in weights.items()}
    optimizers = make_optimizers(torch, views)
    peaks = [(group, group["lr"]) for each in optimizers for group in each.param_groups]
    for step, gradients in enumerate(GRADIENTS):
        for name, x in gradients.items():
            for view, gradient in zip(views[name], as_matrices(name, x), strict=True):
                view.grad = torch.from_numpy(gradient.copy())
        torch.nn.utils.clip_grad_norm_([x for each in views.values() for x in each], 5.0)
        for group, peak in peaks:
            group["lr"] = peak * min(1, (step + 1) / 2)
        for each in optimizers:
            each.step()
    return weights


@pytest.mark.parametrize("layout", LAYOUTS)
def test_adafactor_matches_transformers(layout):
    from transformers.optimization import Adafactor as reference

    beta1 = 0.0 if layout.get("split_slots") else 0.9
    settings = {"lr": 0.01, "eps": (1e-4, 0.5), "beta1": beta1 or None, "relative_step": False}
    expected = with_pytorch(
        lambda _, views: [reference([x for each in views.values() for x in each], **settings)]
    )
    config = CONFIG.replace(
        opt_name="adafactor", beta1=beta1, ada_epsilon1=1e-4, ada_epsilon2=0.5, **layout
    )
    found, figures = optimize(config, WEIGHTS, GRADIENTS)
    assert {step["clipped"] for step in figures} == {False, True}
    assert_all_close(only(found, WEIGHTS), expected, rtol=0, atol=3e-7)


@SLOW
def test_adafactor_without_momentum_keeps_only_rows_and_columns():
    found, _ = optimize(CONFIG.replace(opt_name="adafactor", beta1=0), WEIGHTS, GRADIENTS[:1])
    slots = {k: x.shape for k, x in found.items() if k.startswith("h0/attn/q/kernel/")}
    assert slots == {
        "h0/attn/q/kernel/adafactor_rows": (32,),
        "h0/attn/q/kernel/adafactor_columns": (4, 8),
    }


def muon_and_adamw(torch, views):
    matrices = [x for name in views if SPECS[name].output_axes for x in views[name]]
    others = [
        {"params": views[name], "weight_decay": 0.1 * spec.decays}
        for name, spec in SPECS.items()
        if not spec.output_axes
    ]
    return [
        torch.optim.Muon(matrices, lr=0.03, weight_decay=0.1, momentum=0.9, ns_steps=4),
        torch.optim.AdamW(others, lr=0.01, betas=(0.9, 0.95)),
    ]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_muon_matches_pytorch(layout, monkeypatch):
    # PyTorch iterates in bfloat16, which would hide a fault of a hundredth.
    monkeypatch.setattr("torch.Tensor.bfloat16", lambda x: x.clone())
    if layout:
        monkeypatch.setattr(optimizer, "ROUND_ELEMENTS", 0)
    settings = {"muon_lr": 0.03, "muon_momentum": 0.9, "muon_steps": 4, "weight_decay": 0.1}
    found, _ = optimize(CONFIG.replace(opt_name="muon", **settings, **layout), WEIGHTS, GRADIENTS)
    assert_all_close(only(found, WEIGHTS), with_pytorch(muon_and_adamw), rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", ["adam", "adafactor", "muon"])
def test_decay_shrinks_matrices_and_leaves_gains_and_biases(name):
    config = CONFIG.replace(opt_name=name, lr=0.1, muon_lr=0.1, weight_decay=0.1, warmup_steps=0)
    found, _ = optimize(config, WEIGHTS, [{name: 0 * x for name, x in WEIGHTS.items()}])
    stays = ("/g", "/b", "/bias")
    expected = {name: x * (1 if name.endswith(stays) else 0.99) for name, x in WEIGHTS.items()}
    assert_all_close(only(found, WEIGHTS), expected, rtol=1e-6)


@SLOW
@pytest.mark.parametrize("name", ["adafactor", "muon"])
def test_a_skipped_update_changes_no_weight_and_no_slot(name):
    config = CONFIG.replace(opt_name=name, warmup_steps=0)
    broken = {name: x * math.nan for name, x in WEIGHTS.items()}
    found, _ = optimize(config, WEIGHTS, [GRADIENTS[0], broken, GRADIENTS[1]])
    expected, _ = optimize(config, WEIGHTS, GRADIENTS[:2])
    names = [name for name in expected if not name.startswith("guard/")]
    assert_all_close(only(found, names), only(expected, names), rtol=0)


@SLOW
@pytest.mark.parametrize(("before", "after"), [("muon", "adam"), ("adam", "adafactor")])
def test_another_optimizer_starts_afresh_from_the_weights_and_says_so(before, after, caplog):
    config = CONFIG.replace(opt_name=after, warmup_steps=0)
    saved, _ = optimize(config.replace(opt_name=before), WEIGHTS, GRADIENTS[:2])
    with caplog.at_level(logging.WARNING, "gptmesh"):
        found, _ = optimize(config, saved, GRADIENTS[2:3], first_step=2)
        found, _ = optimize(config, found, GRADIENTS[3:], first_step=3)
    assert caplog.text.count("start again from zero") == 1
    expected, _ = optimize(config, only(saved, WEIGHTS), GRADIENTS[2:])
    assert_all_close(only(found, WEIGHTS), only(expected, WEIGHTS), rtol=0)
    assert not np.array_equal(found["wte"], saved["wte"])
