"""Granite: Llama with four constant factors."""

from gptmesh.config import Config
from gptmesh.families import conversions, llama
from gptmesh.families.family import Conversion, TokenizerClass, Values
from gptmesh.families.llama_cpp import SILU, Gguf, interleave_rope

_FACTORS = {
    "embedding_multiplier": "embedding_multiplier",
    "residual_multiplier": "residual_multiplier",
    "logit_divisor": "logits_scaling",
}
_SCORE_SCALE = Conversion(
    lambda theirs, _: {"attention_scale": theirs.get("attention_multiplier")},
    lambda config: {"attention_multiplier": config.score_scale},
)


def _gguf_factors(config: Config) -> Values:
    return {
        "embedding_scale": config.embedding_multiplier,
        "residual_scale": config.residual_multiplier,
        "logit_scale": config.logit_divisor,
        "attention.scale": config.score_scale,
    }


FAMILY = llama.FAMILY.derive(
    "granite",
    "GraniteForCausalLM",
    defaults=dict.fromkeys((*_FACTORS.values(), "attention_multiplier"), 1.0),
    keys=_FACTORS,
    conversions=(*llama.USUAL, conversions.biases("attention_bias", "mlp_bias"), _SCORE_SCALE),
    last_resort=True,
    tokenizer=TokenizerClass(is_forced=True),
    gguf=Gguf(
        "granite",
        (SILU,),
        metadata=_gguf_factors,
        folded=lambda config: {"attention_scale": config.score_scale},
        change=interleave_rope,
        scalings=llama.GGUF.scalings,
    ),
)
