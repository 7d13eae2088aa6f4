import pytest

from tests.families.checks import assert_refused_by_name, check_family

ROPE = {
    **{"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "mscale": 2.0},
    **{"mscale_all_dim": 0.5, "original_max_position_embeddings": 6, "llama_4_scaling_beta": 0.4},
}


@pytest.mark.parametrize("seed", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_it_agrees_with_transformers(seed, tmp_path):
    check_family(
        "ministral3", tmp_path, seed, rope_parameters=ROPE, sliding_window=seed * 3 or None
    )


def test_growing_queries_are_refused_in_a_family_that_ignores_them(tmp_path):
    assert_refused_by_name("mistral", tmp_path, "rope_parameters", ROPE)
