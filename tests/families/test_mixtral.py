import pytest

from tests.families.checks import assert_refused_by_name, check_family


@pytest.mark.parametrize(
    ("seed", "settings"),
    [
        (0, {"num_local_experts": 5}),
        pytest.param(
            1,
            {"num_local_experts": 4, "num_experts_per_tok": 3, "sliding_window": 6},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_it_agrees_with_transformers(seed, settings, tmp_path):
    check_family("mixtral", tmp_path, seed, **settings)


def test_noise_on_the_router_is_refused_by_name(tmp_path):
    assert_refused_by_name("mixtral", tmp_path, "router_jitter_noise", 0.1)
