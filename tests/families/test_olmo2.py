import pytest

from tests.families.checks import check_family


@pytest.mark.parametrize(
    ("seed", "settings"),
    [
        (0, {"head_dim": ...}),
        pytest.param(1, {"attention_bias": True}, marks=pytest.mark.slow),
        pytest.param(2, {}, marks=pytest.mark.release),
    ],
)
def test_it_agrees_with_transformers(seed, settings, tmp_path):
    check_family("olmo2", tmp_path, seed, **settings)
