import pytest

from tests.families.checks import check_family

NOPE = {"no_rope_layer_interval": 2}


@pytest.mark.parametrize(
    ("seed", "settings"),
    [
        (0, NOPE),
        pytest.param(
            1, NOPE | {"use_sliding_window": True, "sliding_window": 4}, marks=pytest.mark.slow
        ),
    ],
)
def test_it_agrees_with_transformers(seed, settings, tmp_path):
    check_family("smollm3", tmp_path, seed, **settings)
