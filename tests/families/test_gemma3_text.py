import pytest
import transformers

from gptmesh.config import Config
from gptmesh.interop.hf_export import export_hf
from tests.families.checks import (
    assert_refused_by_name,
    check_family,
    imported_values,
    their_model,
)
from tests.interop.tiny_models import open_pretrained
from tests.tokenizer import hf_folders

LAYERS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 200.0, "factor": 4.0},
}


@pytest.mark.parametrize(
    ("seed", "settings"),
    [
        (0, LAYERS | {"rope_parameters": ROPE, "query_pre_attn_scalar": 7}),
        pytest.param(
            1,
            LAYERS | {"final_logit_softcapping": 2.0, "query_pre_attn_scalar": 3},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_it_agrees_with_transformers(seed, settings, tmp_path):
    check_family("gemma3_text", tmp_path, seed, **settings)


def test_a_config_from_transformers_4_reads_the_same(tmp_path):
    new = imported_values("gemma3_text", tmp_path, LAYERS | {"rope_parameters": ROPE})
    old = {
        **dict.fromkeys(("rope_parameters", "layer_types")),
        "sliding_window": 5,
        "sliding_window_pattern": 2,
        "rope_theta": 200.0,
        "rope_local_base_freq": 30.0,
        "rope_scaling": {"rope_type": "linear", "factor": 4.0},
    }
    assert imported_values("gemma3_text", tmp_path, **old) == new


@pytest.mark.parametrize(
    ("key", "value"), [("attn_logit_softcapping", 50.0), ("use_bidirectional_attention", True)]
)
def test_other_attention_is_refused_by_name(key, value, tmp_path):
    assert_refused_by_name("gemma3_text", tmp_path, key, value)


def test_an_image_token_past_the_models_vocabulary_is_left_out(tmp_path, caplog):
    """The released text models share the tokenizer of those that read images."""
    inner, image = hf_folders.spaced(prefix=False), "<image_soft_token>"
    n_vocab, source = inner.get_vocab_size(), tmp_path / "source"
    inner.add_special_tokens([image])
    their_model("gemma3_text", vocab_size=n_vocab, eos_token_id=2).save_pretrained(source)
    hf_folders.save_tokenizer(source, inner, extra_special_tokens={"image_token": image})
    ours = open_pretrained(str(source))
    assert ours.tokenizer.n_vocab == n_vocab and caplog.text.count(f"'{image}' is left out") == 1
    export_hf(Config.from_dict(ours.values), ours.weights, ours.tokenizer, str(tmp_path / "out"))
    for folder in (source, tmp_path / "out"):
        theirs = transformers.AutoTokenizer.from_pretrained(folder)
        for text in hf_folders.random_texts(20):
            assert ours.tokenizer.with_bos(ours.tokenizer.encode(text)) == theirs.encode(text)
