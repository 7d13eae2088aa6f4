"""A Hugging Face folder's tokenizer, against transformers' reading of the same folder."""

import json

import pytest
import tokenizers
import transformers

from gptmesh.errors import InputError
from gptmesh.tokenizer import load_tokenizer
from tests.tokenizer.hf_folders import (
    BOS,
    END_OF_TURN,
    EOS,
    NAMES,
    byte_level,
    random_texts,
    save_tokenizer,
    spaced,
    write_files,
)

TEXTS = ["", " ", *random_texts(100)]


def with_bos():
    return byte_level("<s> $A")


def with_stored_options():
    inner = with_bos()
    inner.enable_truncation(3)
    inner.enable_padding(length=40, pad_id=0, pad_token="<unk>")
    return inner


def gemma():
    return spaced(prefix=False)


# The model type, the tokenizer, its class, and other settings.
FOLDERS = {
    "gpt2": ("gpt2", byte_level, None, {}),
    "prefix space": ("gpt2", byte_level, "GPT2Tokenizer", {"add_prefix_space": True}),
    "pythia": ("gpt_neox", byte_level, "GPTNeoXTokenizer", {"add_prefix_space": False}),
    "qwen2.5": ("qwen2", byte_level, "LlamaTokenizerFast", {}),
    "qwen3": ("qwen3", byte_level, "Qwen2Tokenizer", {"bos_token": None, "add_bos_token": False}),
    "olmo2": ("olmo2", byte_level, "GPT2Tokenizer", {"add_prefix_space": True}),
    "olmo3": ("olmo3", byte_level, "GPT2Tokenizer", {"add_prefix_space": True}),
    "granite": ("granite", byte_level, "GPT2Tokenizer", {"add_prefix_space": True}),
    "ministral3": ("ministral3", spaced, "LlamaTokenizerFast", {"legacy": False}),
    "lfm2": ("lfm2", with_bos, "PreTrainedTokenizerFast", {}),
    "lfm3": ("lfm3", byte_level, "TokenizersBackend", {}),
    "phi4": ("phi3", byte_level, "GPT2Tokenizer", {"add_prefix_space": True}),
    "gemma2": ("gemma2", gemma, None, {"pad_token": "<unk>", "mask_token": "<unk>"}),
    "smollm3": ("smollm3", byte_level, "PreTrainedTokenizerFast", {"bos_token": None}),
    "llama3": ("llama", with_bos, "PreTrainedTokenizerFast", {}),
    "byte-level llama": ("llama", with_bos, "LlamaTokenizerFast", {}),
    "stored options": ("llama", with_stored_options, "PreTrainedTokenizerFast", {}),
    "llama2": ("llama", spaced, "LlamaTokenizer", {"legacy": False}),
    "legacy": ("llama", spaced, "LlamaTokenizer", {"legacy": True}),
    "no prefix space": ("llama", spaced, "LlamaTokenizer", {"add_prefix_space": False}),
    "stale flags": (
        "llama",
        spaced,
        "LlamaTokenizer",
        {"add_bos_token": False, "add_eos_token": True},
    ),
    "mistral": ("mistral", spaced, "LlamaTokenizer", {"legacy": False}),
    "phi3": ("phi3", spaced, "LlamaTokenizer", {"legacy": False}),
    "gemma3": (
        "gemma3_text",
        gemma,
        "GemmaTokenizer",
        {"pad_token": "<unk>", "mask_token": "<unk>"},
    ),
}


def assert_same_as_transformers(folder):
    theirs, ours = transformers.AutoTokenizer.from_pretrained(folder), load_tokenizer(str(folder))
    ours.save(str(folder / "stored.json"))
    for tokenizer in (ours, load_tokenizer(str(folder / "stored.json"))):
        bos = [] if tokenizer.bos_id is None else [tokenizer.bos_id]
        for text, ids in zip(TEXTS, tokenizer.encode_batch(TEXTS), strict=True):
            assert bos + ids == theirs(text).input_ids, text
            assert tokenizer.decode(ids) == theirs.decode(ids), text
        assert tokenizer.eos_id == theirs.eos_token_id
    return ours


@pytest.mark.parametrize("name", FOLDERS)
def test_ids_and_text_are_transformers(name, tmp_path):
    model_type, make, tokenizer_class, settings = FOLDERS[name]
    inner = make()
    # A token that only this file has.
    added = {i: {"content": t.content, "special": True, "normalized": False}
             for i, t in inner.get_added_tokens_decoder().items()}  # fmt: skip
    added[inner.get_vocab_size()] = {"content": "[extra]", "lstrip": True, "special": False}
    settings = settings | {"tokenizer_class": tokenizer_class, "added_tokens_decoder": added}
    save_tokenizer(tmp_path, inner, **settings)
    write_files(tmp_path, {"config.json": {"model_type": model_type, "bos_token_id": BOS}})
    assert_same_as_transformers(tmp_path)


@pytest.mark.parametrize("tokenizer_class", ["GPT2Tokenizer", "Qwen2Tokenizer"])
@pytest.mark.parametrize("flags", [{}, {"add_bos_token": True, "add_prefix_space": True}])
def test_a_folder_without_tokenizer_json_gives_transformers_ids(tokenizer_class, flags, tmp_path):
    inner = byte_level()
    inner.model.save(str(tmp_path))
    files = {
        "tokenizer_config.json": {"tokenizer_class": tokenizer_class} | flags,
        "special_tokens_map.json": NAMES | {"eos_token": {"content": "<end_of_turn>"}},
        "added_tokens.json": {"[extra]": inner.get_vocab_size()},
    }
    write_files(tmp_path, files)
    assert assert_same_as_transformers(tmp_path).bos_id == (BOS if flags else None)


def test_bpe_dropout_and_an_appended_eos_token_do_not_touch_the_text(tmp_path):
    inner = byte_level("<s> $A </s>")
    expected = [encoding.ids[1:-1] for encoding in inner.encode_batch(TEXTS)]
    inner.model.dropout = 0.5
    tokenizer = load_tokenizer(save_tokenizer(tmp_path, inner))
    assert (tokenizer.bos_id, tokenizer.encode_batch(TEXTS)) == (BOS, expected)


def test_a_prefix_of_several_tokens_is_not_dropped_silently(tmp_path, caplog):
    assert load_tokenizer(save_tokenizer(tmp_path, byte_level("</s> <s> $A"))).bos_id is None
    assert "2 tokens before each text" in caplog.text


def test_the_split_that_tokenizer_json_has_is_kept_under_gpt2s_class(tmp_path):
    """SmolLM2 was trained with such a split, which transformers 5 drops."""
    inner = byte_level()
    steps = [tokenizers.pre_tokenizers.Digits(True), inner.pre_tokenizer]
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(steps)
    tokenizer = load_tokenizer(save_tokenizer(tmp_path, inner, tokenizer_class="GPT2Tokenizer"))
    assert tokenizer.encode_batch(TEXTS) == [inner.encode(text).ids for text in TEXTS]


def test_the_models_eos_ids_count_unless_they_are_another_vocabularys_defaults(tmp_path):
    folder = save_tokenizer(tmp_path, byte_level(), eos_token="<end_of_turn>")
    write_files(tmp_path, {"config.json": {"eos_token_id": [EOS, END_OF_TURN]}})
    assert load_tokenizer(folder).eos_ids == (EOS, END_OF_TURN)
    assert load_tokenizer(folder, eos_id=50).eos_ids == (50,)
    write_files(tmp_path, {"config.json": {"eos_token_id": [50256, 50]}})
    assert load_tokenizer(folder).eos_ids == (END_OF_TURN,)


@pytest.mark.parametrize("make", [byte_level, spaced, gemma])
def test_a_pair_has_the_whole_texts_ids_and_no_target_is_lost_to_the_prompt(make, tmp_path):
    tokenizer = load_tokenizer(save_tokenizer(tmp_path, make()))
    pairs = [(text[:cut], text[cut:]) for text in TEXTS[:30] for cut in range(len(text))]
    for (prompt, rest), (ids, count) in zip(pairs, tokenizer.encode_pairs(pairs), strict=True):
        assert ids == tokenizer.encode(prompt + rest)
        assert count < len(ids) and prompt.startswith(tokenizer.decode(ids[:count]))
        one_more = tokenizer.decode(ids[: count + 1])
        assert not (prompt and prompt.startswith(one_more))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer_config.json", "{"),
        ("tokenizer_config.json", []),
        ("tokenizer_config.json", {"added_tokens_decoder": {"x": {}}}),
        ("tokenizer_config.json", {"eos_token": 5}),
        ("special_tokens_map.json", {"pad_token": {}}),
        ("added_tokens.json", {"a": "b"}),
        ("generation_config.json", {"eos_token_id": "2"}),
        ("tokenizer.settings.json", {"format_version": 1, "bos_id": 10**6}),
        ("tokenizer.settings.json", {"format_version": 1, "eos_ids": 3}),
        ("tokenizer.settings.json", {"format_version": 2}),
    ],
)
def test_a_damaged_settings_file_is_named(name, content, tmp_path):
    folder = save_tokenizer(tmp_path, byte_level())
    write_files(tmp_path, {name: content})
    with pytest.raises(InputError, match=name):
        load_tokenizer(folder)


def test_saving_leaves_no_settings_of_an_earlier_tokenizer(tmp_path):
    path = str(tmp_path / "saved.json")
    load_tokenizer(save_tokenizer(tmp_path / "hf", spaced())).save(path)
    assert json.loads((tmp_path / "saved.settings.json").read_text())["bos_id"] == BOS
    load_tokenizer("bytes").save(path)
    assert load_tokenizer(path).bos_id is None
