"""The tokenizer of a folder that holds a text tower beside others, against transformers."""

import json

import pytest
import tokenizers
import transformers
from tokenizers import decoders, models, pre_tokenizers, trainers

from gptmesh.families import families
from gptmesh.tokenizer import load_tokenizer
from gptmesh.tokenizer.chat import with_chat_template
from gptmesh.tokenizer.hf_files import read_hf_tokenizer, write_hf_tokenizer
from gptmesh.tokenizer.loading import ModelFiles
from tests.chat_data import CHATML
from tests.tokenizer.hf_folders import (
    END_OF_TURN,
    EOS,
    SPECIAL,
    byte_level,
    random_texts,
    save_tokenizer,
    spaced,
    write_files,
)

# Only Qwen3.5's class keeps combining marks inside a word.
TEXTS = random_texts(60, unseen=("हिन्दी", "สวัสดี", "Q"))
TEMPLATE = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"


def unsplit():
    """Its merges cross every boundary, so each way of splitting text gives other ids."""
    inner = tokenizers.Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    inner.train_from_iterator(TEXTS, trainer)
    return inner


def multimodal(outer="gemma3", tower="gemma3_text", **text_config):
    return {"model_type": outer, "text_config": {"model_type": tower, **text_config}}


def of_model(folder):
    return read_hf_tokenizer(ModelFiles(str(folder)).fetch, n_vocab=500, n_ctx=64)


def export(tokenizer, folder):
    source = tokenizer.settings.model_config
    family = families()[source.get("text_config", source)["model_type"]]
    folder.mkdir()
    ids = write_hf_tokenizer(str(folder), tokenizer, family, 64, has_config=True)
    write_files(folder, {"config.json": source | ids})
    return folder


@pytest.mark.parametrize(
    ("config", "make", "named"),
    [
        (multimodal("qwen3_5", "qwen3_5_text"), unsplit, "Qwen2Tokenizer"),  # As published.
        ({"model_type": "qwen3_5_text"}, unsplit, None),
        ({"model_type": "qwen3_5_text"}, unsplit, "Qwen2Tokenizer"),
        ({"model_type": "qwen3_5_text"}, unsplit, "PreTrainedTokenizerFast"),
        (multimodal("mistral3", "ministral3"), spaced, "LlamaTokenizerFast"),
        (multimodal(), lambda: spaced(prefix=False), "GemmaTokenizer"),
        (multimodal("gemma4", "gemma4_text"), lambda: spaced(prefix=False), "GemmaTokenizer"),
    ],
)
def test_a_source_and_its_export_give_transformers_ids(config, make, named, tmp_path, caplog):
    source = tmp_path / "source"
    save_tokenizer(source, make(), tokenizer_class=named, pad_token="<unk>", mask_token="<unk>")
    write_files(source, {"config.json": config})
    ours = of_model(source)
    expected = [ours.with_bos(ids) for ids in ours.encode_batch(TEXTS)]
    for folder in (source, export(ours, tmp_path / "export")):
        assert transformers.AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids == expected
    assert of_model(tmp_path / "export").encode_batch(TEXTS) == ours.encode_batch(TEXTS)
    assert "Load it with" not in caplog.text


@pytest.mark.parametrize(
    ("outer", "expected"),
    [
        ({}, [END_OF_TURN]),
        ({"eos_token_id": None}, [END_OF_TURN]),
        ({"eos_token_id": [EOS, 7]}, [EOS, 7]),
    ],
)
def test_the_ends_are_the_outer_configs_or_else_the_text_towers(outer, expected, tmp_path):
    config = multimodal(eos_token_id=END_OF_TURN) | outer
    save_tokenizer(tmp_path, byte_level())
    write_files(tmp_path, {"config.json": config})
    ours, theirs = of_model(tmp_path), transformers.GenerationConfig.from_model_config(config)
    assert list(ours.eos_ids) == expected and ours.settings.model_config == config
    written = transformers.GenerationConfig.from_pretrained(export(ours, tmp_path / "export"))
    assert written.eos_token_id == theirs.eos_token_id


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_a_processors_template_is_used_if_the_tokenizer_has_none(file, tmp_path):
    write_files(tmp_path, {"config.json": multimodal(), file: {"chat_template": TEMPLATE}})
    assert load_tokenizer(save_tokenizer(tmp_path, byte_level())).chat_template == TEMPLATE
    save_tokenizer(tmp_path, byte_level(), chat_template=CHATML)
    assert load_tokenizer(str(tmp_path)).chat_template == CHATML


@pytest.mark.parametrize("template", [TEMPLATE, "Hello. " + TEMPLATE])
def test_an_export_gives_its_processor_the_template_of_training(template, tmp_path):
    parser = {"fields": {"content": {"close": "</s>"}}}
    save_tokenizer(tmp_path, byte_level(), chat_template=TEMPLATE, response_template=parser)
    write_files(tmp_path, {"config.json": multimodal(eos_token_id=EOS)})
    folder = export(with_chat_template(of_model(tmp_path), template), tmp_path / "export")
    found, _ = transformers.ProcessorMixin.get_processor_dict(folder)
    assert found["chat_template"] == template
    options = json.loads((folder / "tokenizer_config.json").read_text())
    assert options.get("response_template") == (parser if template == TEMPLATE else None)
