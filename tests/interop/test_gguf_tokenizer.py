"""Tokenizers in GGUF files, held to llama.cpp's own splitting."""

import itertools
import json

import gguf
import pytest
import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN35

from gptmesh.interop.gguf_tokenizer import _PRE_TOKENIZERS
from tests.interop import llama_cpp
from tests.interop.gguf_files import exported, saved
from tests.interop.tiny_models import open_pretrained, refusal

TEXT = "It's 12345 o'clock, THEY'LL say:\n\n  naïve   日本語 a/b (camelCase)!\n "
MARKS = "नमस्ते"  # Its vowels are combining marks, which Qwen3.5 keeps in a word and Qwen2 does not.
# As Phi-4-mini's and LFM2.5's tokenizer.json spell them.
GPT_4O = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LFM = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]|\s+(?!\S)|\s"
)
PHI3_CHAT = "<s>{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}"


def byte_level(splits, ignore_merges=False):
    """Its merges were learned with no splitting, so that any other split shows in the ids."""
    steps = {
        "GPT-2's words": pre_tokenizers.ByteLevel(add_prefix_space=False),
        "bytes": pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        "digits": pre_tokenizers.Digits(individual_digits=True),
    }
    inner = tokenizers.Tokenizer(models.BPE(ignore_merges=ignore_merges))
    inner.pre_tokenizer, inner.decoder = steps["bytes"], decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=360, initial_alphabet=alphabet, special_tokens=["<s>", "</s>", "<eot>"]
    )
    inner.train_from_iterator([TEXT, MARKS, "2345 's 'LL lC"], trainer)
    inner.pre_tokenizer = pre_tokenizers.Sequence(
        [steps.get(x) or pre_tokenizers.Split(Regex(x), "isolated") for x in splits]
    )
    return inner


def sentencepiece(prefix, all_merges=True):
    words = TEXT.replace("\n", "").replace("日", "").replace(" ", "▁")
    pieces = dict.fromkeys(words[i : i + n] for n in (1, 3, 2) for i in range(len(words)))
    tokens = ["<s>", "</s>", "<eot>", "<unk>", *(f"<0x{x:02X}>" for x in range(256)), *pieces]
    merges = [(x[:cut], x[cut:]) for x in pieces for cut in range(1, len(x))]
    vocab = dict(zip(tokens, itertools.count()))
    model = models.BPE(vocab, merges[not all_merges :], unk_token="<unk>", byte_fallback=True)
    inner = tokenizers.Tokenizer(model)
    inner.add_special_tokens(tokens[:4])
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    if prefix == "first":
        inner.pre_tokenizer = pre_tokenizers.Metaspace("▁", "first", split=False)
    else:
        before = [normalizers.Prepend("▁")] * (prefix == "prepend")
        inner.normalizer = normalizers.Sequence([*before, normalizers.Replace(" ", "▁")])
    return inner


def with_tokenizer(folder, tokenizer):
    saved(folder, tokenizer=tokenizer, vocab_size=460, bos_token_id=0, eos_token_id=[1, 2])


@pytest.mark.parametrize("kind", [*_PRE_TOKENIZERS.values(), "first", "prepend", "never"])
def test_llama_cpp_splits_text_into_the_same_ids(kind, tmp_path):
    steps = {name: steps for steps, name in _PRE_TOKENIZERS.items()}.get(kind)
    with_tokenizer(tmp_path, byte_level(*steps) if steps else sentencepiece(kind))
    ours = open_pretrained(str(tmp_path / "source")).tokenizer
    text = TEXT + MARKS * kind.startswith("qwen")
    assert llama_cpp.token_ids(exported(tmp_path), text) == ours.with_bos(ours.encode(text))


def test_the_template_and_all_end_tokens_go_along_and_a_chat_has_the_same_ids(tmp_path):
    with_tokenizer(tmp_path, inner := sentencepiece("first"))
    template = "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    options = {"chat_template": template, "bos_token": "<s>", "eos_token": "<eot>"}
    (tmp_path / "source/tokenizer_config.json").write_text(json.dumps(options))
    file = exported(tmp_path)
    fields = {name: field.contents() for name, field in gguf.GGUFReader(file).fields.items()}
    assert fields["tokenizer.chat_template"] == template
    assert [fields[f"tokenizer.ggml.{x}_token_id"] for x in ("bos", "eos", "eot")] == [0, 2, 2]
    expected = inner.encode("<s>say<eot>clock", add_special_tokens=False).ids
    assert llama_cpp.token_ids(file, "say<eot>clock") == expected


@pytest.mark.parametrize(
    "make", [lambda: byte_level((r"\w+", "bytes")), lambda: sentencepiece("never", False)]
)
def test_a_tokenizer_that_llama_cpp_would_split_differently_is_refused(make, tmp_path):
    with_tokenizer(tmp_path, make())
    assert "would split text differently" in refusal(exported, tmp_path)


@pytest.mark.parametrize(
    ("pattern", "way"),
    [(GPT_4O, ("removed", True)), (LFM, ("isolated",)), (QWEN35, ("isolated",))],
    ids=["phi-4-mini", "lfm2.5", "qwen3.5"],
)
def test_a_pattern_is_known_as_its_releases_spell_it(pattern, way, tmp_path):
    inner = byte_level(["bytes"])
    split = pre_tokenizers.Split(Regex(pattern), *way)
    inner.pre_tokenizer = pre_tokenizers.Sequence([split, inner.pre_tokenizer[0]])
    with_tokenizer(tmp_path, inner)
    assert llama_cpp.token_ids(exported(tmp_path), TEXT) == inner.encode(TEXT).ids


def with_stripping_tokens(folder, tokens, template):
    inner = sentencepiece("prepend")
    inner.add_special_tokens(["<|endoftext|>"])
    inner.add_special_tokens([AddedToken(x, rstrip=True, normalized=False) for x in tokens])
    with_tokenizer(folder, inner)
    (folder / "source/tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return inner


def test_phi3s_tokens_take_in_the_whitespace_after_them_in_llama_cpp_too(tmp_path):
    tokens = "</s>", "<eot>", "<|user|>", "<|assistant|>", "<|end|>"
    inner = with_stripping_tokens(tmp_path, tokens, PHI3_CHAT)
    text = "<|user|>\nsay<|end|>\n <|assistant|>\nclock<|endoftext|>\nsay"
    assert llama_cpp.token_ids(exported(tmp_path), text) == inner.encode(text).ids


def test_other_such_tokens_are_noted_or_if_every_chat_would_differ_refused(tmp_path, caplog):
    tokens = "<|user|>", "<|assistant|>", "<|end|>"
    with_stripping_tokens(tmp_path, tokens, PHI3_CHAT)
    assert 'its chats have beside "<|assistant|>"' in refusal(exported, tmp_path)
    with_stripping_tokens(tmp_path, tokens, PHI3_CHAT.replace("\n", ""))
    exported(tmp_path)
    assert "keeps whitespace beside tokens" in caplog.text
