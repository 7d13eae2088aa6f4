"""A model with a chat template stops at the end of its turn, in transformers and in llama.cpp."""

import json
import re

import gguf
import pytest
import torch
import transformers

import gptmesh
from gptmesh.tokenizer.chat import ChatTemplate
from tests.interop import llama_cpp
from tests.interop.tiny_models import open_pretrained, their_model
from tests.tokenizer.hf_folders import BOS, EOS, byte_level, save_tokenizer, write_files

# llama.cpp knows none of these by name.
ADDED = ["<|turn|>", "<|done|>", "<|a|>", "<|b|>", "<|c|>"]
TURN, DONE, A, B, C = range(byte_level().get_vocab_size(), byte_level().get_vocab_size() + 5)
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|done|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
NAMING_TOKENS = (
    "  {% if true %}\n{{ bos_token }}{{ eos_token }}{{ unk_token }}{% endif %}" + TEMPLATE
)
CHAT = [{"role": "user", "content": "red fox"}]


def save_source(folder, ends=EOS, generation=None, says=DONE, adds=None, **options):
    """A model that says one token, whatever it reads."""
    inner = byte_level(adds)
    inner.add_special_tokens(ADDED)
    shape = {"vocab_size": C + 1, "max_position_embeddings": 128, "num_hidden_layers": 1}
    model = their_model("llama", **shape, bos_token_id=BOS, eos_token_id=ends)
    model.model.embed_tokens.weight.data[:, 0] = 100
    model.model.norm.weight.data[0] = model.lm_head.weight.data[says, 0] = 10
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    write_files(folder, {"generation_config.json": generation} if generation else {})
    return save_tokenizer(folder, inner, **{"chat_template": TEMPLATE} | options)


def answer(model, tokenizer, **options):
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    whole = model.generate(**prompt, max_new_tokens=4, **options)[0]
    return whole[prompt.input_ids.shape[1] :].tolist()


def exported(tmp_path, kind, **keys):
    output = tmp_path / f"model.{kind}"
    gptmesh.export_model(tmp_path / "source", output, kind, **keys)
    return output


def named_in(file):
    fields = gguf.GGUFReader(file).fields
    keys = (f"tokenizer.ggml.{role}_token_id" for role in ("eos", "eot", "eom"))
    return [fields[key].contents() if key in fields else None for key in keys]


def ends_in_llama_cpp(file):
    _, log = llama_cpp.run_until_it_prints("EOG token", "llama-tokenize", file, "-p", "a")
    return {int(x) for x in re.findall(r"EOG token += (\d+)", log)}


@pytest.mark.parametrize(
    ("ends", "generation"),
    [
        (EOS, None),
        (EOS, {"eos_token_id": EOS}),
        (EOS, {"max_length": 50}),
        ([EOS, DONE], {"eos_token_id": EOS}),
    ],
)
def test_transformers_stops_at_a_closing_token_that_the_source_omits(ends, generation, tmp_path):
    save_source(tmp_path / "source", ends, generation)
    folder = exported(tmp_path, "hf")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert answer(model, tokenizer) == [DONE]
    assert model.config.eos_token_id == model.generation_config.eos_token_id == [EOS, DONE]
    assert tokenizer.eos_token_id == DONE
    assert open_pretrained(str(folder)).tokenizer.eos_id == EOS  # It still closes a document.


def test_a_base_model_that_is_given_a_template_stops_from_every_export(tmp_path):
    save_source(tmp_path / "source", chat_template=None)
    write_files(tmp_path, {"chat.jinja": TEMPLATE})
    folder, file = (
        exported(tmp_path, kind, chat_template=tmp_path / "chat.jinja") for kind in ("hf", "gguf")
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert answer(transformers.AutoModelForCausalLM.from_pretrained(folder), tokenizer) == [DONE]
    assert tokenizer.eos_token_id == DONE
    assert llama_cpp.greedy_text(file, "red", 4, "-no-cnv", "--special") == "<|done|>"


def test_the_code_on_the_card_of_adapters_gives_a_model_that_stops(tmp_path, monkeypatch):
    import peft

    base = transformers.AutoModelForCausalLM.from_pretrained(save_source(tmp_path / "base"))
    settings = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"])
    peft.get_peft_model(base, settings).save_pretrained(tmp_path / "source")
    monkeypatch.chdir(exported(tmp_path, "peft"))
    card = (tmp_path / "model.peft/README.md").read_text()
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], made := {})
    assert answer(made["model"], made["tokenizer"]) == [DONE]
    assert made["tokenizer"].eos_token_id == DONE


@pytest.mark.slow
def test_a_savedmodel_stops_at_the_closing_token(tmp_path):
    from gptmesh.runtime import tf

    save_source(tmp_path / "source")
    model = tf.saved_model.load(str(exported(tmp_path, "savedmodel")))
    assert model.generate(tf.constant([[TURN]]), max_tokens=4)["lengths"].numpy().tolist() == [0]


@pytest.mark.parametrize("named", [False, True])
def test_a_template_that_reads_the_tokens_names_renders_as_in_training(named, tmp_path):
    templates = [{"name": "default", "template": NAMING_TOKENS}] if named else NAMING_TOKENS
    source = save_source(tmp_path / "source", chat_template=templates)
    before, after = (
        transformers.AutoTokenizer.from_pretrained(x) for x in (source, exported(tmp_path, "hf"))
    )
    assert after.eos_token_id == DONE
    assert after.apply_chat_template(CHAT) == before.apply_chat_template(CHAT)


@pytest.mark.parametrize(
    "options",
    [
        {"chat_template": NAMING_TOKENS, "bos_token": None},
        {"chat_template": NAMING_TOKENS, "eos_token": "<|a|>", "adds": "<s> $A"},
        {"adds": "<s> $A"},
    ],
    ids=["no BOS", "another eos_token", "a BOS that the template does not write"],
)
def test_llama_cpp_shows_the_model_the_chat_that_it_was_trained_on(options, tmp_path):
    source = save_source(tmp_path / "source", **options)
    expected = ChatTemplate.of(open_pretrained(source).tokenizer).encode(CHAT, None, True)
    assert llama_cpp.chat_ids(exported(tmp_path, "gguf"), "red fox") == expected


@pytest.mark.parametrize(
    ("ends", "eos_token", "expected"),
    [
        ([DONE, EOS], "<|done|>", [DONE, DONE, None]),  # As Qwen2.5 has them.
        (EOS, "</s>", [EOS, DONE, None]),
        ([EOS, A, DONE], "</s>", [EOS, DONE, A]),
        ([EOS, 3, A, DONE], "<|done|>", [DONE, DONE, A]),
    ],
)
def test_a_gguf_files_end_of_turn_is_the_closing_token(ends, eos_token, expected, tmp_path, caplog):
    save_source(tmp_path / "source", ends, eos_token=eos_token)
    file = exported(tmp_path, "gguf")
    assert named_in(file) == expected
    assert ends_in_llama_cpp(file) >= {DONE, *torch.tensor(ends).flatten().tolist()}
    assert "does not stop" not in caplog.text


def test_end_tokens_for_which_a_gguf_file_has_no_place_are_named(tmp_path, cli):
    source, file = save_source(tmp_path / "source", [EOS, A, B, C, DONE]), tmp_path / "model.gguf"
    status, _, errors = cli("export", source, "--format", "gguf", "--output", file)
    assert status == 0 and 'does not stop at "<|b|>", "<|c|>"' in errors
    assert ends_in_llama_cpp(file) & {EOS, A, B, C, DONE} == {EOS, A, DONE}


@pytest.mark.parametrize("kind", ["hf", "gguf"])
def test_a_template_that_fails_is_exported_with_one_warning(kind, tmp_path, cli):
    source = save_source(tmp_path / "source", chat_template="{{ raise_exception('no') }}")
    status, _, errors = cli("export", source, "--format", kind, "--output", tmp_path / "out")
    assert status == 0 and errors.count("may not stop at the end of a turn") == 1
    if kind == "hf":
        assert json.loads((tmp_path / "out/config.json").read_text())["eos_token_id"] == EOS
