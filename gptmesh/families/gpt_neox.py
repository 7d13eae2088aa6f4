"""GPT-NeoX and Pythia: layer norms, RoPE on part of each head, and attention beside the MLP."""

from gptmesh.config import Config
from gptmesh.families import conversions
from gptmesh.families.family import (
    COMMON_KEYS,
    Conversion,
    Family,
    HfConfig,
    TokenizerClass,
    Values,
)
from gptmesh.families.llama_cpp import GELU, JOINED_QKV, Gguf


def _read_attention(theirs: HfConfig, ours: Values) -> Values:
    if theirs.raw("head_dim") not in (None, ours["n_embd"] // ours["n_head"]):
        theirs.refuse("head_dim", "heads that share out its width")
    return dict.fromkeys(("qkv_bias", "attn_out_bias"), theirs.get("attention_bias"))


def _write_attention(config: Config) -> Values:
    return {"attention_bias": (config.qkv_bias or config.attn_out_bias) and not config.no_bias}


FAMILY = Family(
    "gpt_neox",
    "GPTNeoXForCausalLM",
    defaults={
        "num_hidden_layers": 44,
        "num_attention_heads": 64,
        "hidden_size": 6144,
        "intermediate_size": 24576,
        "max_position_embeddings": 2048,
        "vocab_size": 50432,
        "layer_norm_eps": 1e-5,
        "hidden_act": "gelu",
        "rotary_emb_base": 10000.0,
        "rotary_pct": 0.25,
        "use_parallel_residual": True,
        "attention_bias": True,
        "tie_word_embeddings": False,
    },
    keys={
        **COMMON_KEYS,
        "n_inner": "intermediate_size",
        "norm_epsilon": "layer_norm_eps",
        "parallel_block": "use_parallel_residual",
    },
    fixed={"rotary_emb": True},
    conversions=(
        conversions.activation("hidden_act"),
        conversions.rope(base="rotary_emb_base", fraction="rotary_pct"),
        Conversion(_read_attention, _write_attention),
        conversions.dropouts(attn_dropout="attention_dropout", res_dropout="hidden_dropout"),
    ),
    names={
        "wte": "embed_in",
        "norm_1": "input_layernorm",
        "attn/q": "attention.query_key_value",
        "attn/k": "attention.query_key_value",
        "attn/v": "attention.query_key_value",
        "attn/o": "attention.dense",
        "norm_2": "post_attention_layernorm",
        "mlp/c_fc": "mlp.dense_h_to_4h",
        "mlp/c_proj": "mlp.dense_4h_to_h",
        "ln_f": "final_layer_norm",
    },
    prefix="gpt_neox.",
    head="embed_out",
    joins_by_head=True,
    tokenizer=TokenizerClass("GPTNeoXTokenizer"),
    gguf=Gguf(
        "gptneox",
        (GELU,),
        JOINED_QKV,
        metadata=lambda config: {"use_parallel_residual": config.parallel_block},
        folded=lambda _: {"qkv_bias": True, "attn_out_bias": True},
        needs_head=True,
    ),
)
