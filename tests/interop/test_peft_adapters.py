"""Adapters in and out, held to PEFT; and what `hf` and `peft` folders share."""

import dataclasses

import huggingface_hub
import numpy as np
import peft
import pytest
import torch
import transformers

import gptmesh
from gptmesh.cluster.job import ONE_PROCESS
from gptmesh.families import built_in_families
from gptmesh.model.weights import weight_specs
from gptmesh.runs.sources import StoredModel, open_model
from gptmesh.tokenizer.new_tokens import with_new_tokens
from tests.families import checks
from tests.families.designs import DESIGNS
from tests.helpers import snapshot_of
from tests.interop import tiny_models
from tests.interop.tiny_models import TOKENS, edit_json, refusal, save_their_model, their_logits
from tests.model.test_weight_dtype import rounded
from tests.sizes import sized

SETTINGS = {
    **DESIGNS,
    "gpt_neox": {"head_dim": ..., "rotary_pct": 1.0},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 6},
}


def base_model(family, folder):
    if family in ("gpt2", "gpt_neo"):
        model = tiny_models.their_model(family)
    else:
        model = checks.their_model(family, **SETTINGS.get(family, {}))
    return load(save_their_model(model, folder / "base"))


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, experts_implementation="eager", **options
    )


def opened(folder):
    return open_model(str(folder), job=ONE_PROCESS)


def merged_logits(model, folder):
    model.export("hf", str(folder / "merged"))
    return their_logits(load(folder / "merged"))


def with_our_adapters(folder, base=None, **keys):
    base, rng = base or opened(folder / "base"), np.random.default_rng(0)
    config = base.config.replace(lora_rank=3, lora_alpha=5, init_from=str(folder / "base"), **keys)
    weights = base.snapshot.weights
    arrays = {
        name: weights.read(name) if name in weights.shapes else rng.normal(0, 0.2, spec.shape)
        for name, spec in weight_specs(config).items()
    }
    return StoredModel(config, base.tokenizer, snapshot_of(arrays))


def with_their_adapters(family, folder, **settings):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=6, **settings)
    model, generator = peft.get_peft_model(base_model(family, folder), config), torch.Generator()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(0, 0.2, generator=generator)
    model.save_pretrained(folder / "adapters")
    return model


@pytest.mark.parametrize(
    ("family", "targets"),
    [*((x, None) for x in built_in_families()), ("gpt2", ["v", "o"]), ("phi3", ["k", "c_fc"])],
)
def test_peft_gives_the_logits_of_our_adapters_and_they_come_back(family, targets, tmp_path):
    base = base_model(family, tmp_path)
    ours, plain = with_our_adapters(tmp_path, lora_targets=targets), their_logits(base)
    expected = merged_logits(ours, tmp_path)
    ours.export("peft", str(tmp_path / "peft"))
    theirs = peft.PeftModel.from_pretrained(base, tmp_path / "peft")
    np.testing.assert_allclose(their_logits(theirs), expected, atol=1e-4)
    assert np.abs(expected - plain).max() > 0.01
    back = merged_logits(opened(tmp_path / "peft"), tmp_path / "back")
    np.testing.assert_allclose(back, expected, atol=1e-4)
    card = huggingface_hub.ModelCard.load(tmp_path / "peft/README.md")
    assert card.data.library_name == "peft" and str(tmp_path) not in card.content


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(
    "family", sized(["gpt2", "gpt_neox"], slow=["gemma3_text", "llama", "phi3"])
)
def test_peft_grows_the_tables_takes_our_rows_and_they_come_back(family, whole, tmp_path):
    n_vocab = base_model(family, tmp_path).config.vocab_size + 2
    base = opened(tmp_path / "base")
    names = [f"<|{i}|>" for i in range(base.tokenizer.n_vocab, n_vocab)]
    grown = base.with_tokenizer(with_new_tokens(base.tokenizer, None, names))
    ids = [int(TOKENS[0, 0]), *range(base.tokenizer.n_vocab, n_vocab)]
    ours = with_our_adapters(tmp_path, grown, lora_token_ids=ids, train_embeddings=whole)
    expected = merged_logits(ours, tmp_path)
    ours.export("peft", str(tmp_path / "peft"))
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "peft")
    np.testing.assert_allclose(their_logits(theirs), expected, atol=1e-4)
    back = opened(tmp_path / "peft")
    np.testing.assert_allclose(merged_logits(back, tmp_path / "back"), expected, atol=1e-4)
    assert back.tokenizer.id_of(names[-1]) == n_vocab - 1


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"use_rslora": True, "layers_to_transform": [1]}),
        ("gpt_neox", {"target_modules": "all-linear"}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("llama", {"trainable_token_indices": [int(TOKENS[0, 0]), 1]}),
        (
            "llama",
            {"trainable_token_indices": {"lm_head": [9, 2], "embed_tokens": [int(TOKENS[0, 0])]}},
        ),
        ("llama", {"modules_to_save": ["embed_tokens", "lm_head"]}),
    ],
)
def test_pefts_adapters_give_its_logits(family, settings, tmp_path):
    expected = their_logits(with_their_adapters(family, tmp_path, **settings))
    gptmesh.import_model(tmp_path / "adapters", tmp_path / "run")
    logits = merged_logits(opened(tmp_path / "run"), tmp_path)
    np.testing.assert_allclose(logits, expected, atol=1e-4)


def test_adapters_that_we_would_compute_differently_are_refused_by_name(tmp_path):
    with_their_adapters("llama", tmp_path)
    path = tmp_path / "adapters/adapter_config.json"
    original = path.read_text()
    for key, value in {
        "use_dora": True,
        "bias": "all",
        "peft_type": "IA3",
        "init_lora_weights": "pissa",
        "alpha_pattern": {"q_proj": 2},
        "modules_to_save": ["lm_head"],
        "trainable_token_indices": [3],
        "revision": "v2",
        "r": 5,
        "base_model_name_or_path": None,
    }.items():
        path.write_text(original)
        edit_json(path, **{key: value})
        assert f'"{key}"' in refusal(opened, path.parent)


def test_adapters_are_not_exported_for_a_base_that_is_not_theirs(tmp_path):
    base, output = base_model("llama", tmp_path), str(tmp_path / "peft")
    assert "has no adapters" in refusal(opened(tmp_path / "base").export, "peft", output)
    retuned = with_our_adapters(tmp_path, rotary_base=7)
    assert '"rotary_base" is 7' in refusal(retuned.export, "peft", output)
    ours = with_our_adapters(tmp_path)
    base.model.norm.weight.data += 1
    base.save_pretrained(tmp_path / "base")
    assert '"ln_f/g" is not that of' in refusal(ours.export, "peft", output)
    narrow = dataclasses.replace(ours, config=ours.config.replace(weight_dtype="int8"))
    assert '"ln_f/g" is not that of' in refusal(narrow.export, "peft", output)
    assert not (tmp_path / "peft").exists()


def test_adapters_on_an_int4_base_are_exported_for_the_unrounded_one_alone(tmp_path, caplog):
    base = base_model("llama", tmp_path)
    ours = with_our_adapters(tmp_path, weight_dtype="int4")
    arrays = {name: ours.snapshot.weights.read(name) for name in ours.snapshot.weights.shapes}
    ours = dataclasses.replace(ours, snapshot=snapshot_of(rounded(arrays, "int4")))
    ours.export("peft", str(tmp_path / "peft"))
    assert "a base rounded to int4" in caplog.text
    kernel = base.model.layers[0].mlp.down_proj.weight.data
    kernel += 0.02 * kernel.std() * torch.randn(kernel.shape, generator=torch.Generator())
    base.save_pretrained(tmp_path / "base")
    assert 'kernel" is not that of' in refusal(ours.export, "peft", str(tmp_path / "other"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_an_hf_folder_in_16_bits_has_torchs_rounding(dtype, tmp_path):
    expected = base_model("llama", tmp_path).to(getattr(torch, dtype)).state_dict()
    gptmesh.export_model(tmp_path / "base", tmp_path / "hf", "hf", dtype=dtype)
    torch.testing.assert_close(load(tmp_path / "hf").state_dict(), expected, rtol=0, atol=0)
    assert f"Stored as: {dtype}" in huggingface_hub.ModelCard.load(tmp_path / "hf/README.md").text


@pytest.mark.parametrize(("kind", "dtype"), [("hf", "q8_0"), ("savedmodel", "float16")])
def test_a_dtype_that_the_format_lacks_is_refused(kind, dtype, tmp_path, cli):
    status, _, errors = cli("export", "x", "--format", kind, "--dtype", dtype, "--output", tmp_path)
    assert status and f'{kind} has no dtype "{dtype}"' in errors


@pytest.mark.usefixtures("uncompiled")
def test_a_peft_folder_is_a_model(tmp_path):
    expected = their_logits(with_their_adapters("llama", tmp_path))
    logits = gptmesh.load(tmp_path / "adapters").logits(TOKENS)
    np.testing.assert_allclose(logits, expected, atol=1e-4)


def test_added_tokens_without_their_per_layer_embeddings_are_refused(tmp_path):
    tied = checks.their_model("gemma4_text", **DESIGNS["gemma4_text"], tie_word_embeddings=True)
    base = load(save_their_model(tied, tmp_path / "base"))
    base.resize_token_embeddings(checks.N_VOCAB + 1)
    settings = peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[checks.N_VOCAB])
    peft.get_peft_model(base, settings).save_pretrained(
        tmp_path / "adapters", save_embedding_layers=False
    )
    assert "lacks their per-layer embeddings" in refusal(opened, tmp_path / "adapters")
