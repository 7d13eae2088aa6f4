"""An `hf` export holds what other programs need, such as llama.cpp's converter."""

import io
import json
import runpy
import shutil
import sys

import gguf
import numpy as np
import pytest
import transformers

import gptmesh
from gptmesh.errors import InputError
from tests.families.checks import their_model
from tests.interop import llama_cpp
from tests.interop.tiny_models import edit_json, save_their_model, their_logits
from tests.tokenizer.hf_folders import byte_level, random_texts, save_tokenizer, spaced, write_files

pytestmark = pytest.mark.usefixtures("uncompiled")

SENTENCEPIECE = bytes(range(256))  # gptmesh never parses it.
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}<|done|>{% endfor %}"
SHAPE = {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": ...}


def exported(folder, **keys):
    gptmesh.export_model(folder / "source", folder / "out", "hf", **keys)
    return json.loads((folder / "out/config.json").read_text())


def test_a_fine_tune_whose_source_is_gone_keeps_its_files_and_settings(tmp_path):
    inner, source, run = spaced(), tmp_path / "source", tmp_path / "run"
    inner.add_special_tokens(["<|done|>"])
    settings = {"original_max_position_embeddings": 16, "embd_pdrop": 0.0, "serving": {"a": 1}}
    their_model("phi3", vocab_size=400, eos_token_id=2, **SHAPE, **settings).save_pretrained(source)
    save_tokenizer(source, inner)
    (source / "tokenizer.model").write_bytes(SENTENCEPIECE)
    write_files(tmp_path, {"text.txt": "".join(random_texts(9, unseen=()))})
    keys = {"init_from": source, "model_path": run, "n_ctx": 8, "lora_rank": 2, "eval_fraction": 0}
    keys |= {"steps_per_checkpoint": 1, "keep_checkpoints": 1}
    gptmesh.train("finetune", tmp_path / "text.txt", **keys, train_steps=1)
    shutil.rmtree(source)
    gptmesh.train(run, train_steps=2)
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step-2"]

    gptmesh.export_model(run, tmp_path / "out", "hf")
    assert (tmp_path / "out/tokenizer.model").read_bytes() == SENTENCEPIECE
    assert json.loads((tmp_path / "out/config.json").read_text()).items() >= settings.items()
    # Readers of tokenizer.model find the tokens that it lacks here.
    listed = json.loads((tmp_path / "out/tokenizer_config.json").read_text())
    done = listed["added_tokens_decoder"][str(inner.token_to_id("<|done|>"))]
    assert (done["content"], done["special"]) == ("<|done|>", True)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert theirs("red fox<|done|>").input_ids == inner.encode("red fox<|done|>").ids

    (run / "checkpoints/step-2/tokenizer.model").write_bytes(SENTENCEPIECE[::-1])
    with pytest.raises(InputError, match=r"tokenizer\.model: is corrupt"):
        gptmesh.export_model(run, tmp_path / "again", "hf")


@pytest.mark.parametrize(
    ("family", "name"), [("phi3", "original_max_position_embeddings"), ("gpt2", "n_ctx")]
)
def test_a_second_name_for_the_context_follows_it(family, name, tmp_path):
    shape = SHAPE if family == "phi3" else {"head_dim": ..., "num_key_value_heads": ...}
    save_their_model(their_model(family, **shape, **{name: 22}), tmp_path / "source")
    assert exported(tmp_path, n_ctx=8)[name] == 8


def test_what_describes_the_sources_files_or_another_model_is_not_kept(tmp_path):
    save_their_model(their_model("phi3", **SHAPE), tmp_path / "source")
    stale = {"_name_or_path": "/home/me", "auto_map": {"a": "modeling_phi3.Phi3ForCausalLM"}}
    stale |= {"transformers_weights": "a.safetensors", "do_sample": True}
    edit_json(tmp_path / "source/config.json", **stale)
    found = exported(tmp_path, dtype="bfloat16", rotary_base=50)
    assert not found.keys() & {*stale, "dtype", "transformers_version"}
    theirs = transformers.AutoConfig.from_pretrained(tmp_path / "out")
    assert (theirs.rope_parameters["rope_theta"], str(theirs.dtype)) == (50, "torch.bfloat16")


def test_a_setting_of_the_source_is_kept_only_while_it_leaves_the_model_as_it_is(tmp_path):
    save_their_model(their_model("llama", original_max_position_embeddings=4), tmp_path / "source")
    assert exported(tmp_path)["original_max_position_embeddings"] == 4
    shutil.rmtree(tmp_path / "out")
    yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 11}
    assert "original_max_position_embeddings" not in exported(tmp_path, rotary_scaling=yarn)


def test_phi_4_names_the_class_by_which_the_converter_knows_it(tmp_path):
    inner = byte_level()
    inner.pre_tokenizer.use_regex = False  # GPT-2's class would split text otherwise.
    their_model("phi3", vocab_size=400, eos_token_id=2, **SHAPE).save_pretrained(
        tmp_path / "source"
    )
    save_tokenizer(tmp_path / "source", inner, tokenizer_class="GPT2Tokenizer")
    exported(tmp_path)
    options = json.loads((tmp_path / "out/tokenizer_config.json").read_text())
    assert options["tokenizer_class"] == "GPT2Tokenizer"
    texts, theirs = random_texts(9), transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert theirs(texts).input_ids == [inner.encode(text).ids for text in texts]


def save_sentencepiece(folder, prefix):
    """A real tokenizer.model, the tokenizer.json that transformers makes of it, and a new token."""
    import sentencepiece

    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(random_texts(200)),
        model_writer=(content := io.BytesIO()),
        **{"model_type": "bpe", "vocab_size": 330, "byte_fallback": True, "minloglevel": 2},
        **{"add_dummy_prefix": prefix, "normalization_rule_name": "identity"},
    )
    (folder / "tokenizer.model").write_bytes(content.getvalue())
    options = {"add_prefix_space": prefix, "add_bos_token": True}
    tokenizer = transformers.LlamaTokenizer.from_pretrained(folder, **options)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|done|>"]})
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return tokenizer


EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
PLAIN = {"num_key_value_heads": ..., "intermediate_size": 128}


@pytest.mark.release
@pytest.mark.parametrize(
    ("family", "is_sentencepiece", "settings"),
    [
        ("llama", True, {}),
        ("llama", False, {}),
        ("mistral", True, {}),
        ("mixtral", True, {"num_local_experts": 4}),
        ("gemma3_text", True, {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 2}),
        ("phi3", True, {}),
        ("phi3", False, {}),
        ("qwen2", True, {}),
        ("qwen3", False, {"head_dim": 16}),
        ("qwen3_moe", False, EXPERTS | {"num_experts": 4}),
        ("olmo2", False, {}),
        ("smollm3", False, {}),
        ("gpt2", False, PLAIN),
    ],
)
def test_llama_cpps_converter_gives_the_same_model(
    family, is_sentencepiece, settings, tmp_path, monkeypatch
):
    if not (converter := shutil.which("convert_hf_to_gguf.py")):
        pytest.skip("convert_hf_to_gguf.py is not on the PATH")
    (source := tmp_path / "source").mkdir()
    if is_sentencepiece:
        tokenizer = save_sentencepiece(source, prefix=family != "gemma3_text")
    else:  # The converter takes only tokenizers that it knows.
        tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
        tokenizer.add_special_tokens({"additional_special_tokens": ["<|done|>"]})
        tokenizer.chat_template = TEMPLATE
        tokenizer.save_pretrained(source)
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    shape = {"vocab_size": len(tokenizer), "num_hidden_layers": 6, "max_position_embeddings": 256}
    theirs = their_model(family, **SHAPE | shape | ids | settings)
    theirs.save_pretrained(source)
    exported(tmp_path)

    file = tmp_path / "model.gguf"
    arguments = converter, tmp_path / "out", "--outfile", file, "--outtype", "f32"
    monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
    monkeypatch.setenv("NO_LOCAL_GGUF", "1")
    runpy.run_path(converter, run_name="__main__")
    text, done = "red fox walking 1234", tokenizer.convert_tokens_to_ids("<|done|>")
    assert llama_cpp.token_ids(file, text + "<|done|>") == [*tokenizer(text).input_ids, done]
    assert gguf.GGUFReader(file).fields["tokenizer.ggml.eos_token_id"].contents() == done
    their_ids, logits = llama_cpp.last_logits(file, text)
    # Its GELU is a table of float16.
    tolerance = 1e-2 if family in ("gemma3_text", "gpt2") else 1e-4
    np.testing.assert_allclose(logits, their_logits(theirs, their_ids[None])[0, -1], atol=tolerance)
