import pytest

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


def test_longrope_is_refused_by_name(tmp_path):
    scaling = {"type": "longrope", "short_factor": [1.0], "long_factor": [2.0]}
    assert_refused_by_name("phi3", tmp_path, "rope_scaling", scaling)


def test_only_the_code_that_transformers_has_taken_in_is_passed_over(tmp_path):
    own = {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}
    assert imported_values("phi3", tmp_path, auto_map=own)["family"] == "phi3"
    assert_refused_by_name("phi3", tmp_path, "auto_map", {"AutoModelForCausalLM": "other.Model"})
