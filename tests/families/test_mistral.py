import pytest

from gptmesh.config import Config
from gptmesh.errors import InputError
from gptmesh.interop.hf_export import check_hf_export
from tests.families.checks import assert_refused_by_name, check_family, their_model
from tests.interop.tiny_models import open_pretrained, save_their_model


@pytest.mark.parametrize(
    ("seed", "settings"),
    [
        (0, {"sliding_window": 5}),
        pytest.param(2, {"sliding_window": 7}, marks=pytest.mark.release),
    ],
)
def test_it_agrees_with_transformers(seed, settings, tmp_path):
    check_family("mistral", tmp_path, seed, **settings)


def test_layers_that_would_make_it_another_family_are_refused(tmp_path):
    assert_refused_by_name("mistral", tmp_path, "layer_types", ["full_attention"] * 2)


def test_a_window_that_only_a_short_fine_tune_never_reached_is_kept(tmp_path):
    source = open_pretrained(save_their_model(their_model("mistral", sliding_window=8), tmp_path))
    short = Config.from_dict(source.values | {"n_ctx": 8, "family": "llama"})
    assert check_hf_export(short, source.tokenizer.with_context(8))[0].model_type == "llama"
    with pytest.raises(InputError, match='cannot hold "attention_types"'):
        check_hf_export(short, source.tokenizer)
