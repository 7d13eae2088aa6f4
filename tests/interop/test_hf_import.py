import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

from gptmesh.config import Config
from gptmesh.model.weights import weight_shapes
from tests.interop.tiny_models import (
    edit_json,
    open_pretrained,
    our_logits,
    refusal,
    save_their_model,
    their_logits,
    their_model,
)
from tests.reference_model import reference_logits


def imported_logits(folder):
    pretrained = open_pretrained(str(folder))
    config = Config.from_dict(pretrained.values)
    assert pretrained.weights.shapes == weight_shapes(config)
    return our_logits(config, pretrained.weights)


@pytest.fixture
def folder(tmp_path):
    save_their_model(their_model("gpt2"), tmp_path)
    return tmp_path


@pytest.fixture
def sharded(tmp_path):
    save_their_model(their_model("gpt2"), tmp_path, max_shard_size="40KB")
    return tmp_path


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    safetensors.numpy.save_file(edit(safetensors.numpy.load(path.read_bytes())), path)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("gpt2", {}),
        ("gpt2", {"scale_attn_weights": False, "activation_function": "gelu"}),
        ("gpt2", {"tie_word_embeddings": False, "activation_function": "relu"}),
        ("gpt2", {"n_inner": 128, "activation_function": "gelu_pytorch_tanh"}),
        ("gpt2", {"n_inner": 40, "layer_norm_epsilon": 0.1}),
        ("gpt_neo", {}),
        ("gpt_neo", {"intermediate_size": 40, "layer_norm_epsilon": 0.1}),
        ("gpt_neo", {"tie_word_embeddings": False, "activation_function": "swish"}),
    ],
)
def test_imported_weights_give_transformers_logits_in_the_reference_model(
    architecture, settings, tmp_path
):
    model = their_model(architecture, **settings)
    save_their_model(model, tmp_path)
    np.testing.assert_allclose(imported_logits(tmp_path), their_logits(model), atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_shards_read_as_float32(dtype, tmp_path):
    model = their_model("gpt_neo").to(dtype)
    save_their_model(model, tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    logits = imported_logits(tmp_path)
    assert logits.dtype == np.float32
    np.testing.assert_allclose(logits, their_logits(model), atol=1e-5)


@pytest.mark.parametrize(
    "edit",
    [
        lambda tensors: {name.removeprefix("transformer."): t for name, t in tensors.items()},
        lambda tensors: tensors | {"transformer.h.0.attn.bias": np.ones((12, 12), bool)},
        lambda tensors: tensors | {"lm_head.weight": tensors["transformer.wte.weight"]},
        lambda tensors: {"lm_head.weight": tensors.pop("transformer.wte.weight")} | tensors,
    ],
    ids=["no prefix", "stored mask", "tied twice", "tied under the head's name"],
)
def test_other_ways_of_saving_a_model_read_the_same(folder, edit):
    expected = imported_logits(folder)
    edit_tensors(folder, edit)
    np.testing.assert_array_equal(imported_logits(folder), expected)


def test_a_region_is_a_private_copy_of_that_part(folder):
    weights = open_pretrained(str(folder)).weights
    region = (slice(4, 8), slice(1, 2), slice(0, 16))
    expected = weights.read("h1/attn/k/kernel")[region].copy()
    weights.read("h1/attn/k/kernel", region)[...] = 0
    np.testing.assert_array_equal(weights.read("h1/attn/k/kernel", region), expected)


def test_an_end_of_text_id_outside_the_vocabulary_yields_to_the_tokenizer(folder):
    edit_json(folder / "config.json", eos_token_id=50256)
    assert open_pretrained(str(folder)).values["eos_id"] == 256


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model_type", "mamba"),
        ("model_type", ["gpt2"]),
        ("activation_function", "prelu"),
        ("is_causal", False),
        ("tie_word_embeddings", "false"),
        ("n_embd", 0),
        ("scale_attn_by_inverse_layer_idx", True),
        ("add_cross_attention", True),
        ("auto_map", {"AutoModelForCausalLM": "custom.Model"}),
    ],
)
def test_a_setting_that_we_would_compute_differently_is_refused_by_name(folder, key, value):
    edit_json(folder / "config.json", **{key: value})
    assert f'config.json: "{key}" is ' in refusal(open_pretrained, str(folder))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"n_layer": 3}, 'lack "transformer.h.2.ln_1.weight"'),
        ({"n_layer": 1}, 'holds "transformer.h.1.'),
        ({"n_positions": 16}, "has the shape [12, 32], but its config needs [16, 32]"),
        ({"tie_word_embeddings": False}, 'lack "lm_head.weight"'),
        ({"vocab_size": 200}, "tokenizer has 257 ids, but the model only 200"),
    ],
)
def test_files_that_do_not_belong_together_are_refused(folder, changes, words):
    edit_json(folder / "config.json", **changes)
    assert words in refusal(open_pretrained, str(folder))


@pytest.mark.parametrize(
    ("name", "tensor", "words"),
    [
        ("lm_head.weight", np.ones((257, 32), np.float32), "differs from the token embedding"),
        ("transformer.wpe.weight", np.ones((12, 32), np.int8), "stored as I8"),
        ("lm_head.weight", np.ones((257, 32), np.int8), "stored as I8"),
        ("wpe.weight", np.ones((12, 32), np.float32), "has no use for"),
    ],
)
def test_a_tensor_that_we_would_misread_is_refused(folder, name, tensor, words):
    edit_tensors(folder, lambda tensors: tensors | {name: tensor})
    assert words in refusal(open_pretrained, str(folder))


def test_values_that_are_not_finite_are_named_with_their_file(folder):
    damaged = {"transformer.wpe.weight": np.full((12, 32), np.nan, np.float32)}
    edit_tensors(folder, lambda tensors: tensors | damaged)
    message = refusal(imported_logits, folder)
    assert message.startswith(f"{folder / 'model.safetensors'}: ") and "wpe.weight" in message


def test_a_tensor_in_two_shards_is_refused(sharded):
    first, second, *_ = sorted(sharded.glob("*.safetensors"))
    both = safetensors.numpy.load(first.read_bytes()) | safetensors.numpy.load(second.read_bytes())
    safetensors.numpy.save_file(both, second)
    assert f"and so does {first}" in refusal(open_pretrained, str(sharded))


def test_gpt_neos_two_lists_of_layers_must_agree(tmp_path):
    save_their_model(their_model("gpt_neo"), tmp_path)
    edit_json(tmp_path / "config.json", attention_layers=["global", "global"])
    assert '"attention_layers" is' in refusal(open_pretrained, str(tmp_path))


@pytest.mark.parametrize("kept", [0, 100, -1])
def test_a_cut_off_weights_file_is_refused_on_opening(folder, kept):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    assert refusal(open_pretrained, str(folder)).startswith(f"{path}: is cut off")


@pytest.mark.parametrize("pattern", ["config.json", "tokenizer.json", "model-00002-*"])
def test_a_missing_file_is_named(sharded, pattern):
    (path,) = sharded.glob(pattern)
    path.unlink()
    assert f"has no {path.name}" in refusal(open_pretrained, str(sharded))


def test_pickled_weights_are_not_a_fallback(folder):
    (folder / "model.safetensors").unlink()
    torch.save(their_model("gpt2").state_dict(), folder / "pytorch_model.bin")
    assert "never loaded" in refusal(open_pretrained, str(folder))


@pytest.mark.parametrize(
    "name", ["../x.safetensors", "{}/x.safetensors", "..\\x.safetensors", "x.bin"]
)
def test_an_index_names_only_safetensors_files_in_its_folder(sharded, name):
    index = sharded / "model.safetensors.index.json"
    files = json.loads(index.read_text())["weight_map"]
    edit_json(index, weight_map=files | {"transformer.wte.weight": name.format(sharded.parent)})
    assert "not a safetensors file in the same folder" in refusal(open_pretrained, str(sharded))


def test_converting_loads_no_deep_learning_framework(tmp_path):
    source = save_their_model(their_model("gpt2").bfloat16(), tmp_path / "source")
    script = """
import sys
from gptmesh.cli.main import main
source, run, copy = sys.argv[1:]
assert main(["import", source, "--output", run]) == 0
assert main(["export", run, "--format", "hf", "--output", copy]) == 0
assert not {"torch", "transformers", "tensorflow"} & set(sys.modules)
"""
    command = [sys.executable, "-c", script, source, tmp_path / "run", tmp_path / "copy"]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
    np.testing.assert_array_equal(imported_logits(tmp_path / "copy"), imported_logits(source))


@pytest.mark.release
@pytest.mark.parametrize(
    "name", ["EleutherAI/gpt-neo-125m", "openai-community/gpt2", "distilbert/distilgpt2"]
)
def test_released_models_give_transformers_logits(name):
    pretrained = open_pretrained(name)
    text = "It was the best of times, it was the worst of times: naïve, 日本語. " * 20
    tokens = np.array([pretrained.tokenizer.encode(text)[:300]])
    assert tokens[0].tolist() == transformers.AutoTokenizer.from_pretrained(name).encode(text)[:300]
    # In float64: GPT-2's logits are near -100, where float32 rounding alone reaches 1e-3.
    weights = pretrained.weights
    tensors = {name: torch.from_numpy(weights.read(name)).double() for name in weights.shapes}
    logits = reference_logits(Config.from_dict(pretrained.values), tensors, tokens)
    del tensors
    model = transformers.AutoModelForCausalLM.from_pretrained(name).double()
    with torch.no_grad():
        assert (logits - model(torch.from_numpy(tokens)).logits).abs().max() < 1e-3
