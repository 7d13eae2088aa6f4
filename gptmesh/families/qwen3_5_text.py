"""Qwen3.5's text models: Gated DeltaNet in three layers of four, and gated attention between."""

import numpy as np

from gptmesh.config import Config
from gptmesh.families import conversions, llama
from gptmesh.families.family import Conversion, HfConfig, Parameter, TokenizerClass, Values
from gptmesh.families.llama_cpp import NO_BIASES, PERIODIC, Gguf, Limit, needs_layers, period
from gptmesh.families.multimodal import IMAGE_ROPE

_SIZES = {
    "deltanet_heads": "linear_num_value_heads",
    "deltanet_key_heads": "linear_num_key_heads",
    "deltanet_head_dim": "linear_value_head_dim",
    "deltanet_key_dim": "linear_key_head_dim",
}
_DELTANET = Conversion(
    lambda theirs, _: {key: theirs.get(name) for key, name in _SIZES.items()},
    lambda config: dict(zip(_SIZES.values(), config.deltanet_sizes, strict=True)),
)


def _kind_of(theirs: HfConfig, layer: int) -> str:
    return "deltanet" if (layer + 1) % theirs.get("full_attention_interval") else "global"


def _for_text(settings: Values) -> Values:
    """An image's tokens have three positions. In text they are equal, which is plain RoPE."""
    return {name: x for name, x in settings.items() if not name.startswith(IMAGE_ROPE)}


def _gguf_metadata(config: Config) -> Values:
    heads, key_heads, width, _ = config.deltanet_sizes
    # Each kind of an image's position turns every third pair. Text has them equal, but needs this.
    sections = [len(range(first, config.rotary_width // 2, 3)) for first in range(3)]
    return {
        "full_attention_interval": period(config),
        "rope.dimension_sections": [*sections, 0],
        "ssm.conv_kernel": config.conv_kernel,
        "ssm.time_step_rank": heads,
        "ssm.group_count": key_heads,
        "ssm.state_size": width,
        "ssm.inner_size": heads * width,
    }


def _gguf_values(config: Config, name: str, values: np.ndarray) -> np.ndarray:
    """The value heads that share a key head are neighbours here. llama.cpp deals them in turn."""
    heads, key_heads, width, _ = config.deltanet_sizes
    order = np.arange(heads * width).reshape(key_heads, -1, width).swapaxes(0, 1).ravel()
    match name.partition(".")[0]:
        case "attn_qkv" | "ssm_conv1d" | "attn_gate":  # Any queries and keys come first.
            return np.concatenate([values[: -len(order)], values[-len(order) :][order]])
        case "ssm_out":
            return values[:, order]
        case "ssm_alpha" | "ssm_beta" | "ssm_dt":
            return values[order[::width] // width]
        case "ssm_a":
            return -np.exp(values[order[::width] // width])
    return values


_GGUF_LIMITS = (
    needs_layers("global", "deltanet"),
    Limit(
        "deltanet_key_dim",
        lambda config: config.deltanet_sizes.key_width == config.deltanet_sizes.width,
        "makes keys as wide as values",
    ),
    Limit(
        "norm_epsilon",
        lambda config: config.norm_epsilon == 1e-6,
        "uses it for DeltaNet's queries and keys too, which need 1e-06",
    ),
)

FAMILY = llama.FAMILY.derive(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    defaults={
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "intermediate_size": 12288,
        "max_position_embeddings": 32768,
        "vocab_size": 248320,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        **dict(zip(_SIZES.values(), (32, 16, 128, 128), strict=True)),
    },
    keys={"conv_kernel": "linear_conv_kernel_dim"},
    fixed={"qk_norm": True, "attention_gate": "features", "activation_function": "silu"},
    conversions=(
        conversions.requiring(hidden_act="silu", attn_output_gate=True),
        conversions.layer_kinds(("global", "deltanet"), _kind_of),
        _DELTANET,
        conversions.rope(fraction="partial_rotary_factor", adjust=_for_text),
        conversions.biases("attention_bias"),
        conversions.dropouts(attn_dropout="attention_dropout"),
    ),
    names={
        "attn/gate": "self_attn.q_proj",
        **{f"deltanet/in_{part}": "linear_attn.in_proj_qkv" for part in "qkv"},
        **{f"deltanet/conv_{part}": "linear_attn.conv1d" for part in "qkv"},
        **{f"deltanet/in_{part}": f"linear_attn.in_proj_{part}" for part in "zab"},
        "deltanet/a_log": Parameter("linear_attn.A_log"),
        "deltanet/dt_bias": Parameter("linear_attn.dt_bias"),
        "deltanet/gain": "linear_attn.norm",
        "deltanet/o": "linear_attn.out_proj",
    },
    joins_by_head=True,
    gain_offset=1.0,
    unused=("mtp.",),  # A block that drafts further tokens.
    last_resort=True,
    tokenizer=TokenizerClass("Qwen3_5Tokenizer", is_forced_if_multimodal=True),
    gguf=Gguf(
        "qwen35",
        (NO_BIASES, PERIODIC, *_GGUF_LIMITS),
        {
            "attn/gate": "attn_q",
            **{f"deltanet/in_{part}": "attn_qkv" for part in "qkv"},
            **{f"deltanet/conv_{part}": "ssm_conv1d" for part in "qkv"},
            "deltanet/in_z": "attn_gate",
            "deltanet/in_a": "ssm_alpha",
            "deltanet/in_b": "ssm_beta",
            "deltanet/a_log": Parameter("ssm_a"),
            "deltanet/dt_bias": Parameter("ssm_dt.bias"),
            "deltanet/gain": "ssm_norm",
            "deltanet/o": "ssm_out",
            "norm_2": "post_attention_norm",
        },
        metadata=_gguf_metadata,
        change=_gguf_values,
        joins_by_head=True,
    ),
)
