"""Facts about each family's smallest published model, from public copies of its files.

Settings keep their published spelling, and what a file leaves to transformers' defaults is left out
here too. Whole copies were not found for Gemma 2, Gemma 4 E2B, LFM2 and Ministral 3, whose settings
are put together from partial ones.
"""

# ruff: noqa: C408 (keywords are shorter here)

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

FULL, SLIDING, LINEAR, CONV = "full_attention", "sliding_attention", "linear_attention", "conv"


class Published(NamedTuple):
    settings: dict
    n_parameters: int  # Of the text model.
    n_tensors: int | None = None  # In its files, where that is known.
    n_values: int | None = None  # In its files, if they hold more than the text model.
    # How the names in its files differ from those of transformers' modules.
    renamed: Mapping[str, str] = {}
    unused: Mapping[str, tuple] = {}  # The shapes of tensors that transformers has no place for.
    file: str = "model.safetensors"


def sizes(layers, width, mlp, heads, kv_heads, vocab, context):
    return dict(
        num_hidden_layers=layers, hidden_size=width, intermediate_size=mlp, vocab_size=vocab,
        num_attention_heads=heads, num_key_value_heads=kv_heads, max_position_embeddings=context,
    )  # fmt: skip


def without(settings, *keys):
    return {key: value for key, value in settings.items() if key not in keys}


def longrope(longest, shortest):
    """Each list has the published length and last value. The values in between are made up."""
    long, short = ([1, *np.linspace(1, x, 48)[1:].tolist()] for x in (longest, shortest))
    return dict(type="longrope", long_factor=long, short_factor=short)


def unused_keys_and_values(text):
    """Gemma 4's layers that share another's keys and values still have weights for their own."""
    shapes, first = {}, text["num_hidden_layers"] - text["num_kv_shared_layers"]
    for i, kind in list(enumerate(text["layer_types"]))[first:]:
        head, name = 512 if kind == FULL else 256, f"model.language_model.layers.{i}.self_attn"
        matrix = (head * text["num_key_value_heads"], text["hidden_size"])
        shapes |= {f"{name}.{x}_proj.weight": matrix for x in "kv"}
        shapes[f"{name}.k_norm.weight"] = (head,)
    return shapes


# fmt: off
QWEN3_5 = dict(
    model_type="qwen3_5", tie_word_embeddings=True, image_token_id=248056,
    text_config=dict(
        sizes(24, 1024, 3584, 8, 2, 248320, 262144), model_type="qwen3_5_text", head_dim=256,
        attention_bias=False, attention_dropout=0.0, attn_output_gate=True, eos_token_id=248044,
        full_attention_interval=4, layer_types=[LINEAR, LINEAR, LINEAR, FULL] * 6,
        hidden_act="silu", rms_norm_eps=1e-6, tie_word_embeddings=True, mlp_only_layers=[],
        linear_conv_kernel_dim=4, linear_key_head_dim=128, linear_value_head_dim=128,
        linear_num_key_heads=16, linear_num_value_heads=16, mamba_ssm_dtype="float32",
        mtp_num_hidden_layers=1, mtp_use_dedicated_embeddings=False,
        rope_parameters=dict(
            rope_type="default", rope_theta=10000000, partial_rotary_factor=0.25,
            mrope_interleaved=True, mrope_section=[11, 11, 10],
        ),
    ),
    vision_config=dict(
        model_type="qwen3_5", depth=12, hidden_size=768, intermediate_size=3072, num_heads=12,
        out_hidden_size=1024,
    ),
)
# A block that predicts further tokens.
MTP = {f"mtp.{name}.weight": shape for name, shape in {
    "fc": (1024, 2048), "norm": (1024,),
    "pre_fc_norm_embedding": (1024,), "pre_fc_norm_hidden": (1024,),
    "layers.0.input_layernorm": (1024,), "layers.0.post_attention_layernorm": (1024,),
    "layers.0.self_attn.q_proj": (4096, 1024), "layers.0.self_attn.o_proj": (1024, 2048),
    "layers.0.self_attn.k_proj": (512, 1024), "layers.0.self_attn.v_proj": (512, 1024),
    "layers.0.self_attn.q_norm": (256,), "layers.0.self_attn.k_norm": (256,),
    "layers.0.mlp.gate_proj": (3584, 1024), "layers.0.mlp.up_proj": (3584, 1024),
    "layers.0.mlp.down_proj": (1024, 3584),
}.items()}

E4B = dict(
    sizes(42, 2560, 10240, 8, 2, 262144, 131072), model_type="gemma4_text", head_dim=256,
    global_head_dim=512, num_global_key_value_heads=None, attention_k_eq_v=False,
    layer_types=([SLIDING] * 5 + [FULL]) * 7, sliding_window=512, num_kv_shared_layers=18,
    use_double_wide_mlp=False, hidden_size_per_layer_input=256, vocab_size_per_layer_input=262144,
    enable_moe_block=False, num_experts=None, top_k_experts=None, expert_intermediate_size=None,
    attention_bias=False, attention_dropout=0.0, use_bidirectional_attention=None,
    final_logit_softcapping=30.0, hidden_activation="gelu_pytorch_tanh", rms_norm_eps=1e-6,
    tie_word_embeddings=True, bos_token_id=2, eos_token_id=1, pad_token_id=0,
    rope_parameters={
        FULL: dict(rope_type="proportional", rope_theta=1e6, partial_rotary_factor=0.25),
        SLIDING: dict(rope_type="default", rope_theta=1e4),
    },
)
E2B = dict(
    E4B | sizes(35, 1536, 6144, 8, 1, 262144, 131072), layer_types=([SLIDING] * 4 + [FULL]) * 7,
    num_kv_shared_layers=20, use_double_wide_mlp=True,
)
GEMMA4 = dict(
    model_type="gemma4", tie_word_embeddings=True, eos_token_id=[1, 106],
    vision_config=dict(model_type="gemma4_vision", use_clipped_linears=True),
    audio_config=dict(model_type="gemma4_audio", use_clipped_linears=True),
)

GEMMA3 = dict(
    model_type="gemma3", eos_token_id=[1, 106], image_token_index=262144, mm_tokens_per_image=256,
    text_config=dict(
        model_type="gemma3_text", num_hidden_layers=34, hidden_size=2560, intermediate_size=10240,
        rope_scaling=dict(rope_type="linear", factor=8.0), sliding_window=1024,
    ),
    vision_config=dict(
        model_type="siglip_vision_model", num_hidden_layers=27, hidden_size=1152, patch_size=14,
        intermediate_size=4304, num_attention_heads=16, image_size=896, vision_use_head=False,
    ),
)

GEMMA2 = dict(
    sizes(26, 2304, 9216, 8, 4, 256000, 8192), model_type="gemma2", head_dim=256,
    attention_bias=False, attn_logit_softcapping=50.0, final_logit_softcapping=30.0,
    hidden_act="gelu_pytorch_tanh", hidden_activation="gelu_pytorch_tanh", rms_norm_eps=1e-6,
    query_pre_attn_scalar=256, rope_theta=1e4, sliding_window=4096, cache_implementation="hybrid",
    bos_token_id=2, eos_token_id=[1, 107], pad_token_id=0,
)

MINISTRAL3 = dict(
    model_type="mistral3", image_token_index=10, multimodal_projector_bias=False,
    text_config=dict(
        sizes(26, 3072, 9216, 32, 8, 131072, 262144), model_type="ministral3", head_dim=128,
        hidden_act="silu", rms_norm_eps=1e-5, sliding_window=None, tie_word_embeddings=True,
        rope_parameters=dict(
            rope_type="yarn", type="yarn", rope_theta=1e6, factor=16.0, beta_fast=32.0,
            beta_slow=1.0, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1,
            original_max_position_embeddings=16384,
        ),
    ),
    vision_config=dict(
        model_type="pixtral", num_hidden_layers=24, hidden_size=1024, intermediate_size=4096,
        num_attention_heads=16, patch_size=14, image_size=1540,
    ),
)
OLDER_PREFIXES = {
    "model.language_model.": "language_model.model.",
    "model.vision_tower.": "vision_tower.",
    "model.multi_modal_projector.": "multi_modal_projector.",
}

LFM2 = dict(
    without(sizes(16, 1024, None, 16, 8, 65536, 128000), "intermediate_size"), model_type="lfm2",
    block_ff_dim=6656, block_auto_adjust_ff_dim=True, block_ffn_dim_multiplier=1.0,
    block_multiple_of=256, block_dim=1024, block_norm_eps=1e-5, block_use_swiglu=True,
    conv_L_cache=3, conv_bias=False, conv_dim=1024, conv_dim_out=1024, num_heads=16,
    full_attn_idxs=[2, 5, 8, 10, 12, 14], norm_eps=1e-5, rope_theta=1e6, use_pos_enc=True,
    bos_token_id=1, eos_token_id=7, pad_token_id=0,
)
LFM2_5 = dict(
    without(LFM2, "full_attn_idxs", "rope_theta"), intermediate_size=6656, tie_embedding=True,
    layer_types=[CONV, CONV, FULL] * 3 + [CONV, FULL] * 3 + [CONV],
    rope_parameters=dict(rope_type="default", rope_theta=1e6),
)
LFM3 = dict(
    sizes(24, 2048, 7680, 16, 4, 128000, 262144), model_type="lfm3", head_dim=128, norm_eps=1e-5,
    layer_types=[CONV, CONV, FULL, CONV] + [SLIDING, CONV, FULL, CONV] * 5, sliding_window=256,
    conv_L_cache=7, conv_bias=False, use_sandwich_norm=True, tie_word_embeddings=True,
    auto_map=dict(AutoModelForCausalLM="modeling_lfm3.Lfm3ForCausalLM"),
    bos_token_id=124894, eos_token_id=124900, pad_token_id=124893,
    rope_parameters={
        FULL: dict(rope_type="default", rope_theta=1e6, partial_rotary_factor=0.5),
        SLIDING: dict(rope_type="default", rope_theta=10000),
    },
)

GRANITE = dict(
    sizes(40, 2048, 8192, 32, 8, 49159, 131072), model_type="granite", hidden_act="silu",
    attention_multiplier=0.015625, embedding_multiplier=12.0, residual_multiplier=0.22,
    logits_scaling=8.0, attention_bias=False, mlp_bias=False, rms_norm_eps=1e-5, rope_theta=1e7,
    rope_scaling=None, tie_word_embeddings=True, bos_token_id=0, eos_token_id=0, pad_token_id=0,
)

OLMO3 = dict(
    sizes(32, 4096, 11008, 32, 32, 100278, 65536), model_type="olmo3", hidden_act="silu",
    layer_types=[SLIDING, SLIDING, SLIDING, FULL] * 8, sliding_window=4096, attention_bias=False,
    rms_norm_eps=1e-6, tie_word_embeddings=False, eos_token_id=100257, rope_theta=500000,
    rope_scaling=dict(
        rope_type="yarn", factor=8.0, beta_fast=32.0, beta_slow=1.0,
        attention_factor=1.2079441541679836, original_max_position_embeddings=8192,
    ),
)

PHI3_5 = dict(
    sizes(32, 3072, 8192, 32, 32, 32064, 131072), model_type="phi3", hidden_act="silu",
    attention_bias=False, attention_dropout=0.0, embd_pdrop=0.0, resid_pdrop=0.0, rms_norm_eps=1e-5,
    rope_theta=1e4, rope_scaling=longrope(64.84, 2.84), original_max_position_embeddings=4096,
    sliding_window=262144, tie_word_embeddings=False,
    bos_token_id=1, eos_token_id=32000, pad_token_id=32000,
    auto_map={"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"},
)
PHI4 = dict(
    PHI3_5 | sizes(32, 3072, 8192, 24, 8, 200064, 131072), rope_scaling=longrope(47.77, 1),
    partial_rotary_factor=0.75, tie_word_embeddings=True, full_attn_mod=1, interpolate_factor=1,
    lm_head_bias=False, mlp_bias=False,
    bos_token_id=199999, eos_token_id=199999, pad_token_id=199999,
)

PUBLISHED = {
    "Qwen3.5-0.8B": Published(
        QWEN3_5, 752_393_024, 488, 873_438_784, unused=MTP,
        file="model.safetensors-00001-of-00001.safetensors",
    ),
    "gemma-4-E2B-it": Published(
        GEMMA4 | {"text_config": E2B}, 4_628_569_344, 2011, 5_123_178_979,
        unused=unused_keys_and_values(E2B),
    ),
    "gemma-4-E4B-it": Published(
        GEMMA4 | {"text_config": E4B}, 7_463_013_376, unused=unused_keys_and_values(E4B)
    ),
    "gemma-3-4b-it": Published(GEMMA3, 3_880_263_168, 883, 4_300_079_472, OLDER_PREFIXES),
    "gemma-2-2b-it": Published(GEMMA2, 2_614_341_888),
    "Ministral-3-3B-Instruct-2512-BF16": Published(
        MINISTRAL3, 3_429_006_336, 458, 3_849_090_048, OLDER_PREFIXES
    ),
    "LFM2-350M": Published(LFM2, 354_483_968, 148),
    "LFM2.5-350M": Published(LFM2_5, 354_483_968, 148),
    "LFM3-1.7B": Published(LFM3, 1_728_801_536, 286, renamed={".g_proj.": ".gate_proj."}),
    "granite-3.3-2b-instruct": Published(GRANITE, 2_533_539_840, 362),
    "Olmo-3-7B": Published(OLMO3, 7_298_011_136, 355),
    "Phi-3.5-mini-instruct": Published(PHI3_5, 3_821_079_552, 195),
    "Phi-4-mini-instruct": Published(PHI4, 3_836_021_760),
}
# fmt: on
