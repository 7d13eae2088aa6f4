import pytest

from tests.families.checks import assert_refused_by_name, check_family
from tests.families.designs import QWEN3_5


@pytest.mark.parametrize(
    ("seed", "settings"),
    [
        (0, {}),
        pytest.param(1, {"attention_bias": True}, marks=pytest.mark.slow),
        pytest.param(2, {"linear_conv_kernel_dim": 2}, marks=pytest.mark.release),
        pytest.param(3, {"linear_num_value_heads": 2}, marks=pytest.mark.release),
    ],
)
def test_it_agrees_with_transformers(seed, settings, tmp_path):
    check_family("qwen3_5_text", tmp_path, seed, **QWEN3_5 | settings)


@pytest.mark.parametrize(
    ("name", "value"),
    [("hidden_act", "gelu"), ("attn_output_gate", False), ("layer_types", ["conv", "conv"])],
)
def test_another_design_is_refused_by_name(name, value, tmp_path):
    assert_refused_by_name("qwen3_5_text", tmp_path, name, value, QWEN3_5)
