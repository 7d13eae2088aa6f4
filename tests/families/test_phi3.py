import pytest

import gptmesh
from tests.families.checks import assert_refused_by_name, check_family, imported_values


@pytest.mark.parametrize(
    ("seed", "settings"),
    [
        (0, {"sliding_window": 5, "head_dim": ...}),
        pytest.param(3, {"head_dim": 12, "partial_rotary_factor": 0.5}, marks=pytest.mark.release),
    ],
)
def test_it_agrees_with_transformers(seed, settings, tmp_path):
    check_family("phi3", tmp_path, seed, **settings)


@pytest.mark.parametrize(("seed", "original", "keys"), [(0, 22, {}), (1, 8, {"n_ctx": 22})])
def test_longrope_takes_the_factors_of_its_context(seed, original, keys, tmp_path, caplog):
    """Every pass that is compared is longer than 8 tokens."""
    factors = {"short_factor": [1.0, 1.2, 1.5], "long_factor": [1.1, 3.0, 7.0]}
    settings = {
        **{"head_dim": ..., "hidden_size": 32, "num_attention_heads": 4, "rope_theta": 30.0},
        **{"max_position_embeddings": 88, "original_max_position_embeddings": original},
        **{"partial_rotary_factor": 0.75, "rope_scaling": {"type": "longrope", **factors}},
    }
    check_family("phi3", tmp_path, seed, keys, **settings)
    assert ("LongRoPE takes other factors" in caplog.text) == bool(keys)
    gptmesh.export_model(tmp_path / "source", tmp_path / "again", "hf", **keys)
    assert ("transformers only for those over 8" in caplog.text) == bool(keys)


def test_only_the_code_that_transformers_has_taken_in_is_passed_over(tmp_path):
    own = {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}
    assert imported_values("phi3", tmp_path, auto_map=own)["family"] == "phi3"
    assert_refused_by_name("phi3", tmp_path, "auto_map", {"AutoModelForCausalLM": "other.Model"})
