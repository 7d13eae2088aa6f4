import pytest

from tests.families.checks import check_family, imported_values

WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}


@pytest.mark.parametrize(
    ("seed", "settings"),
    [
        (0, {"head_dim": ...}),
        pytest.param(1, WINDOW, marks=pytest.mark.slow),
    ],
)
def test_it_agrees_with_transformers(seed, settings, tmp_path):
    check_family("qwen2", tmp_path, seed, **settings)


def test_a_window_counts_only_when_it_is_switched_on(tmp_path):
    off = imported_values("qwen2", tmp_path, sliding_window=5, layer_types=None)
    on = imported_values("qwen2", tmp_path, **WINDOW, layer_types=None)
    assert off["attention_types"] is None
    assert (on["attention_types"], on["local_attention_radius"]) == (((("global", "local"), 1),), 5)
