"""Each family's small random model, run by llama.cpp and held to transformers."""

import re
import shutil

import gguf
import numpy as np
import pytest
import tokenizers
import torch
import transformers

from gptmesh.families import built_in_families
from gptmesh.tokenizer import load_tokenizer
from tests.families import designs
from tests.interop import llama_cpp
from tests.interop.gguf_files import PROMPT, exported, saved
from tests.interop.tiny_models import edit_json, refusal, save_their_model, their_logits
from tests.sizes import sized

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
WHOLE_HEADS = {"head_dim": ...}
GPT = WHOLE_HEADS | {"num_key_value_heads": ...}
GPT2 = GPT | {"intermediate_size": ...}
NEO = GPT | {"attention_types": [[["global", "local"], 1]], "window_size": 40}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LOCAL, GLOBAL, DELTA = "sliding_attention", "full_attention", "linear_attention"
GEMMA2 = {"sliding_window": 5, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0}
GEMMA4 = designs.GEMMA4 | {"hidden_size_per_layer_input": 32}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 2.0}
GROWING = {"original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.3}
OLMO3 = WHOLE_HEADS | {
    "num_hidden_layers": 3,
    "layer_types": [LOCAL, GLOBAL, LOCAL],
    "sliding_window": 5,
    "rope_parameters": {
        LOCAL: {"rope_type": "default", "rope_theta": 50.0},
        GLOBAL: YARN | {"attention_factor": 1.4},
    },
}
QWEN3_5 = designs.QWEN3_5 | {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
LFM2 = designs.LFM2 | WHOLE_HEADS
LONG_ROPE = WHOLE_HEADS | {
    "max_position_embeddings": 1024,
    "original_max_position_embeddings": 256,
    "partial_rotary_factor": 0.75,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 50.0,
        "short_factor": [1.0, 1.5, 2.0],
        "long_factor": [2.0, 5.0, 9.0],
    },
}
LFM3_NAMES = {
    **{"embed_tokens": "token_embd", "embedding_norm": "output_norm", "lm_head": "output"},
    **{"operator_norm": "attn_norm", "post_operator_norm": "post_attention_norm"},
    **{"ffn_norm": "ffn_norm", "post_ffn_norm": "post_ffw_norm"},
    **{f"conv.{x}": f"shortconv.{x}" for x in ("in_proj", "conv", "out_proj")},
    **{f"self_attn.{x[0]}_proj": f"attn_{x}" for x in ("q", "k", "v", "output", "gate")},
    **{f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"},
    **{f"feed_forward.w{i}": f"ffn_{x}" for i, x in enumerate(("gate", "down", "up"), 1)},
}
# The first case of a family is also run in the narrow types.
CASES = [
    ("gpt2", GPT2 | {"tie_word_embeddings": True}),
    ("gpt2", GPT2 | {"scale_attn_weights": False}),
    ("gpt_neo", NEO),
    ("gpt_neox", GPT | {"rotary_pct": 0.5}),
    ("gpt_neox", GPT | {"use_parallel_residual": False, "attention_bias": False}),
    ("gpt_neox", GPT | {"tie_word_embeddings": True, "rope_parameters": LINEAR}),
    ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    ("llama", {"rope_parameters": LINEAR, "attention_bias": True, "mlp_bias": True}),
    ("mistral", {"sliding_window": 40}),
    ("mixtral", {"num_local_experts": 4, "intermediate_size": 32}),
    ("olmo2", WHOLE_HEADS | {"tie_word_embeddings": True}),
    ("qwen2", WHOLE_HEADS | {"rope_parameters": YARN, "tie_word_embeddings": True}),
    ("qwen3", {"rope_parameters": YARN | {"attention_factor": 1.5}}),
    ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    ("smollm3", {"num_hidden_layers": 5, "rope_parameters": YARN}),
    ("gemma2", GEMMA2 | {"query_pre_attn_scalar": 7, "tie_word_embeddings": True}),
    ("gemma3_text", GEMMA),
    ("gemma4_text", GEMMA4 | {"tie_word_embeddings": True}),
    ("gemma4_text", GEMMA4 | {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}),
    ("granite", GRANITE | {"attention_multiplier": 0.1, "attention_bias": True, "mlp_bias": True}),
    ("lfm2", LFM2),
    ("ministral3", {"rope_parameters": YARN | GROWING | {"mscale": 2.0, "mscale_all_dim": 1.0}}),
    ("olmo3", OLMO3),
    ("phi3", LONG_ROPE),
    ("qwen3_5_text", QWEN3_5),
]
USUAL = dict(reversed(CASES))
# Families with tensors that must stay wide, or that lie otherwise than in a plain Llama.
UNUSUAL = ["gpt2", "mixtral", "gemma4_text", "lfm2", "qwen3_5_text"]
# The error of each tensor, and that of the logits: llama.cpp rounds a matmul's input too.
NARROW = {
    "float16": (2**-11, 0.01),
    "bfloat16": (2**-8, 0.05),
    "q8_0": (0.01, 0.1),
    "q4_0": (0.1, 0.1),
}


def test_every_family_has_a_case():
    assert {*USUAL, "lfm3"} == {name for name, x in built_in_families().items() if x.gguf}


def with_letters_first(folder, family, settings):
    """Only letters can win, so that llama.cpp's text shows its tokens."""
    theirs = saved(folder, family, **settings)
    head = theirs.get_output_embeddings().weight.data
    head[:97] *= 0.05
    head[123:] *= 0.05
    theirs.save_pretrained(folder / "source")
    return theirs


def check_logits_and_greedy_tokens(theirs, file):
    ids = list(PROMPT.encode())
    their_ids, logits = llama_cpp.last_logits(file, PROMPT)
    assert their_ids.tolist() == ids
    has_gelu = theirs.config.model_type.startswith(("gemma", "gpt"))  # A table of float16 there.
    expected = their_logits(theirs, np.array([ids]))[0, -1]
    np.testing.assert_allclose(logits, expected, atol=3e-3 if has_gelu else 1e-4)
    greedy = theirs.generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False)[0, len(ids) :]
    assert llama_cpp.greedy_text(file, PROMPT, 6, "-no-cnv") == bytes(greedy.tolist()).decode()


def is_near(found, expected, share):
    return np.linalg.norm(found - expected) <= share * np.linalg.norm(expected)


def check_narrow_files(exact):
    """Each holds the float32 file's values, rounded, and runs as a float32 file of its values."""
    for dtype, (of_weights, of_logits) in NARROW.items():
        narrow, widened = exported(exact.parent, dtype), exact.with_name(f"wide-{dtype}.gguf")
        wide = gguf.GGUFReader(shutil.copy(exact, widened), "r+")
        for tensor, own in zip(wide.tensors, gguf.GGUFReader(narrow).tensors, strict=True):
            values = gguf.dequantize(own.data, own.tensor_type)
            assert is_near(values, tensor.data.astype(float), of_weights), own.name
            tensor.data[:] = values
        wide.data.flush()
        found, expected = (llama_cpp.last_logits(file, PROMPT)[1] for file in (narrow, widened))
        assert is_near(found, expected, of_logits), dtype


@pytest.mark.parametrize(("family", "settings"), CASES)
def test_llama_cpp_gives_transformers_logits_and_greedy_tokens(family, settings, tmp_path):
    theirs = with_letters_first(tmp_path, family, settings)
    check_logits_and_greedy_tokens(theirs, exported(tmp_path))


@pytest.mark.parametrize("family", sized(UNUSUAL, release=[x for x in USUAL if x not in UNUSUAL]))
def test_llama_cpp_runs_every_narrow_type(family, tmp_path):
    # Every expert is used, since a rounded input could choose others.
    saved(tmp_path, family, **USUAL[family] | {"num_experts_per_tok": 4})
    check_narrow_files(exported(tmp_path))


def test_lfm3_is_laid_out_as_llama_cpp_reads_it_and_runs_in_a_build_that_has_it(tmp_path):
    """CI's build is older than LFM3, so the names here are those in llama.cpp's lfm3.cpp."""
    theirs = with_letters_first(tmp_path, "lfm3", designs.LFM3)
    reader = gguf.GGUFReader(file := exported(tmp_path))
    metadata = {
        name.removeprefix("lfm3."): field.contents()
        for name, field in reader.fields.items()
        if name.startswith("lfm3.")
    }
    assert metadata == {
        **{"block_count": 3, "context_length": 128, "embedding_length": 32},
        **{"feed_forward_length": theirs.config.intermediate_size, "shortconv.l_cache": 7},
        **{"attention.head_count": 4, "attention.head_count_kv": [0, 2, 2]},
        **{"attention.key_length": 16, "attention.value_length": 16, "attention.sliding_window": 5},
        **{"rope.dimension_count": 16, "rope.freq_base": 1e6, "rope.freq_base_swa": 1e4},
        "attention.sliding_window_pattern": [False, True, False],
        "attention.layer_norm_rms_epsilon": np.float32(1e-5),
    }
    stored = {x.name.removesuffix(".weight"): x.data for x in reader.tensors}
    turned, unturned = np.split(stored.pop("rope_freqs"), 2)
    assert (turned == 1).all() and (unturned > 1e20).all()
    for name, parameter in theirs.named_parameters():
        block, module = re.fullmatch(r"(?:model\.)?(layers\.\d\.|)(.+)\.weight", name).groups()
        values = stored.pop(block.replace("layers", "blk") + LFM3_NAMES[module])
        np.testing.assert_array_equal(values, parameter.data.squeeze().numpy(), strict=True)
    assert not stored
    if llama_cpp.knows_architecture(file):
        check_logits_and_greedy_tokens(theirs, file)
        check_narrow_files(file)


def test_a_long_context_takes_longropes_long_factors(tmp_path, caplog):
    theirs = saved(tmp_path, "phi3", **LONG_ROPE)
    file = exported(tmp_path)
    assert "(-c) of at most 256 tokens" in caplog.text
    assert gguf.GGUFReader(file).fields["phi3.context_length"].contents() == 1024
    ids, logits = llama_cpp.last_logits(file, PROMPT * 12, context=512)
    np.testing.assert_allclose(logits, their_logits(theirs, ids[None])[0, -1], atol=1e-4)


def test_short_factors_that_llama_cpp_would_never_take_are_refused(tmp_path):
    saved(tmp_path, "phi3", **LONG_ROPE | {"original_max_position_embeddings": 64})
    assert '"rotary_scaling" is' in refusal(exported, tmp_path)


def test_a_multimodal_model_gives_the_file_of_its_text_model(tmp_path):
    text = saved(tmp_path / "text", "qwen3_5_text", **QWEN3_5)
    vision = {"depth": 1, "hidden_size": 8, "num_heads": 2, "intermediate_size": 8}
    config = transformers.Qwen3_5Config(
        text_config=text.config.to_dict(), vision_config=vision | {"out_hidden_size": 32}
    )
    whole = transformers.Qwen3_5ForConditionalGeneration(config)
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    save_their_model(whole, tmp_path / "source")
    ids, logits = llama_cpp.last_logits(exported(tmp_path), PROMPT)
    np.testing.assert_allclose(logits, their_logits(text, ids[None])[0, -1], atol=1e-4)


def test_gemma_4s_marks_of_thoughts_and_calls_are_not_hidden_from_llama_cpps_server(tmp_path):
    inner = tokenizers.Tokenizer.from_str(load_tokenizer("bytes").to_json())
    inner.add_special_tokens(["<|turn>", '<|"|>'])
    saved(tmp_path, "gemma4_text", inner, **GEMMA4)
    types = gguf.GGUFReader(exported(tmp_path)).fields["tokenizer.ggml.token_type"].contents()
    assert types[257:259] == [gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED]


@pytest.mark.parametrize(
    ("family", "settings", "named"),
    [
        ("llama", {"hidden_act": "relu"}, "activation_function"),
        ("gpt2", GPT2 | {"activation_function": "relu"}, "activation_function"),
        ("gemma2", GEMMA2, "no_weight_tie"),
        ("gemma2", USUAL["gemma2"] | {"attn_logit_softcapping": None}, "attention_soft_cap"),
        ("gemma4_text", GEMMA4 | {"num_kv_shared_layers": 1}, "kv_shared_layers"),
        ("lfm2", LFM2 | {"layer_types": ["conv", "conv"]}, "attention_types"),
        ("lfm2", LFM2 | {"conv_bias": True}, "conv_bias"),
        ("lfm3", designs.LFM3 | {"layer_types": ["conv", GLOBAL, GLOBAL]}, "attention_types"),
        ("olmo3", OLMO3 | {"rope_parameters": GEMMA["rope_parameters"]}, "rotary_base_local"),
        ("qwen3_5_text", designs.QWEN3_5, "deltanet_key_dim"),
        ("qwen3_5_text", QWEN3_5 | {"layer_types": [GLOBAL, DELTA]}, "attention_types"),
        ("qwen3_5_text", QWEN3_5 | {"rms_norm_eps": 1e-5}, "norm_epsilon"),
        ("qwen2", {}, "head_dim"),
        ("qwen3", {"attention_bias": True}, "no_bias"),
        ("qwen3", {"rope_parameters": LLAMA3}, "rotary_scaling"),
        ("qwen3", {"rope_parameters": YARN | {"beta_fast": 8.0}}, "rotary_scaling"),
        ("qwen3_moe", EXPERTS, "moe_params"),
        ("qwen3_moe", USUAL["qwen3_moe"] | {"mlp_only_layers": [0]}, "moe_layers"),
        ("smollm3", {"no_rope_layer_interval": 2}, "no_rotary_layers"),
        (
            "gemma3_text",
            {"layer_types": ["full_attention", "sliding_attention"]},
            "attention_types",
        ),
    ],
)
def test_what_llama_cpp_would_compute_differently_is_refused(family, settings, named, tmp_path):
    saved(tmp_path, family, **settings)
    assert f'"{named}" is' in refusal(exported, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_a_window_that_llama_cpp_ignores_bounds_the_context(tmp_path, cli):
    saved(tmp_path, "mistral")
    edit_json(tmp_path / "source/config.json", sliding_window=9)
    file = tmp_path / "model.gguf"
    status, _, errors = cli("export", tmp_path / "source", "--format", "gguf", "--output", file)
    assert status == 0 and "context is 9 tokens, not 128" in errors
    assert gguf.GGUFReader(file).fields["llama.context_length"].contents() == 9


def test_gpt_neo_runs_as_gpt2_and_has_no_positions_past_its_window(tmp_path, caplog):
    saved(tmp_path, "gpt_neo", **NEO)
    shapes = {x.name: x.data.shape for x in gguf.GGUFReader(exported(tmp_path)).tensors}
    assert shapes["position_embd.weight"] == (40, 32) and "40 tokens, not 128" in caplog.text
