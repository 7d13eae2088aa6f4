import pytest

from tests.families.checks import check_family, imported_values

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 50.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 3.0,
    "original_max_position_embeddings": 20,
}
LINEAR = {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.5}


@pytest.mark.parametrize(
    ("seed", "settings"),
    [
        (0, {"rope_parameters": LLAMA3, "head_dim": 18}),
        pytest.param(
            1, {"rope_parameters": LINEAR, "attention_bias": True}, marks=pytest.mark.slow
        ),
    ],
)
def test_it_agrees_with_transformers(seed, settings, tmp_path):
    check_family("llama", tmp_path, seed, **settings)


def test_llama_3s_config_from_transformers_4_reads_the_same(tmp_path):
    new = imported_values("llama", tmp_path, {"rope_parameters": dict(LLAMA3)})
    scaling = {key: value for key, value in LLAMA3.items() if key != "rope_theta"}
    old = {"rope_parameters": None, "rope_scaling": scaling, "rope_theta": 50.0}
    assert imported_values("llama", tmp_path, **old) == new
