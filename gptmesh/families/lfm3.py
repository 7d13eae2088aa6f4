"""LFM3: LFM2 with local layers, norms on both sides of each branch, and a gate for each head."""

import logging

from gptmesh.config import Config
from gptmesh.families import conversions, lfm2, llama
from gptmesh.families.family import Conversion, HfConfig, Values
from gptmesh.families.llama_cpp import NO_BIASES, Gguf, Limit, listed_windows, needs_layers

logger = logging.getLogger(__name__)

_ROPE = conversions.rope_by_kind(("proportional",))
_GLOBAL = conversions.LAYER_TYPES["global"]


def _kind_of(_: HfConfig, layer: int) -> str:
    return "global" if layer % 4 == 2 else "local" if layer and layer % 4 == 0 else "conv"


def _read_rope(theirs: HfConfig, ours: Values) -> Values:
    """The first release calls its proportional RoPE "default", and gives only the share."""
    name = "rope_parameters"
    by_kind = conversions.rope_settings(theirs, name, theirs.raw(name))
    full = conversions.rope_settings(theirs, name, by_kind.get(_GLOBAL))
    if full.get("rope_type") == "default" and "partial_rotary_factor" in full:
        logger.warning(
            '%s: RoPE is read as "proportional", as llama.cpp reads it. transformers agrees only '
            'with that "rope_type" for %s, which an hf export has.',
            *(theirs.source, _GLOBAL),
        )
        mended = {name: by_kind | {_GLOBAL: full | {"rope_type": "proportional"}}}
        theirs = HfConfig({**theirs.values, **mended}, {}, theirs.source)
    return _ROPE.read(theirs, ours)


def _read_layers(theirs: HfConfig, _: Values) -> Values:
    return {
        "norm_placement": "both" if theirs.get("use_sandwich_norm") else "input",
        "attention_gate": "heads" if theirs.get("use_attention_gate") else None,
        "norm_epsilon": theirs.get(
            "rms_norm_eps" if "rms_norm_eps" in theirs.values else "norm_eps"
        ),
    }


def _write_layers(config: Config) -> Values:
    return {
        "use_sandwich_norm": config.norm_placement == "both",
        "use_attention_gate": config.attention_gate is not None,
    }


_GATED = Limit("attention_gate", lambda config: config.attention_gate, "always gates the heads")

FAMILY = lfm2.FAMILY.derive(
    "lfm3",
    "Lfm3ForCausalLM",
    defaults={
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "hidden_size": 2048,
        "intermediate_size": 7680,
        "vocab_size": 128000,
        "conv_L_cache": 7,
        "sliding_window": 256,
        "use_sandwich_norm": True,
        "use_attention_gate": True,
        "rope_parameters": {
            "sliding_attention": {"rope_theta": 1e4},
            _GLOBAL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
        },
    },
    conversions=(
        conversions.layer_kinds(("global", "local", "conv"), _kind_of),
        Conversion(_read_layers, _write_layers),
        Conversion(_read_rope, _ROPE.write),
        conversions.biases("attention_bias"),
        lfm2.CONV_BIAS,
        conversions.dropouts(attn_dropout="attention_dropout"),
        conversions.own_code("Lfm3ForCausalLM"),
    ),
    names={
        **{name: llama.FAMILY.names[name] for name in ("attn/o", "attn/q_norm", "attn/k_norm")},
        "attn/gate": "self_attn.gate_proj",
        "norm_1_out": "post_operator_norm",
        "norm_2_out": "post_ffn_norm",
    },
    module_names={"self_attn.gate_proj": "self_attn.g_proj"},
    gguf=Gguf(
        "lfm3",
        (*lfm2.GGUF_LIMITS, NO_BIASES, needs_layers("local"), _GATED),
        lfm2.GGUF_NAMES | {"attn/gate": "attn_gate"},
        metadata=lambda config: lfm2.gguf_convolutions(config) | listed_windows(config),
        scalings=("proportional",),
    ),
)
