import pytest

from tests.families.checks import assert_refused_by_name, check_family
from tests.families.designs import GEMMA4

FOUR_LAYERS = {"num_hidden_layers": 4, "layer_types": GEMMA4["layer_types"][1:]}


@pytest.mark.parametrize(
    ("seed", "keys", "settings"),
    [
        (0, {}, {}),
        pytest.param(
            1, {"recompute_grad": True}, {"use_double_wide_mlp": False}, marks=pytest.mark.slow
        ),
        pytest.param(2, {}, {"attention_bias": True}, marks=pytest.mark.release),
        pytest.param(3, {}, {"hidden_size_per_layer_input": 0}, marks=pytest.mark.release),
        pytest.param(
            4, {"split_weights": True}, {"num_kv_shared_layers": 0}, marks=pytest.mark.release
        ),
    ],
)
def test_it_agrees_with_transformers(seed, keys, settings, tmp_path):
    check_family(
        "gemma4_text", tmp_path, seed, keys, **GEMMA4 | (FOUR_LAYERS if seed else {}) | settings
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("enable_moe_block", True),
        ("attention_k_eq_v", True),
        ("use_bidirectional_attention", "all"),
        ("vocab_size_per_layer_input", 100),
        ("per_layer_config", {"2": {"head_dim": 20}}),
        ("per_layer_config", {key: {"head_dim": 20, "num_key_value_heads": 1} for key in "24"}),
        ("layer_types", ["full_attention"] + ["sliding_attention"] * 4),
        ("rope_scaling", {"rope_type": "linear", "factor": 2}),
    ],
)
def test_another_design_is_refused_by_name(name, value, tmp_path):
    assert_refused_by_name("gemma4_text", tmp_path, name, value, GEMMA4)
