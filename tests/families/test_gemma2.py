import pytest

from tests.families.checks import check_family

SETTINGS = {
    "sliding_window": 5,
    "query_pre_attn_scalar": 3,
    "attn_logit_softcapping": 1.5,
    "final_logit_softcapping": 2.0,
}


@pytest.mark.parametrize("seed", [0, pytest.param(3, marks=pytest.mark.slow)])
def test_it_agrees_with_transformers(seed, tmp_path):
    check_family("gemma2", tmp_path, seed, **SETTINGS)
