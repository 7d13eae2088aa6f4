import pytest

from tests.families.checks import check_family, imported_values
from tests.families.designs import LFM3

PLAIN = {"use_sandwich_norm": False, "use_attention_gate": False}


@pytest.mark.parametrize(
    ("seed", "settings"),
    [
        (0, {}),
        pytest.param(3, {"attention_bias": True, "conv_bias": True}, marks=pytest.mark.slow),
        pytest.param(1, PLAIN, marks=pytest.mark.release),
    ],
)
def test_it_agrees_with_transformers(seed, settings, tmp_path):
    check_family("lfm3", tmp_path, seed, **LFM3 | settings)


def test_a_share_of_default_rope_is_proportional_rope(tmp_path, caplog):
    released = {
        "full_attention": {"rope_type": "default", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    }
    found = imported_values("lfm3", tmp_path, LFM3, rope_parameters=released)
    assert "transformers agrees only" in caplog.text
    assert found == imported_values("lfm3", tmp_path, LFM3)
