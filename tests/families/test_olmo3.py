import pytest

from tests.families.checks import assert_refused_by_name, check_family

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
BY_KIND = {
    "full_attention": YARN | {"rope_theta": 90.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
}


@pytest.mark.parametrize(
    ("seed", "settings"),
    [
        (0, {"rope_scaling": YARN}),
        pytest.param(1, {"rope_parameters": BY_KIND}, marks=pytest.mark.slow),
    ],
)
def test_it_agrees_with_transformers(seed, settings, tmp_path):
    kinds = ["sliding_attention", "full_attention"]
    check_family("olmo3", tmp_path, seed, sliding_window=5, layer_types=kinds, **settings)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("rope_scaling", {"type": "linear", "factor": 2.0}),
        ("rope_scaling", YARN | {"truncate": False}),
        ("original_max_position_embeddings", 8),
        ("partial_rotary_factor", 0.5),
    ],
)
def test_rope_that_is_read_otherwise_beside_local_layers_is_refused(name, value, tmp_path):
    assert_refused_by_name("olmo3", tmp_path, name, value, {"rope_parameters": BY_KIND})


def test_a_base_that_transformers_4_and_5_read_differently_is_refused(tmp_path):
    assert_refused_by_name("olmo3", tmp_path, "rope_theta", 1e4, rope_parameters=None)
