"""Each family's small random model, run by llama.cpp and held to transformers."""

import gguf
import numpy as np
import pytest
import torch

from gptmesh.families import built_in_families
from tests.interop import llama_cpp
from tests.interop.gguf_files import PROMPT, exported, saved
from tests.interop.tiny_models import edit_json, refusal, their_logits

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
    ("gemma3_text", GEMMA),
]
USUAL = dict(reversed(CASES))


def test_every_family_has_a_case():
    assert set(USUAL) == {name for name, x in built_in_families().items() if x.gguf}


@pytest.mark.parametrize(("family", "settings"), CASES)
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
    tolerance = (
        3e-3 if family.startswith(("gemma", "gpt")) else 1e-4
    )  # Its GELU is a table of float16.
    np.testing.assert_allclose(logits, their_logits(theirs, np.array([ids]))[0, -1], atol=tolerance)
    greedy = theirs.generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False)[0, len(ids) :]
    assert llama_cpp.greedy_text(file, PROMPT, 6, "-no-cnv") == bytes(greedy.tolist()).decode()


@pytest.mark.parametrize(
    ("family", "settings", "named"),
    [
        ("llama", {"hidden_act": "relu"}, "activation_function"),
        ("gpt2", GPT2 | {"activation_function": "relu"}, "activation_function"),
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
