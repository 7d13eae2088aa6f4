"""GGUF files of small random models, run by llama.cpp and held to transformers."""

import itertools
import json

import gguf
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

import gptmesh
from gptmesh.interop.gguf_tokenizer import _PRE_TOKENIZERS
from tests.families.checks import their_model
from tests.interop import llama_cpp
from tests.interop.tiny_models import (
    edit_json,
    open_pretrained,
    refusal,
    save_their_model,
    their_logits,
)

PROMPT = "Once upon a time, in 1859"
TEXT = "It's 12345 o'clock, THEY'LL say:\n\n  naïve   日本語 a/b (camelCase)!\n "
ORIGINAL = {"rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = ORIGINAL | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = ORIGINAL | {"rope_type": "yarn"}
LINEAR = {"rope_type": "linear", "rope_theta": 200.0, "factor": 4.0}
GEMMA = {
    "num_hidden_layers": 3,
    "sliding_window": 5,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
        "full_attention": LINEAR,
    },
    "query_pre_attn_scalar": 7,
    "final_logit_softcapping": 2.0,
}
SHAPE = {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}


def saved(folder, family="llama", tokenizer=None, **settings):
    model = their_model(family, **SHAPE | {"max_position_embeddings": 128} | settings)
    save_their_model(model, folder / "source")
    if tokenizer:
        tokenizer.save(str(folder / "source/tokenizer.json"))
    return model


def exported(folder, dtype="float32"):
    gptmesh.export_model(folder / "source", folder / f"{dtype}.gguf", "gguf", dtype=dtype)
    return folder / f"{dtype}.gguf"


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
        ("llama", {"rope_parameters": LINEAR, "attention_bias": True, "mlp_bias": True}),
        ("mistral", {"sliding_window": 40}),
        ("qwen2", {"head_dim": 8}),
        ("qwen2", {"head_dim": ..., "rope_parameters": YARN, "tie_word_embeddings": True}),
        ("qwen3", {"rope_parameters": YARN}),
        ("gemma3_text", GEMMA),
    ],
)
def test_llama_cpp_gives_transformers_logits_and_greedy_tokens(family, settings, tmp_path):
    theirs = saved(tmp_path, family, **settings)
    # Only letters can win, so that llama.cpp's text shows its tokens.
    head = theirs.get_output_embeddings().weight.data
    head[:97] *= 0.05
    head[123:] *= 0.05
    theirs.save_pretrained(tmp_path / "source")
    file, ids = exported(tmp_path), list(PROMPT.encode())
    their_ids, logits = llama_cpp.last_logits(file, PROMPT)
    assert their_ids.tolist() == ids
    tolerance = 3e-3 if family == "gemma3_text" else 1e-4  # Its GELU is a table of float16.
    np.testing.assert_allclose(logits, their_logits(theirs, np.array([ids]))[0, -1], atol=tolerance)
    greedy = theirs.generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False)[0, len(ids) :]
    assert llama_cpp.greedy_text(file, PROMPT, 6, "-no-cnv") == bytes(greedy.tolist()).decode()


@pytest.mark.parametrize(
    ("dtype", "kind", "error"),
    [("float16", "F16", 0.01), ("bfloat16", "BF16", 0.06), ("q8_0", "Q8_0", 0.1)],
)
def test_a_narrow_file_has_that_type_and_nearly_the_same_logits(dtype, kind, error, tmp_path):
    theirs, file = saved(tmp_path), exported(tmp_path, dtype)
    kinds = {x.name: x.tensor_type.name for x in gguf.GGUFReader(file).tensors}
    assert (kinds["blk.0.attn_q.weight"], kinds["output_norm.weight"]) == (kind, "F32")
    ids, logits = llama_cpp.last_logits(file, PROMPT)
    np.testing.assert_allclose(logits, their_logits(theirs, ids[None])[0, -1], atol=error)


def test_q4_0_holds_closer_weights_than_llama_cpps_rounding_and_it_reads_them(tmp_path):
    theirs, file = saved(tmp_path), exported(tmp_path, "q4_0")
    stored = {x.name: x for x in gguf.GGUFReader(file).tensors}
    kinds = [
        stored[f"{x}.weight"].tensor_type.name for x in ("token_embd", "output", "blk.0.ffn_up")
    ]
    assert kinds == ["Q8_0", "Q8_0", "Q4_0"]
    kind, exact = gguf.GGMLQuantizationType.Q4_0, theirs.model.layers[0].mlp.up_proj.weight.data
    ours, plain = (
        np.square(gguf.dequantize(x, kind) - exact.numpy()).sum()
        for x in (stored["blk.0.ffn_up.weight"].data, gguf.quantize(exact.numpy(), kind))
    )
    assert ours < 0.95 * plain
    unpacked = {"quantization_config": transformers.GgufConfig(dequantize=True)}
    read = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, gguf_file=file.name, **unpacked
    )
    theirs.load_state_dict(read.state_dict())
    ids, logits = llama_cpp.last_logits(file, PROMPT)
    np.testing.assert_allclose(logits, their_logits(theirs, ids[None])[0, -1], atol=0.1)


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
        vocab_size=330, initial_alphabet=alphabet, special_tokens=["<s>", "</s>", "<eot>"]
    )
    inner.train_from_iterator([TEXT, "2345 's 'LL lC"], trainer)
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
    saved(folder, tokenizer=tokenizer, vocab_size=420, bos_token_id=0, eos_token_id=[1, 2])


@pytest.mark.parametrize("kind", [*_PRE_TOKENIZERS.values(), "first", "prepend", "never"])
def test_llama_cpp_splits_text_into_the_same_ids(kind, tmp_path):
    steps = {name: steps for steps, name in _PRE_TOKENIZERS.items()}.get(kind)
    with_tokenizer(tmp_path, byte_level(*steps) if steps else sentencepiece(kind))
    ours = open_pretrained(str(tmp_path / "source")).tokenizer
    assert llama_cpp.token_ids(exported(tmp_path), TEXT) == ours.with_bos(ours.encode(TEXT))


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
    ("family", "settings", "named"),
    [
        ("olmo2", {}, "olmo2 model"),
        ("llama", {"hidden_act": "relu"}, '"activation_function"'),
        ("qwen3", {"attention_bias": True}, '"no_bias"'),
        ("qwen3", {"rope_parameters": LLAMA3}, '"rotary_scaling"'),
        ("qwen3", {"rope_parameters": YARN | {"beta_fast": 8.0}}, '"rotary_scaling"'),
        (
            "gemma3_text",
            {"layer_types": ["full_attention", "sliding_attention"]},
            '"attention_types"',
        ),
    ],
)
def test_what_llama_cpp_would_compute_differently_is_refused(family, settings, named, tmp_path):
    saved(tmp_path, family, **settings)
    assert named in refusal(exported, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_a_window_that_llama_cpp_ignores_bounds_the_context(tmp_path, cli):
    saved(tmp_path, "mistral")
    edit_json(tmp_path / "source/config.json", sliding_window=9)
    file = tmp_path / "model.gguf"
    status, _, errors = cli("export", tmp_path / "source", "--format", "gguf", "--output", file)
    assert status == 0 and "context is 9 tokens, not 128" in errors
    assert gguf.GGUFReader(file).fields["llama.context_length"].contents() == 9


def test_a_file_is_whole_or_absent_and_never_overwritten(tmp_path):
    theirs = saved(tmp_path)
    theirs.lm_head.weight.data[5, 5] = 1e5
    theirs.save_pretrained(tmp_path / "source")
    (tmp_path / ".gptmesh-unfinished-0123abcd-float16.gguf").write_text("left by a kill")
    assert "too large for float16" in refusal(exported, tmp_path, "float16")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
    content = exported(tmp_path).read_bytes()
    assert "already exists" in refusal(exported, tmp_path)
    assert (tmp_path / "float32.gguf").read_bytes() == content
