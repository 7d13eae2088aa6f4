import errno
import json
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import tokenizers
import transformers

from gptmesh import storage
from gptmesh.config import SHAPE_KEYS, Config
from gptmesh.interop import formats
from gptmesh.interop.hf_export import SHARD_BYTES, export_hf
from gptmesh.model.weights import LazyWeights, weight_shapes
from gptmesh.tokenizer import Tokenizer, load_tokenizer
from gptmesh.tokenizer.builders import chars_tokenizer
from tests.interop.tiny_models import (
    LLAMA,
    LOCAL,
    as_weights,
    open_pretrained,
    our_logits,
    random_arrays,
    refusal,
    their_logits,
    tiny_config,
)

BYTES = load_tokenizer("bytes")
NO_BIAS = {"qkv_bias": False}
MODELS = [
    ("gpt2", {}),
    ("gpt2", NO_BIAS | {"activation_function": "gelu_exact"}),
    ("gpt2", {"scale_attention": False, "no_weight_tie": True, "n_vocab": 300}),
    ("gpt2", {"n_inner": 40, "norm_epsilon": 0.1, "no_bias": True}),
    ("gpt_neo", LOCAL | NO_BIAS),
    ("gpt_neo", LOCAL | {"n_inner": 40, "norm_epsilon": 0.1, "no_bias": True}),
    ("gpt_neo", LOCAL | NO_BIAS | {"no_weight_tie": True, "activation_function": "silu"}),
    ("gpt_neo", LOCAL | NO_BIAS | {"scale_attention": False, "activation_function": "relu"}),
]


def export(config, output, arrays=None, tokenizer=BYTES, shard_bytes=SHARD_BYTES, **options):
    weights = as_weights(arrays or random_arrays(config))
    with mock.patch("gptmesh.interop.hf_export.SHARD_BYTES", shard_bytes):
        export_hf(config, weights, tokenizer, str(output), **options)
    return weights


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())
    return model


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        *MODELS,
        ("gpt_neo", NO_BIAS | {"scale_attention": False}),
        ("gpt2", LOCAL | {"local_attention_radius": 12}),
        ("gpt2", {"share_parameters": True, "n_kv_head": 2}),
    ],
)
def test_transformers_gives_the_same_logits(architecture, changes, tmp_path):
    config = tiny_config(**changes)
    weights = export(config, tmp_path)
    model = load(tmp_path)
    assert model.config.model_type == architecture
    np.testing.assert_allclose(their_logits(model), our_logits(config, weights), atol=1e-5)


@pytest.mark.parametrize(("family", "changes"), MODELS)
@pytest.mark.parametrize(("n_head", "tolerance"), [(2, 0), (4, 2e-7)], ids=["d=16", "d=8"])
def test_export_then_import_returns_the_same_model(family, changes, n_head, tolerance, tmp_path):
    config = tiny_config(**changes, n_head=n_head)
    weights = export(config, tmp_path)
    back = open_pretrained(str(tmp_path))
    shape = {key: getattr(config, key) for key in SHAPE_KEYS}
    assert back.values == shape | {"eos_id": 256, "family": family}
    assert back.weights.shapes == weights.shapes
    for name in weights.shapes:
        np.testing.assert_allclose(back.weights.read(name), weights.read(name), rtol=tolerance)


def test_biases_trained_elsewhere_after_an_export_are_imported(tmp_path):
    export(tiny_config(qkv_bias=False), tmp_path)
    model = load(tmp_path)
    model.transformer.h[1].attn.c_attn.bias.data += 0.5
    model.save_pretrained(tmp_path)
    back = open_pretrained(str(tmp_path))
    logits = our_logits(Config.from_dict(back.values), back.weights)
    np.testing.assert_allclose(logits, their_logits(model), atol=1e-5)


def test_a_query_bias_with_local_attention_is_refused_by_name(tmp_path):
    message = refusal(export, tiny_config(**LOCAL), tmp_path / "out")
    assert "Train with qkv_bias=false" in message
    assert not (tmp_path / "out").exists()


def test_key_and_value_biases_alone_export_with_local_attention(tmp_path):
    config = tiny_config(**LOCAL)
    arrays = random_arrays(config)
    arrays["h0/attn/q/bias"][...] = arrays["h1/attn/q/bias"][...] = 0
    weights = export(config, tmp_path, arrays)
    np.testing.assert_allclose(their_logits(load(tmp_path)), our_logits(config, weights), atol=1e-5)


ANOTHER_VALUE = {
    "n_kv_head": 1,
    "attention_types": [[["global", "linear"], 1]],
    "num_mem_kv": 2,
    "axial_pos_emb": [3, 4],
    "activation_function": "snake",
    "moe_layers": [1],
    "logit_soft_cap": 5.0,
}
SWITCHES = ("qk_norm", "mlp_glu", "rms_norm", "scalenorm", "rezero", "macaron", "reversible")
SWITCHES += ("scale_embedding", "parallel_block")
BEHAVIOURS = ("mlm_training", "mask_documents", "entmax_sampling")


@pytest.mark.parametrize("key", [*ANOTHER_VALUE, *SWITCHES, *BEHAVIOURS])
def test_an_option_that_gpt2_cannot_hold_is_refused_by_name(key, tmp_path):
    config = tiny_config(**{key: ANOTHER_VALUE.get(key, True)})
    assert f'"{key}"' in refusal(export, config, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"rms_norm": False}, 'llama, cannot hold "rms_norm": false'),
        (LOCAL | {"family": "llama"}, 'llama, cannot hold "attention_types"'),
        ({"family": "lama"}, 'Did you mean "llama"?'),
        ({"rotary_fraction": 0.5, "qk_norm": True}, "cannot hold"),
        ({"logit_soft_cap": 30}, '"logit_soft_cap": 30'),
        ({"qk_norm": True, "no_bias": False, "family": "qwen3"}, 'hold "mlp_bias": true'),
    ],
)
def test_an_option_that_llama_cannot_hold_is_refused_by_name(changes, words, tmp_path):
    assert words in refusal(export, tiny_config(**LLAMA | changes), tmp_path)


def test_a_shortened_context_exports_its_first_positions(tmp_path):
    arrays = random_arrays(tiny_config(n_ctx=20))
    weights = export(tiny_config(), tmp_path, arrays)
    expected = our_logits(tiny_config(n_ctx=20), weights)
    np.testing.assert_allclose(their_logits(load(tmp_path)), expected, atol=1e-5)


def test_an_export_does_not_gather_a_shards_tensors(tmp_path):
    config = tiny_config(n_layer=8, n_embd=256)
    shapes = weight_shapes(config)
    weights = LazyWeights(shapes, lambda name: np.ones(shapes[name], np.float32))
    tracemalloc.start()
    export_hf(config, weights, BYTES, str(tmp_path))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < (tmp_path / "model.safetensors").stat().st_size / 6


def test_a_large_model_is_written_in_shards(tmp_path):
    config = tiny_config()
    weights = export(config, tmp_path, shard_bytes=40_000)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    files = sorted(tmp_path.glob("*.safetensors"))
    assert {file.name for file in files} == set(index["weight_map"].values())
    assert max(file.stat().st_size for file in files) < 42_000
    np.testing.assert_allclose(their_logits(load(tmp_path)), our_logits(config, weights), atol=1e-5)


TEXT = " Naïve , isn't it ?\n\n日本語 🙂  two  spaces"


def with_a_template():
    inner = tokenizers.Tokenizer.from_str(BYTES.to_json())
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 256)]
    )
    return Tokenizer(inner)


@pytest.mark.parametrize(
    "changes",
    [{}, LOCAL | NO_BIAS, LLAMA, LLAMA | {"qk_norm": True}],
    ids=["gpt2", "gpt_neo", "llama", "qwen3"],
)
@pytest.mark.parametrize(
    "tokenizer", [BYTES, chars_tokenizer([TEXT]), with_a_template()], ids=["bytes", "chars", "bos"]
)
def test_transformers_gives_the_same_tokens(tokenizer, changes, tmp_path):
    export(tiny_config(**changes), tmp_path, tokenizer=tokenizer)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    encoded = theirs(TEXT)
    assert set(encoded) == {"input_ids", "attention_mask"}
    assert encoded["input_ids"] == tokenizer.with_bos(tokenizer.encode(TEXT))
    assert theirs.decode(encoded["input_ids"], skip_special_tokens=True) == TEXT
    assert (theirs.eos_token_id, len(theirs)) == (tokenizer.eos_id, tokenizer.n_vocab)


def test_a_tokenizer_larger_than_the_model_is_refused(tmp_path):
    assert "tokenizer has 257 ids" in refusal(export, tiny_config(n_vocab=100), tmp_path)


def test_a_folder_that_holds_something_is_left_alone(tmp_path):
    (tmp_path / "config.json").write_text("mine")
    weights = as_weights(random_arrays(tiny_config()))
    arguments = ("hf", tiny_config(), weights, BYTES, str(tmp_path))
    assert "already holds something" in refusal(formats.export, *arguments)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("existed", [False, True])
def test_a_failed_export_never_looks_finished_and_leaves_nothing(existed, tmp_path):
    config, output = tiny_config(), tmp_path / "out"
    arrays, seen = random_arrays(config), []
    if existed:
        output.mkdir()

    def fail_at_the_end(name):
        if name == "ln_f/b":
            seen.extend(path.name for path in output.rglob("*"))
            raise OSError(errno.EIO, "Input/output error")
        return arrays[name]

    weights = LazyWeights(as_weights(arrays).shapes, fail_at_the_end)
    with pytest.raises(OSError, match="Input/output"):
        formats.export("hf", config, weights, BYTES, str(output))
    assert "config.json" not in seen and any(".safetensors" in name for name in seen)
    assert list(tmp_path.rglob("*")) == ([output] if existed else [])


def test_a_remote_folder_gets_the_same_files(tmp_path):
    remote = f"memory://{tmp_path.name}/out"
    export(tiny_config(), remote, shard_bytes=40_000)
    export(tiny_config(), tmp_path, shard_bytes=40_000)
    stored = {name: storage.read_bytes(f"{remote}/{name}") for name in storage.list_dir(remote)}
    assert stored == {path.name: path.read_bytes() for path in tmp_path.iterdir()}
