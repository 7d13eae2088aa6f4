"""Phi-3 and Phi-4: Mistral with joined matrices. The long-context ones (LongRoPE) are refused."""

from gptmesh.families import conversions, llama
from gptmesh.families.family import Conversion, HfConfig, TokenizerClass, Values


def _skip_own_code(theirs: HfConfig, _: Values) -> Values:
    """Its releases name a copy of the code that transformers has since taken in."""
    if "modeling_phi3.Phi3ForCausalLM" in str(theirs.values.get("auto_map")):
        theirs.raw("auto_map")
    return {}


FAMILY = llama.FAMILY.derive(
    "phi3",
    "Phi3ForCausalLM",
    defaults={
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
        "vocab_size": 32064,
        "rms_norm_eps": 1e-5,
    },
    conversions=(
        conversions.activation("hidden_act"),
        conversions.rope(fraction="partial_rotary_factor", scalings=()),
        conversions.sliding_window(),
        conversions.dropouts(attn_dropout="attention_dropout", res_dropout="resid_pdrop"),
        Conversion(_skip_own_code, lambda _: {}),
    ),
    names={
        "attn/q": "self_attn.qkv_proj",
        "attn/k": "self_attn.qkv_proj",
        "attn/v": "self_attn.qkv_proj",
        "mlp/c_gate": "mlp.gate_up_proj",
        "mlp/c_fc": "mlp.gate_up_proj",
    },
    context_names=("original_max_position_embeddings",),
    # llama.cpp's converter recognises Phi-4 by the name of that class.
    tokenizer=TokenizerClass(is_forced=True, byte_level_name="GPT2Tokenizer"),
)
