import pytest

from tests.families.checks import check_family

FACTORS = {
    "embedding_multiplier": 3,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.4,
    "logits_scaling": 1.7,
}


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_it_agrees_with_transformers(seed, tmp_path):
    check_family("granite", tmp_path, seed, **FACTORS, mlp_bias=bool(seed))
