"""Folders that hold a text model beside other towers."""

import contextlib
import dataclasses
import json
import shutil

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers

import gptmesh
from gptmesh.cluster.job import ONE_PROCESS
from gptmesh.interop.formats import check_exportable
from gptmesh.model.initial import InitialWeights
from gptmesh.model.weights import LazyWeights
from gptmesh.runs.checkpoint import Snapshot
from gptmesh.runs.sources import StoredModel, import_model, open_model
from tests.families.checks import EAGER, N_CTX, randomized, their_config
from tests.families.designs import DESIGNS
from tests.interop.tiny_models import edit_json, refusal, save_their_model, their_logits

TOKENS = np.random.default_rng(0).integers(20, 256, (2, N_CTX))
_TOWER = {"hidden_size": 16, "intermediate_size": 8}
_LAYERS = {"num_hidden_layers": 1, "num_attention_heads": 2}
KINDS = {
    "gemma3": ("gemma3_text", _TOWER | _LAYERS | {"image_size": 32, "patch_size": 2}),
    "gemma4": (
        "gemma4_text",
        {**_TOWER, **_LAYERS, "num_key_value_heads": 2, "head_dim": 8}
        | {"position_embedding_size": 4, "use_clipped_linears": True},
    ),
    "mistral3": ("ministral3", _TOWER | _LAYERS | {"model_type": "pixtral", "head_dim": 8}),
    "qwen3_5": ("qwen3_5_text", _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 16}),
}
EACH_KIND = pytest.mark.parametrize("kind", KINDS)
Auto = transformers.AutoModelForImageTextToText


def saved(kind, folder, tied=True):
    family, vision = KINDS[kind]
    text = their_config(family, tie_word_embeddings=tied, pad_token_id=3, **DESIGNS.get(family, {}))
    config = transformers.AutoConfig.for_model(
        kind, text_config=text, vision_config=dict(vision), tie_word_embeddings=tied
    )
    model = randomized(Auto.from_config(config, **EAGER), family, 0)
    save_their_model(model, folder)
    (folder / "preprocessor_config.json").write_text('{"do_resize": false}')
    return model


def our_logits(model):
    with contextlib.closing(gptmesh.load(str(model))) as loaded:
        return loaded.logits(TOKENS)


def tensors_in(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


def with_random_adapters(source):
    stored = open_model(str(source), job=ONE_PROCESS)
    config = stored.config.replace(lora_rank=2, init_from=str(source))
    start = InitialWeights(config, stored.snapshot.weights)

    def load(name):
        noise = np.random.default_rng(len(name)).normal(0, 0.1, start.shapes[name])
        return noise if name.endswith("lora_b") else start.read(name)

    return StoredModel(config, stored.tokenizer, Snapshot(LazyWeights(start.shapes, load)))


@pytest.mark.parametrize(
    ("kind", "tied"), [("gemma3", True), ("gemma4", True), ("mistral3", False), ("qwen3_5", False)]
)
def test_the_text_model_is_read_and_goes_back_beside_the_rest(kind, tied, tmp_path, caplog):
    source, run, output = (tmp_path / name for name in ("source", "run", "output"))
    theirs = saved(kind, source, tied)
    with caplog.at_level("INFO"):
        import_model(str(source), str(run), False, ())
    assert "Images and sound are left out" in caplog.text
    np.testing.assert_allclose(our_logits(run), their_logits(theirs, TOKENS), atol=1e-4)

    open_model(str(run), job=ONE_PROCESS).export("hf", str(output))
    again, report = Auto.from_pretrained(output, output_loading_info=True, **EAGER)
    assert not any(report.values()) and type(again) is type(theirs)
    assert again.config.text_config.pad_token_id == 3
    np.testing.assert_allclose(their_logits(again, TOKENS), their_logits(theirs, TOKENS), atol=1e-5)
    before, after = tensors_in(source), tensors_in(output)
    assert before.keys() == after.keys()
    assert all(torch.equal(x, after[name]) for name, x in before.items() if "language" not in name)
    assert json.loads((output / "preprocessor_config.json").read_text()) == {"do_resize": False}


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("qwen3_5", "mtp.fc.weight"),
        ("gemma4", "model.language_model.layers.4.self_attn.k_proj.weight"),
    ],
)
def test_tensors_that_the_text_model_does_not_use_keep_their_bits(kind, name, tmp_path):
    saved(kind, source := tmp_path / "source")
    extra = {name: torch.tensor([1.1, torch.inf, 3]), "model.tower.count": torch.tensor(7).byte()}
    safetensors.torch.save_file(tensors_in(source) | extra, source / "model.safetensors")
    open_model(str(source), job=ONE_PROCESS).export("hf", str(tmp_path / "output"), "bfloat16")
    after = tensors_in(tmp_path / "output")
    assert all(x.dtype == after[key].dtype and x.equal(after[key]) for key, x in extra.items())
    assert after["model.language_model.norm.weight"].dtype == torch.bfloat16


def test_a_stray_tensor_of_the_text_model_is_refused(tmp_path):
    saved("qwen3_5", tmp_path)
    extra = {"model.language_model.layers.2.mlp.up_proj.weight": torch.ones(2)}
    safetensors.torch.save_file(tensors_in(tmp_path) | extra, tmp_path / "model.safetensors")
    assert "has no use for" in refusal(gptmesh.load, str(tmp_path))


def test_an_export_needs_the_source_or_is_of_the_text_model_alone(tmp_path):
    source, run, moved = (tmp_path / name for name in ("source", "run", "moved"))
    theirs = saved("gemma3", source)
    import_model(str(source), str(run), False, ())
    shutil.move(source, moved)
    saved("qwen3_5", source)  # Another model now has its name.

    def export(output, *overrides):
        open_model(str(run), overrides, job=ONE_PROCESS).export("hf", str(tmp_path / output))

    message, stored = refusal(export, "refused"), open_model(str(run), job=ONE_PROCESS)
    assert "init_from" in message and "gemma3_text" in message
    assert refusal(check_exportable, "hf", stored.config, stored.tokenizer) == message
    assert not (tmp_path / "refused").exists()
    capped = refusal(export, "capped", f"init_from={moved}", "logit_soft_cap=2")
    assert 'would ignore "final_logit_softcapping"' in capped
    export("whole", f"init_from={moved}")
    assert tensors_in(tmp_path / "whole").keys() == tensors_in(moved).keys()
    export("text", "family=gemma3_text")
    text = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "text", **EAGER)
    assert type(text) is transformers.Gemma3ForCausalLM
    np.testing.assert_allclose(their_logits(text, TOKENS), their_logits(theirs, TOKENS), atol=1e-5)


@EACH_KIND
def test_adapters_load_on_the_source_and_come_back(kind, tmp_path):
    source, adapters, merged = (tmp_path / name for name in ("source", "adapters", "merged"))
    base = their_logits(saved(kind, source), TOKENS)
    tuned = with_random_adapters(source)
    alone = tuned.config.replace(family=KINDS[kind][0])  # That is for merged exports.
    dataclasses.replace(tuned, config=alone).export("peft", str(adapters))
    tuned.export("hf", str(merged))
    expected = their_logits(Auto.from_pretrained(merged, **EAGER), TOKENS)
    assert np.abs(expected - base).max() > 0.1
    code = (adapters / "README.md").read_text().split("```python")[1].split("```")[0]
    exec(code.replace('"."', repr(str(adapters))), names := {})
    np.testing.assert_allclose(their_logits(names["model"], TOKENS), expected, atol=1e-4)
    if kind == "qwen3_5":  # Its causal class has other names, and must not pass over the adapters.
        with pytest.raises(ValueError, match="not found in the base model"):
            peft.AutoPeftModelForCausalLM.from_pretrained(adapters)
    elif kind != "mistral3":  # That has no causal class.
        causal = peft.AutoPeftModelForCausalLM.from_pretrained(adapters)
        np.testing.assert_allclose(their_logits(causal, TOKENS), expected, atol=1e-4)
    np.testing.assert_allclose(our_logits(adapters), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "auto"), [("gemma3", Auto), ("qwen3_5", transformers.AutoModelForCausalLM)]
)
def test_pefts_own_adapters_are_read(kind, auto, tmp_path, caplog):
    saved(kind, source := tmp_path / "source")
    settings = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    torch.manual_seed(0)
    theirs = peft.get_peft_model(auto.from_pretrained(source, **EAGER), settings)
    theirs.save_pretrained(tmp_path / "adapters")
    expected = their_logits(theirs, TOKENS)
    np.testing.assert_allclose(our_logits(tmp_path / "adapters"), expected, atol=1e-4)
    assert ("adapters for images" in caplog.text) == (auto is Auto)


@pytest.mark.parametrize(
    ("edits", "named"),
    [
        ({"text_config": None}, "text_config"),
        ({"text_config": {"model_type": "llama"}}, "model_type"),
        ({"text_config": {"final_logit_softcapping": 30.0}}, "final_logit_softcapping"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
    ],
)
def test_what_would_be_computed_differently_is_refused_by_name(edits, named, tmp_path):
    saved("gemma3", tmp_path)
    edit_json(tmp_path / "config.json", **edits)
    assert f'"{named}" is ' in refusal(gptmesh.load, str(tmp_path))
