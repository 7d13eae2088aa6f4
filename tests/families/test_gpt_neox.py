import pytest

from tests.families.checks import assert_refused_by_name, check_family

SHAPE = {"num_key_value_heads": ..., "head_dim": ..., "num_attention_heads": 2, "hidden_size": 48}


@pytest.mark.parametrize(
    ("seed", "settings"),
    [
        (0, SHAPE),
        pytest.param(1, SHAPE | {"rotary_pct": 0.5}, marks=pytest.mark.slow),
        pytest.param(
            2,
            SHAPE | {"use_parallel_residual": False, "attention_bias": False},
            marks=pytest.mark.release,
        ),
    ],
)
def test_it_agrees_with_transformers(seed, settings, tmp_path):
    check_family("gpt_neox", tmp_path, seed, **settings)


def test_heads_of_another_width_are_refused_by_name(tmp_path):
    assert_refused_by_name("gpt_neox", tmp_path, "head_dim", 8, SHAPE)
