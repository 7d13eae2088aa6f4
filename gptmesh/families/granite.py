"""Granite: Llama with four constant factors."""

from gptmesh.families import conversions, llama
from gptmesh.families.family import Conversion, TokenizerClass

_FACTORS = {
    "embedding_multiplier": "embedding_multiplier",
    "residual_multiplier": "residual_multiplier",
    "logit_divisor": "logits_scaling",
}
_SCORE_SCALE = Conversion(
    lambda theirs, _: {"attention_scale": theirs.get("attention_multiplier")},
    lambda config: {"attention_multiplier": config.score_scale},
)

FAMILY = llama.FAMILY.derive(
    "granite",
    "GraniteForCausalLM",
    defaults=dict.fromkeys((*_FACTORS.values(), "attention_multiplier"), 1.0),
    keys=_FACTORS,
    conversions=(*llama.USUAL, conversions.biases("attention_bias", "mlp_bias"), _SCORE_SCALE),
    last_resort=True,
    tokenizer=TokenizerClass(is_forced=True),
)
