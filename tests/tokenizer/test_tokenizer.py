import json
import os
import subprocess
import sys
from types import SimpleNamespace

import huggingface_hub
import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from gptmesh.data import train_tokenizer
from gptmesh.errors import InputError
from gptmesh.tokenizer import Tokenizer, load_tokenizer
from gptmesh.tokenizer.builders import chars_tokenizer

TEXT = "naïve  日本語 🙂\n\x00\t<|endoftext|> the king's"


@pytest.fixture(params=["bytes", "chars", "bpe"])
def tokenizer(request, write, prose):
    if request.param == "bpe":
        return train_tokenizer(write("text.txt", prose[:5000]), 290)
    return chars_tokenizer([TEXT]) if request.param == "chars" else load_tokenizer("bytes")


def sentencepiece_style():
    pieces = ["<unk>", "</s>", "▁", "▁é", "a", "<", "/", "s", ">", "<0xC3>", "<0xBC>"]
    inner = tokenizers.Tokenizer(models.Unigram([(p, -1.0) for p in pieces], 0, True))
    inner.pre_tokenizer = pre_tokenizers.Metaspace()
    inner.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    inner.add_special_tokens(["<unk>", "</s>"])
    return Tokenizer(inner)


def test_byte_ids_are_the_bytes():
    tokenizer = load_tokenizer("bytes")
    text = "".join(map(chr, range(0x900))) + "🙂"
    assert tokenizer.encode(text) == list(text.encode())
    assert tokenizer.encode_to_arrays([text])[0].tolist() == list(text.encode())
    assert (tokenizer.n_vocab, tokenizer.eos_id) == (257, 256)


def test_text_comes_back_unchanged_and_never_ends_itself(tokenizer):
    for candidate in (tokenizer, Tokenizer.from_json(tokenizer.to_json(), tokenizer.eos_id)):
        ids = candidate.encode(TEXT)
        assert candidate.decode(ids) == TEXT
        assert tokenizer.eos_id not in ids


def test_a_marker_inside_the_models_own_vocabulary_stays_text():
    tokenizer = sentencepiece_style()
    assert tokenizer.eos_id == 1
    assert tokenizer.decode(ids := tokenizer.encode("a</s>a")) == "a</s>a"
    assert 1 not in ids


VOCAB = {token: i for i, token in enumerate(["?", "</s>", "<s>", *"</s>", "</", "s>"])}
MODELS = {
    "unigram": lambda: models.Unigram([(token, -1.0) for token in VOCAB], 0),
    "merges": lambda: models.BPE(VOCAB, [("<", "/"), ("s", ">"), ("</", "s>"), ("<", "s>")]),
    "whole words first": lambda: models.BPE(VOCAB, [], ignore_merges=True),
    "word pieces": lambda: models.WordPiece(VOCAB, unk_token="?", continuing_subword_prefix=""),
    "words": lambda: models.WordLevel(VOCAB, unk_token="?"),
}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("declared", [["<s>", "</s>"], ["<s>"]])
def test_no_kind_of_model_makes_a_special_token_of_text(model, declared):
    inner = tokenizers.Tokenizer(MODELS[model]())
    inner.normalizer = normalizers.Lowercase()
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    inner.add_special_tokens(declared)
    inner.add_tokens(["extra"])
    assert inner.encode("</S> <S>").ids == [1, 2]
    tokenizer = Tokenizer.from_json(inner.to_str())
    ids = tokenizer.encode("</s> </S> <s> extra")
    assert not {1, 2} & set(ids)
    assert ids[-1] == len(VOCAB)
    text = "???extra" if model == "words" else "</s></s><s>extra"
    assert tokenizer.decode(ids).replace(" ", "") == text
    assert tokenizer.decode([1]) == "</s>"


def test_an_ordinary_token_that_serves_as_end_of_text_is_still_encoded():
    assert load_tokenizer("bytes", eos_id=10).encode("a\n") == [97, 10]


def test_a_vocabulary_with_gaps_prints_nothing(capfd):
    model = {"type": "BPE", "vocab": {"a": 0, "b": 5}, "merges": []}
    assert Tokenizer.from_json(json.dumps({"model": model}), 5).n_vocab == 6
    assert capfd.readouterr().out == ""


def test_byte_lengths_add_up_to_the_texts_bytes(tokenizer):
    assert tokenizer.byte_lengths[tokenizer.encode(TEXT)].sum() == len(TEXT.encode())
    assert tokenizer.byte_lengths[tokenizer.eos_id] == 0


def test_byte_lengths_count_spaces_and_fallback_bytes():
    assert sentencepiece_style().byte_lengths.tolist() == [0, 0, 1, 3, 1, 1, 1, 1, 1, 1, 1]


def test_a_stream_gives_whole_characters_as_soon_as_they_are_complete(tokenizer):
    stream, ids, given = tokenizer.stream(), tokenizer.encode(TEXT), ""
    for count, token in enumerate(ids, 1):
        given += stream.push(token)
        assert TEXT.startswith(given)
        if "\ufffd" not in (so_far := tokenizer.decode(ids[:count])):
            assert given == so_far
    assert stream.flush() == ""


def test_a_stream_keeps_spaces_between_words():
    stream = sentencepiece_style().stream()
    assert [stream.push(token) for token in (3, 5000, 3, 9, 10, 3)] == [
        "é",
        "",
        " é",
        "",
        "ü",
        " é",
    ]


def test_flush_gives_up_an_unfinished_character():
    stream = load_tokenizer("bytes").stream()
    assert [stream.push(97), stream.push(0xC3), stream.flush()] == ["a", "", "\ufffd"]


def test_ids_past_the_vocabulary_decode_to_nothing():
    assert load_tokenizer("bytes").decode([104, 300, 1 << 40, 105]) == "hi"


@pytest.mark.parametrize(("text", "named"), [("abz", "'z'"), ("a\udc80", "U.DC80")])
def test_a_missing_character_is_refused_not_dropped(text, named):
    reloaded = Tokenizer.from_json(chars_tokenizer(["ab"]).to_json())
    with pytest.raises(InputError, match=named):
        reloaded.encode(text)


def test_stored_truncation_and_padding_do_not_touch_the_text():
    inner = tokenizers.Tokenizer.from_str(load_tokenizer("bytes").to_json())
    inner.enable_truncation(2)
    inner.enable_padding(length=9)
    assert Tokenizer.from_json(inner.to_str()).encode("abcd") == list(b"abcd")


@pytest.mark.slow
def test_transformers_reads_the_json(tokenizer, write, tmp_path):
    import transformers

    write("hf/tokenizer.json", tokenizer.to_json())
    write("hf/tokenizer_config.json", '{"tokenizer_class": "PreTrainedTokenizerFast"}')
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    text = TEXT.replace("<|endoftext|>", "")
    assert theirs.encode(text) == tokenizer.encode(text)
    assert theirs.decode(theirs.encode(text)) == text


def test_vocab_and_merges_files_give_the_same_tokenizer(write, prose, tmp_path):
    trained = train_tokenizer(write("text.txt", prose[:5000]), 290)
    (tmp_path / "old").mkdir()
    tokenizers.Tokenizer.from_str(trained.to_json()).model.save(str(tmp_path / "old"))
    loaded = load_tokenizer(str(tmp_path / "old"))
    assert trained.n_vocab == 290
    assert loaded.fingerprint == trained.fingerprint
    assert loaded.encode(TEXT) == trained.encode(TEXT)


def test_a_models_declared_end_of_text_wins_over_the_usual_one(write, tmp_path):
    inner = tokenizers.Tokenizer.from_str(load_tokenizer("bytes").to_json())
    inner.add_tokens(["<|stop|>"])
    write("model/tokenizer.json", inner.to_str())
    write("model/tokenizer_config.json", json.dumps({"eos_token": {"content": "<|stop|>"}}))
    tokenizer = load_tokenizer(str(tmp_path / "model"))
    assert tokenizer.eos_id == 257
    assert tokenizer.encode("<|stop|>") == list(b"<|stop|>")


def test_a_bad_tokenizer_is_named(write, tmp_path):
    good = load_tokenizer("bytes").to_json()
    for spec, eos_id, cause in [
        (write("cut.json", good[:200]), None, "not a valid tokenizer"),
        (write("no_end.json", good.replace("<|endoftext|>", "<x>")), None, "no end-of-text"),
        (write("good.json", good), 257, '"eos_id" is 257'),
        (str(tmp_path / "absent.json"), None, "no such tokenizer"),
        (str(tmp_path), None, "has no tokenizer.json"),
    ]:
        with pytest.raises(InputError, match=cause) as error:
            load_tokenizer(spec, eos_id)
        assert str(error.value).count(spec) == 1


def test_a_mirror_that_lacks_one_file_is_asked_for_the_others(write, monkeypatch):
    files = {"vocab.json": '{"a": 0, "aa": 1, "<|endoftext|>": 2}', "merges.txt": "a a"}

    def download(model, name, **options):
        if name in files:
            return write(name, files[name])
        cause = OSError()
        cause.response = SimpleNamespace(status_code=404)
        raise huggingface_hub.errors.LocalEntryNotFoundError(name) from cause

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert load_tokenizer("mock/model").encode("aaa") == [1, 0]


def test_no_network_is_one_clear_error(tmp_path):
    code = "from gptmesh.tokenizer import load_tokenizer; load_tokenizer('gpt2')"
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | offline, capture_output=True, text=True
    )
    assert "InputError: gpt2: is not a local folder" in result.stderr.splitlines()[-1]


@pytest.mark.slow
def test_gpt2_loads_by_name():
    tokenizer = load_tokenizer("gpt2")
    assert (tokenizer.n_vocab, tokenizer.eos_id) == (50257, 50256)
    assert tokenizer.encode("Hello world") == [15496, 995]
    assert tokenizer.byte_lengths[tokenizer.encode(TEXT)].sum() == len(TEXT.encode())


def test_a_pair_is_one_text_and_a_straddling_token_is_the_completions():
    pairs = [("a", "a"), ("a ", "é"), ("", "a"), ("aü", "üa"), ("a", "")]
    assert sentencepiece_style().encode_pairs(pairs) == [
        ([2, 4, 4], 2),
        ([2, 4, 3], 2),
        ([2, 4], 0),
        ([2, 4, 9, 10, 9, 10, 4], 4),
        ([2, 4], 2),
    ]


def test_the_bos_token_is_the_post_processors_and_encoding_leaves_it_out():
    inner = tokenizers.Tokenizer.from_str(load_tokenizer("bytes").to_json())
    inner.add_special_tokens(["<s>"])
    assert Tokenizer.from_json(inner.to_str()).bos_id is None
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 257)]
    )
    tokenizer = Tokenizer.from_json(inner.to_str())
    assert (tokenizer.bos_id, tokenizer.encode("a")) == (257, [97])
