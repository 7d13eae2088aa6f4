"""Gemma 3's text models: norms on both sides of each branch, and mostly local layers."""

from collections.abc import Callable

from gptmesh.config import Config
from gptmesh.families import conversions, llama
from gptmesh.families.family import Conversion, HfConfig, TokenizerClass, Values
from gptmesh.families.llama_cpp import GELU, NO_BIASES, PERIODIC, Gguf, periodic_windows

ACTIVATION = conversions.activation("hidden_activation", {"gelu": "gelu_pytorch_tanh"})
_SCALINGS = ("linear",)


def _read_attention(theirs: HfConfig, ours: Values) -> Values:
    bases = theirs.raw("rope_theta"), theirs.raw("rope_local_base_freq")
    return conversions.read_rope_by_kind(theirs, ours, _SCALINGS, bases) | {
        "attention_scale": theirs.get("query_pre_attn_scalar") ** -0.5,
        "logit_soft_cap": theirs.get("final_logit_softcapping", float),
    }


def _write_attention(config: Config) -> Values:
    return {
        "rope_theta": config.rotary_base,
        **conversions.write_scaling(config, _SCALINGS),
        "rope_local_base_freq": config.rotary_base_local or config.rotary_base,
        "query_pre_attn_scalar": max(1, round(config.score_scale**-2)),
        "final_logit_softcapping": config.logit_soft_cap,
        "sliding_window": config.local_attention_radius,  # Needed even if no layer slides.
    }


def _is_local(theirs: HfConfig, _: Values, layer: int) -> bool:
    return bool((layer + 1) % theirs.get("sliding_window_pattern"))


def gguf_scale(layers_of_27b: int) -> Callable[[Config], Values]:
    """llama.cpp takes any model of that depth for the 27B one, which scales scores differently."""

    def folded(config: Config) -> Values:
        is_27b = config.n_layer == layers_of_27b
        return {"attention_scale": (config.n_embd // config.n_head) ** -0.5} if is_27b else {}

    return folded


FAMILY = llama.FAMILY.derive(
    "gemma3_text",
    "Gemma3ForCausalLM",
    defaults={
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "max_position_embeddings": 131072,
        "vocab_size": 262208,
        "hidden_activation": "gelu_pytorch_tanh",
        "rope_theta": 1e6,
        "rope_local_base_freq": 10000.0,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "tie_word_embeddings": True,
    },
    fixed={"qk_norm": True, "norm_placement": "both", "scale_embedding": True},
    conversions=(
        ACTIVATION,
        conversions.sliding_window(is_local=_is_local),
        Conversion(_read_attention, _write_attention),
        conversions.biases("attention_bias"),
        conversions.dropouts(attn_dropout="attention_dropout"),
        conversions.HEADS_DIVIDE_WIDTH,
    ),
    names={
        "norm_1_out": "post_attention_layernorm",
        "norm_2": "pre_feedforward_layernorm",
        "norm_2_out": "post_feedforward_layernorm",
    },
    gain_offset=1.0,
    tokenizer=TokenizerClass("GemmaTokenizer"),
    gguf=Gguf(
        "gemma3",
        (GELU, NO_BIASES, PERIODIC),
        metadata=periodic_windows,
        folded=gguf_scale(layers_of_27b=62),
    ),
)
