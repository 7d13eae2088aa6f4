"""LFM2 and LFM2.5: gated short convolutions in most layers, and Qwen3's attention in the rest."""

from gptmesh.config import Config
from gptmesh.families import conversions, llama
from gptmesh.families.family import Conversion, HfConfig, Values
from gptmesh.families.llama_cpp import NO_BIASES, WHOLE_HEADS, Gguf, Limit, needs_layers


def _kind_of(theirs: HfConfig, layer: int) -> str:
    if not isinstance(attending := theirs.raw("full_attn_idxs"), list | None):
        theirs.refuse("full_attn_idxs", "a list of layers there")
    return "global" if attending is None or layer in attending else "conv"


def _read_sizes(theirs: HfConfig, ours: Values) -> Values:
    """Its releases have names of their own for two settings, and round the MLP's width."""
    width = theirs.get("block_ff_dim") or ours["n_inner"]
    if theirs.get("block_auto_adjust_ff_dim"):
        width = 2 * width // 3
        if multiplier := theirs.get("block_ffn_dim_multiplier", nullable=True):
            width = int(multiplier * width)
            width += -width % theirs.get("block_multiple_of")
    is_tied = theirs.get("tie_embedding", bool)
    return {"n_inner": width} | ({} if is_tied is None else {"no_weight_tie": not is_tied})


def _write_sizes(config: Config) -> Values:
    return {"block_ff_dim": config.mlp_width, "block_auto_adjust_ff_dim": False}


def _read_conv_bias(theirs: HfConfig, ours: Values) -> Values:
    """Follows any conversion of the other biases."""
    if not theirs.get("conv_bias"):
        return {}
    return {"attn_out_bias": False, "mlp_bias": False, **ours, "conv_bias": True, "no_bias": False}


CONV_BIAS = Conversion(
    _read_conv_bias, lambda config: {"conv_bias": config.conv_bias and not config.no_bias}
)


def gguf_convolutions(config: Config) -> Values:
    """llama.cpp knows a convolution's layer by its having no keys."""
    heads = [0 if kind == "conv" else config.kv_heads for kind in config.layer_attention]
    return {"attention.head_count_kv": heads, "shortconv.l_cache": config.conv_kernel}


GGUF_LIMITS = (
    needs_layers("global", "conv"),
    Limit("conv_bias", lambda config: not config.conv_bias, NO_BIASES.fact),
    Limit("conv_kernel", lambda config: config.conv_kernel > 1, "needs 2 or more"),
)
GGUF_NAMES = {
    **{f"conv/in_{part}": "shortconv.in_proj" for part in ("pre", "post", "x")},
    "conv/conv": "shortconv.conv",
    "conv/o": "shortconv.out_proj",
}

FAMILY = llama.FAMILY.derive(
    "lfm2",
    "Lfm2ForCausalLM",
    defaults={
        "num_key_value_heads": 8,
        "hidden_size": 2560,
        "intermediate_size": 12288,
        "max_position_embeddings": 128000,
        "vocab_size": 65536,
        "norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "conv_L_cache": 3,
        "conv_bias": False,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
    },
    keys={"norm_epsilon": "norm_eps", "conv_kernel": "conv_L_cache"},
    fixed={"qk_norm": True, "activation_function": "silu"},
    conversions=(
        conversions.layer_kinds(("global", "conv"), _kind_of),
        Conversion(_read_sizes, _write_sizes),
        conversions.rope(),
        CONV_BIAS,
    ),
    names={
        "norm_1": "operator_norm",
        "attn/o": "self_attn.out_proj",
        "attn/q_norm": "self_attn.q_layernorm",
        "attn/k_norm": "self_attn.k_layernorm",
        **{f"conv/in_{part}": "conv.in_proj" for part in ("pre", "post", "x")},
        "conv/conv": "conv.conv",
        "conv/o": "conv.out_proj",
        "norm_2": "ffn_norm",
        "mlp/c_gate": "feed_forward.w1",
        "mlp/c_proj": "feed_forward.w2",
        "mlp/c_fc": "feed_forward.w3",
        "ln_f": "embedding_norm",
    },
    last_resort=True,
    gguf=Gguf(
        "lfm2",
        (*GGUF_LIMITS, WHOLE_HEADS),
        GGUF_NAMES | {"ln_f": "token_embd_norm"},
        metadata=gguf_convolutions,
    ),
)
