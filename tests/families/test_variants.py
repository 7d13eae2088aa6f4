"""Llama-style models, in and out, with the product's own logits held to transformers'."""

import contextlib

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

import gptmesh
from gptmesh.config import SHAPE_KEYS, Config
from gptmesh.families.conversions import ACTIVATIONS
from gptmesh.interop.hf_export import export_hf
from gptmesh.mesh.xla import without_xla
from gptmesh.tokenizer import load_tokenizer
from tests.helpers import language_model
from tests.interop.tiny_models import (
    LLAMA,
    TOKENS,
    as_weights,
    edit_json,
    open_pretrained,
    our_logits,
    random_arrays,
    refusal,
    save_their_model,
    their_logits,
    their_model,
    tiny_config,
)

ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}
THEIRS = [
    ("llama", ROPE | {"rms_norm_eps": 0.01}),
    ("qwen3", {"tie_word_embeddings": True, "attention_bias": True}),
    ("llama", {"num_key_value_heads": 1, "mlp_bias": True, "hidden_act": "relu2"}),
    ("llama", {"num_key_value_heads": 4, "attention_bias": True, "tie_word_embeddings": True}),
]
OURS = [
    ("llama", {"rotary_base": 50, "norm_epsilon": 0.01, "no_weight_tie": True}),
    ("qwen3", {"qk_norm": True, "scale_attention": False}),
    ("llama", {"no_bias": False, "scale_attention": False, "n_kv_head": None, "n_inner": None}),
    ("llama", {"no_bias": False, "qkv_bias": False, "activation_function": "gelu"}),
]


def exported(changes, folder):
    config = tiny_config(**LLAMA | changes)
    arrays = random_arrays(config)
    export_hf(config, as_weights(arrays), load_tokenizer("bytes"), str(folder))
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())
    return config, arrays, model


@pytest.fixture
def inlined():
    """For one test, since the slow ones are to run compiled."""
    with without_xla():
        yield


@pytest.fixture
def folder(tmp_path):
    save_their_model(their_model("llama"), tmp_path)
    return tmp_path


@pytest.mark.parametrize(("architecture", "settings"), THEIRS[:2])
@pytest.mark.usefixtures("inlined")
def test_an_imported_model_gives_transformers_logits_on_a_mesh(architecture, settings, tmp_path):
    theirs = their_model(architecture, **settings)
    save_their_model(theirs, tmp_path)
    with contextlib.closing(gptmesh.load(tmp_path, mesh_shape="x:2", layout="heads:x")) as ours:
        np.testing.assert_allclose(ours.logits(TOKENS), their_logits(theirs), rtol=0, atol=1e-4)


@pytest.mark.parametrize(("architecture", "changes"), OURS[:2])
@pytest.mark.usefixtures("inlined")
def test_transformers_gives_an_exported_models_logits(architecture, changes, tmp_path):
    config, arrays, theirs = exported(changes, tmp_path)
    with contextlib.closing(language_model(config, arrays)) as ours:
        np.testing.assert_allclose(their_logits(theirs), ours.logits(TOKENS), rtol=0, atol=1e-4)


@pytest.mark.parametrize(("architecture", "settings"), THEIRS)
def test_every_variant_is_imported_right(architecture, settings, tmp_path):
    theirs = their_model(architecture, **settings)
    ours = open_pretrained(save_their_model(theirs, tmp_path))
    logits = our_logits(Config.from_dict(ours.values), ours.weights)
    np.testing.assert_allclose(logits, their_logits(theirs), atol=1e-5)


@pytest.mark.parametrize(("architecture", "changes"), OURS)
def test_every_variant_is_exported_right_and_comes_back(architecture, changes, tmp_path):
    config, arrays, theirs = exported(changes, tmp_path)
    assert theirs.config.model_type == architecture
    expected = our_logits(config, as_weights(arrays))
    np.testing.assert_allclose(their_logits(theirs), expected, atol=1e-5)
    back = open_pretrained(str(tmp_path))
    shape = {key: getattr(config, key) for key in SHAPE_KEYS}
    assert back.values == shape | {"eos_id": 256, "family": architecture}
    for name, array in arrays.items():
        np.testing.assert_allclose(back.weights.read(name), array, rtol=2e-7)


def test_each_activation_is_the_function_that_transformers_means_by_its_names():
    from gptmesh.ops.activations import ACTIVATIONS as FUNCTIONS
    from gptmesh.runtime import tf

    x = np.linspace(-8, 8, 161, dtype=np.float32)
    for ours, names in ACTIVATIONS.items():
        for name in names:
            expected = transformers.activations.ACT2FN[name](torch.from_numpy(x))
            np.testing.assert_allclose(
                FUNCTIONS[ours](tf.constant(x)), expected, atol=1e-5, err_msg=name
            )


def test_a_folder_from_transformers_4_reads_the_same(folder):
    edit_json(folder / "config.json", rope_parameters=None, rope_scaling=None, rope_theta=500)
    path = folder / "model.safetensors"
    frequencies = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(4, np.float32)}
    safetensors.numpy.save_file(safetensors.numpy.load(path.read_bytes()) | frequencies, path)
    assert open_pretrained(str(folder)).values["rotary_base"] == 500


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("rope_scaling", {"type": "dynamic", "factor": 2.0}),
        ("rope_parameters", {"rope_type": "yarn", "factor": 8.0, "llama_4_scaling_beta": 0.1}),
        ("rope_parameters", {"rope_type": "llama3", "rope_theta": 5e5}),
        ("rope_parameters", {"full_attention": {"rope_theta": 5e5}}),
        ("partial_rotary_factor", 0.5),
        ("rope_interleaved", True),
        ("attn_logit_softcapping", 50.0),
        ("sliding_window", 4),
        ("use_sliding_window", True),
        ("layer_types", ["full_attention", "sliding_attention"]),
        ("hidden_act", "xielu"),
        ("quantization_config", {"bits": 4}),
    ],
)
def test_a_setting_that_we_would_compute_differently_is_refused_by_name(folder, key, value):
    edit_json(folder / "config.json", **{key: value})
    assert f'config.json: "{key}" is ' in refusal(open_pretrained, str(folder))


def greedy_tokens(model, prompt, count):
    tokens = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    return [
        token for token in tokens[0, len(prompt) :].tolist() if token != model.config.eos_token_id
    ]


@pytest.mark.usefixtures("inlined")
def test_a_context_of_a_million_tokens_costs_nothing_until_it_is_used(tmp_path):
    theirs = their_model("llama", max_position_embeddings=2**20)
    with contextlib.closing(gptmesh.load(save_their_model(theirs, tmp_path))) as ours:
        [sample] = ours.generate("Once", max_tokens=8, temperature=0)
        assert sample.tokens == greedy_tokens(theirs, list(b"Once"), 8)
        assert ours.score("Once upon a time")["tokens"] == 16


@pytest.mark.slow
def test_position_8192_is_rotated_as_transformers_rotates_it(tmp_path):
    theirs = their_model("llama", max_position_embeddings=2**17, num_hidden_layers=1)
    tokens = np.random.default_rng(0).integers(0, 257, (1, 8200))
    with contextlib.closing(gptmesh.load(save_their_model(theirs, tmp_path))) as ours:
        logits = ours.logits(tokens)
    np.testing.assert_allclose(logits, their_logits(theirs, tokens), rtol=0, atol=1e-4)
