"""Llama 1 to 3 and SmolLM2: RoPE, RMSNorm, SwiGLU and GQA. Most families derive from it."""

from gptmesh.families import conversions
from gptmesh.families.family import COMMON_KEYS, Family
from gptmesh.families.llama_cpp import SILU, Gguf, interleave_rope

# The conversions that its relatives keep.
USUAL = (
    conversions.activation("hidden_act"),
    conversions.rope(),
    conversions.dropouts(attn_dropout="attention_dropout"),
)
GGUF = Gguf("llama", (SILU,), change=interleave_rope, scalings=("linear", "llama3", "yarn"))

FAMILY = Family(
    "llama",
    "LlamaForCausalLM",
    defaults={
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "max_position_embeddings": 2048,
        "vocab_size": 32000,
        "rms_norm_eps": 1e-6,
        "hidden_act": "silu",
        "rope_theta": 10000.0,
        "attention_bias": False,
        "mlp_bias": False,
        "tie_word_embeddings": False,
    },
    keys={
        **COMMON_KEYS,
        "n_kv_head": "num_key_value_heads",
        "head_dim": "head_dim",
        "n_inner": "intermediate_size",
        "norm_epsilon": "rms_norm_eps",
    },
    fixed={
        "rotary_emb": True,
        "rms_norm": True,
        "mlp_glu": True,
        "no_bias": True,
        "qkv_bias": False,
    },
    conversions=(
        *USUAL,
        conversions.biases("attention_bias", "mlp_bias"),
        conversions.HEADS_DIVIDE_WIDTH,
    ),
    names={
        "wte": "embed_tokens",
        "norm_1": "input_layernorm",
        "attn/q": "self_attn.q_proj",
        "attn/k": "self_attn.k_proj",
        "attn/v": "self_attn.v_proj",
        "attn/o": "self_attn.o_proj",
        "attn/q_norm": "self_attn.q_norm",
        "attn/k_norm": "self_attn.k_norm",
        "norm_2": "post_attention_layernorm",
        "mlp/c_gate": "mlp.gate_proj",
        "mlp/c_fc": "mlp.up_proj",
        "mlp/c_proj": "mlp.down_proj",
        "ln_f": "norm",
    },
    gguf=GGUF,
)
