"""The sampling defaults of generation_config.json, in `chat` and in a GGUF file."""

import io
import re

import pytest
import transformers

import gptmesh
from gptmesh.sampling import options
from gptmesh.sampling.options import SamplingOptions
from tests.chat_data import save_chat_model, turn
from tests.interop import llama_cpp
from tests.interop.tiny_models import edit_json, open_pretrained, refusal

QWEN = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1}
OURS = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1}


def source(folder, file="generation_config.json", **generation):
    save_chat_model(folder, max_position_embeddings=128)
    edit_json(folder / file, **generation)
    if file == "config.json":
        (folder / "generation_config.json").unlink()
    return str(folder)


def tokenizer_of(folder, **settings):
    return open_pretrained(source(folder, **settings)).tokenizer


@pytest.mark.parametrize(
    ("generation", "given", "expected"),
    [
        ({}, {}, {}),
        (QWEN, {}, OURS),
        (QWEN | {"file": "config.json"}, {}, OURS),
        (QWEN, {"top_k": 0, "temperature": 1.0}, OURS | {"top_k": 0, "temperature": 1.0}),
        (QWEN | {"do_sample": False}, {}, OURS | {"temperature": 0}),
        (QWEN | {"do_sample": False}, {"temperature": 2}, OURS | {"temperature": 2}),
        ({"top_k": None, "max_new_tokens": 9}, {}, {"max_tokens": 9}),
        ({"top_p": "high", "do_sample": "no"}, {"top_p": 1, "temperature": 1}, {}),
    ],
)
def test_an_answer_has_the_models_defaults_under_what_is_given(
    generation, given, expected, tmp_path, caplog
):
    found = options.answer_options(tokenizer_of(tmp_path, **generation), given)
    assert found == SamplingOptions(**{"max_tokens": 1024} | expected)
    assert not caplog.text


@pytest.mark.parametrize(
    ("name", "value", "flag"),
    [
        ("top_p", 7, "--top-p"),
        ("top_k", 0.5, "--top-k"),
        ("top_k", True, "--top-k"),
        ("temperature", "0.7", "--temperature"),
        ("do_sample", "false", "--temperature"),
        ("max_new_tokens", -1, "--max-tokens"),
    ],
)
def test_a_bad_default_is_refused_with_its_file_and_the_flag(name, value, flag, tmp_path):
    message = refusal(options.answer_options, tokenizer_of(tmp_path, **{name: value}), {})
    assert all(words in message for words in ("generation_config.json", f'"{name}"', flag))


def test_settings_that_would_change_an_answer_and_are_not_applied_are_named_once(tmp_path, caplog):
    idle = {"typical_p": 1.0, "num_beams": 1, "suppress_tokens": [], "use_cache": True}
    tokenizer = tokenizer_of(tmp_path, min_p=0.1, no_repeat_ngram_size=3, **idle)
    for _ in range(2):
        options.answer_options(tokenizer, {})
    [message] = caplog.messages
    assert re.findall(r'"(\w+)"', message) == ["min_p", "no_repeat_ngram_size"]


@pytest.mark.usefixtures("uncompiled")
def test_chat_answers_as_transformers_does_with_no_flag(tmp_path, cli, monkeypatch):
    folder = source(tmp_path, do_sample=False, repetition_penalty=3.0, max_new_tokens=12)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = {"add_generation_prompt": True, "return_tensors": "pt"}
    prompt = tokenizer.apply_chat_template([turn("user", "Why")], **chat)
    whole = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(**prompt)[0]
    monkeypatch.setattr("sys.stdin", io.StringIO("Why"))
    _, output, _ = cli("chat", folder)
    assert output == tokenizer.decode(whole[prompt.input_ids.shape[1] :]) + "\n"


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        (
            QWEN | {"min_p": 0.25, "xtc_probability": 0.5},
            {"temp": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.25, "xtc_probability": 0.5}
            | {"repeat_penalty": 1.1, "repeat_last_n": 128},
        ),
        ({"do_sample": False, "temperature": 0.7}, {"temp": 0, "repeat_last_n": 64}),
    ],
)
def test_llama_cpp_samples_with_the_models_defaults(generation, expected, tmp_path):
    gptmesh.export_model(source(tmp_path / "hf", **generation), tmp_path / "model.gguf", "gguf")
    command = "llama-completion", tmp_path / "model.gguf", "-p", "a", "-n", 1, "-no-cnv"
    _, log = llama_cpp.run_until_it_prints("sampling time", *command, *llama_cpp.EXACT)
    used = dict(re.findall(r"(\w+) = (-?[\d.]+)", log.partition("sampler params")[2]))
    assert {name: float(used[name]) for name in expected} == expected


def test_a_default_that_a_gguf_file_cannot_hold_is_named(tmp_path, cli):
    folder = source(tmp_path / "hf", top_k=2**40, min_p="x", typical_p=0.5, temperature=0.7)
    status, _, errors = cli("export", folder, "--format", "gguf", "--output", tmp_path / "a.gguf")
    assert status == 0 and set(re.findall(r'"(\w+)"', errors)) == {"top_k", "min_p", "typical_p"}
