import pytest
import transformers

from gptmesh.interop.hf_config import from_hf_config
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


def test_without_layer_types_the_windows_are_where_transformers_puts_them():
    settings = NOPE | {"use_sliding_window": True, "sliding_window": 4, "num_hidden_layers": 5}
    theirs = transformers.SmolLM3Config(**settings)
    _, ours = from_hf_config(theirs.to_dict() | {"layer_types": None}, "config.json")
    expected = ["local" if x == "sliding_attention" else "global" for x in theirs.layer_types]
    assert list(ours.layer_attention) == expected and len(set(expected)) == 2
