import pytest
import transformers

import gptmesh
from tests.families.checks import assert_refused_by_name, check_family, imported_values
from tests.families.designs import QWEN3_5
from tests.interop.tiny_models import open_pretrained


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


@pytest.mark.parametrize("scaling", [{}, {"rope_type": "linear", "factor": 2.0}])
def test_an_export_keeps_the_positions_of_images(scaling, tmp_path):
    rope = {"rope_type": "default", "rope_theta": 90.0, "partial_rotary_factor": 0.5} | scaling
    rope |= {"mrope_section": [3, 2, 1], "mrope_interleaved": True}
    source = imported_values("qwen3_5_text", tmp_path / "source", QWEN3_5, rope_parameters=rope)
    gptmesh.export_model(tmp_path / "source", tmp_path / "export", "hf")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "export").rope_parameters == rope
    assert open_pretrained(str(tmp_path / "export")).values == source
