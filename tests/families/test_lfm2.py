import pytest

from tests.families.checks import check_family
from tests.families.designs import LFM2


@pytest.mark.parametrize(
    ("seed", "settings"),
    [
        (0, {"conv_bias": True, "block_ffn_dim_multiplier": 1.3}),
        pytest.param(
            1, {"head_dim": ..., "block_auto_adjust_ff_dim": False}, marks=pytest.mark.slow
        ),
        pytest.param(2, {"conv_L_cache": 5}, marks=pytest.mark.release),
    ],
)
def test_it_agrees_with_transformers(seed, settings, tmp_path):
    check_family("lfm2", tmp_path, seed, **LFM2 | settings)
