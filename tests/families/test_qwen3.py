import pytest

from tests.families.checks import check_family

YARN = {
    "rope_type": "yarn",
    "rope_theta": 20.0,
    "factor": 2.0,
    "original_max_position_embeddings": 11,
}
TUNED = YARN | {"beta_fast": 1.5, "beta_slow": 0.3, "truncate": False, "attention_factor": 0.9}


@pytest.mark.parametrize(
    ("seed", "settings"),
    [
        (0, {"rope_parameters": YARN, "head_dim": 18}),
        pytest.param(
            3,
            {"rope_parameters": TUNED, "head_dim": 18, "attention_bias": True},
            marks=pytest.mark.release,
        ),
    ],
)
def test_it_agrees_with_transformers(seed, settings, tmp_path):
    check_family("qwen3", tmp_path, seed, **settings)
