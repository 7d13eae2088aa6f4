"""Any combination of options keeps every promise, on any layout."""

import contextlib
import random

import numpy as np
import pytest
import torch

import gptmesh
from gptmesh.cluster.job import ONE_PROCESS
from gptmesh.errors import InputError
from gptmesh.runs.checkpoints import Checkpoints
from tests.helpers import (
    DROPOUT,
    EXPERTS,
    assert_same_bits,
    counting_batch,
    language_model,
    random_weights,
    small_config,
    snapshot_of,
    stored_arrays,
    train_steps,
)
from tests.reference_model import reference_logits
from tests.sampling.checks import assert_decoding_equals_the_full_pass
from tests.sizes import sized

pytestmark = pytest.mark.usefixtures("uncompiled")

GATED_EXPERTS = EXPERTS | {"moe_params": EXPERTS["moe_params"] | {"moe_glu": True, "moe_top_k": 3}}
SWITCHES = (
    *("qk_norm", "mask_documents", "mlp_glu", "no_bias", "macaron", "share_parameters"),
    *("reversible", "no_weight_tie", "recompute_grad", "entmax_loss", "split_slots"),
    *("parallel_block", "scale_embedding", "qk_norm_across_heads"),
)
ONE_OF = (
    (
        {},
        {"rotary_emb": True},
        {"rotary_emb": True, "rotary_fraction": 0.5},
        {"axial_pos_emb": [4, 4]},
    ),
    ({}, {"rms_norm": True}, {"scalenorm": True}, {"rezero": True}),
    ({}, {"n_kv_head": 2}),
    ({}, {"num_mem_kv": 2}),
    ({}, {"logit_soft_cap": 4}),
    ({}, EXPERTS, GATED_EXPERTS),
    ({}, {"head_dim": 6}),
    ({}, {"norm_placement": "output"}, {"norm_placement": "both"}),
    ({}, DROPOUT),
    ({}, {}, {}, {}, {"mlm_training": True}),
    ({}, {"opt_name": "muon", "muon_lr": 0.005}, {"opt_name": "adafactor"}),
    [{"activation_function": name} for name in ("gelu", "silu", "squared_relu", "mish")],
)
# Laid over a draw where it allows them. Some rule out many other options, and the loop over layers.
EXTRAS = (
    *({"attention_gate": kind} for kind in ("heads", "features")),
    {"v_norm": True, "head_dim_global": 12},
    {"attention_soft_cap": 2},
    {"per_layer_embd": 6, "block_scales": True},
    {"kv_shared_layers": 1, "n_inner_kv_shared": 24, "attention_types": None},
    {"embedding_multiplier": 0.5, "residual_multiplier": 0.5, "logit_divisor": 1.5},
)
DIMENSIONS = (
    *("batch", "heads", "vocab", "intermediate_expanded", "experts", "embd"),
    *("sequence", "memory_length", "features_per_head", "embed_sequence"),
)


def draw(seed):
    """A valid config on a mesh of two or four devices."""
    rng = random.Random(seed)
    while True:
        keys = {name: rng.random() < 0.35 for name in SWITCHES}
        for choices in ONE_OF:
            keys |= rng.choice(choices)
        kinds = [rng.choice(["global", "local", "linear", "none"]), rng.choice(["global", "local"])]
        # A key's bias has no true gradient, and these optimizers would magnify its rounding.
        keys |= {"qkv_bias": False, "epsilon": 1e-6, "lr": 0.002, "n_vocab": 36}
        with contextlib.suppress(InputError):
            config = small_config(**keys, attention_types=[[kinds, 1]])
            break
    axes = rng.choice(["x", "xy"])
    config = config.replace(mesh_shape=",".join(f"{axis}:2" for axis in axes))
    rules = []
    for dimension in rng.sample(DIMENSIONS, 5) + ["experts"] * bool(config.moe_layers):
        with contextlib.suppress(InputError):
            rule = f"{dimension}:{rng.choice(axes)}"
            config = config.replace(layout=",".join([*rules, rule]))
            rules.append(rule)
    config = config.replace(tokens_per_mb_per_replica=rng.choice([None, 16, 32]))
    with contextlib.suppress(InputError):
        config = config.replace(**rng.choice([{}, {}, {"split_weights": True}, {"offload": True}]))
    return config


def draw_with_extras(seed):
    config, rng = draw(seed), random.Random(f"extras {seed}")
    for keys in EXTRAS:
        with contextlib.suppress(InputError):
            config = config.replace(**keys) if rng.random() < 0.6 else config
    return config


def on_one_device(config):
    return config.replace(mesh_shape=None, layout=None, tokens_per_mb_per_replica=None)


def train_and_resume(config, arrays, hooks=()):
    """The losses of four steps, and the weights after them: unbroken, then resumed at step 2."""
    losses = []

    class Recorder(gptmesh.Hook):
        def after_step(self, state):
            losses.append(state.figures["loss"])

    params = {"config": config, "start": snapshot_of(arrays)}
    with contextlib.closing(gptmesh.Estimator(gptmesh.model_fn, params)) as estimator:
        first = [Recorder(), *hooks]
        estimator.train(lambda: (counting_batch(config, step) for step in range(4)), first)
        unbroken = stored_arrays(config.model_path)
        estimator.runner.restore(Checkpoints(config.model_path).open(2, ONE_PROCESS).snapshot())
        estimator.train(lambda: (counting_batch(config, step) for step in (2, 3)), [Recorder()])
    assert losses[4:] == losses[2:4]
    return losses[:4], unbroken, stored_arrays(config.model_path)


@pytest.mark.parametrize("seed", sized([0], release=range(1, 16)))
def test_a_random_combination_keeps_every_promise(seed, tmp_path):
    config = draw_with_extras(seed).replace(model_path=str(tmp_path), steps_per_checkpoint=2)
    arrays = random_weights(config)
    losses, unbroken, resumed = train_and_resume(config, arrays)
    expected = train_steps(on_one_device(config), 4, arrays).series("loss")
    np.testing.assert_allclose(losses, expected, rtol=0, atol=1e-4)
    assert_same_bits(resumed, unbroken)

    model = language_model(config, arrays)
    tokens = np.random.default_rng(seed).integers(0, 8, (2, 16), np.int32)  # Some are end-of-text.
    logits = model.logits(tokens)
    weights = {name: torch.tensor(x, dtype=torch.float64) for name, x in arrays.items()}
    np.testing.assert_allclose(logits, reference_logits(config, weights, tokens), atol=1e-4)
    other = tokens + np.int32([[0] * 9 + [10] * 7, [10] * 16])  # The future, and the other row.
    change = np.abs(model.logits(other) - logits)
    assert (change[0, :9].max() > 1e-5) == config.mlm_training
    if not config.mlm_training:
        assert_decoding_equals_the_full_pass(model, arrays, [tokens[0, :6], tokens[1, :1]], 10)


def test_the_draws_cover_every_option_and_dimension():
    configs = [draw_with_extras(seed) for seed in range(16)]
    named = {key for choices in ONE_OF for keys in choices for key in keys} | set(SWITCHES)
    named |= {"split_weights", "offload"} | {key for keys in EXTRAS for key in keys}
    default = small_config()
    assert {k for k in named if all(getattr(c, k) == getattr(default, k) for c in configs)} == set()
    assert {dimension for config in configs for dimension in config.layout_rules} == set(DIMENSIONS)
    assert any(config.moe_layers and config.shards("experts") > 1 for config in configs)
