"""Gemma 2: Gemma 3's norms, every other layer local, and caps on scores and on logits."""

from gptmesh.config import Config
from gptmesh.families import conversions, gemma3_text
from gptmesh.families.family import Conversion, HfConfig, Values
from gptmesh.families.llama_cpp import (
    GELU,
    NO_BIASES,
    PERIODIC,
    Gguf,
    Limit,
    needs_layers,
    periodic_windows,
)

_CAPS = {
    "attention_soft_cap": "attn_logit_softcapping",
    "logit_soft_cap": "final_logit_softcapping",
}


def _read_scores(theirs: HfConfig, _: Values) -> Values:
    caps = {key: theirs.get(name, nullable=True) for key, name in _CAPS.items()}
    return caps | {"attention_scale": theirs.get("query_pre_attn_scalar") ** -0.5}


def _write_scores(config: Config) -> Values:
    caps = {name: getattr(config, key) for key, name in _CAPS.items()}
    return caps | {"query_pre_attn_scalar": max(1, round(config.score_scale**-2))}


def _gguf_metadata(config: Config) -> Values:
    return periodic_windows(config) | {"attn_logit_softcapping": config.attention_soft_cap}


_GGUF_LIMITS = (
    needs_layers("local"),
    Limit("attention_soft_cap", lambda config: config.attention_soft_cap, "always caps scores"),
    Limit("logit_soft_cap", lambda config: config.logit_soft_cap, "always caps logits"),
    Limit("no_weight_tie", lambda config: not config.no_weight_tie, "always ties the output"),
)

FAMILY = gemma3_text.FAMILY.derive(
    "gemma2",
    "Gemma2ForCausalLM",
    defaults={
        "max_position_embeddings": 8192,
        "vocab_size": 256000,
        "rope_theta": 10000.0,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
    fixed={"qk_norm": None},
    conversions=(
        gemma3_text.ACTIVATION,
        conversions.layer_kinds(("global", "local"), lambda _, i: "global" if i % 2 else "local"),
        conversions.rope(),
        Conversion(_read_scores, _write_scores),
        conversions.biases("attention_bias"),
        conversions.dropouts(attn_dropout="attention_dropout"),
        conversions.HEADS_DIVIDE_WIDTH,
    ),
    last_resort=True,
    tokenizer=gemma3_text.FAMILY.tokenizer,
    gguf=Gguf(
        "gemma2",
        (GELU, NO_BIASES, PERIODIC, *_GGUF_LIMITS),
        metadata=_gguf_metadata,
        folded=gemma3_text.gguf_scale(layers_of_27b=46),
    ),
)
