"""Phi-3 and Phi-4: Mistral with joined matrices, and LongRoPE in the long-context ones."""

from gptmesh.config import Config
from gptmesh.families import conversions, llama
from gptmesh.families.family import Conversion, TokenizerClass, Values
from gptmesh.families.llama_cpp import JOINED_QKV, SILU, WHOLE_HEADS, Gguf


def _usual_name(settings: Values) -> Values:
    """The first releases had two other names for LongRoPE."""
    is_long = settings.get("rope_type", settings.get("type")) in ("su", "yarn")
    return settings | ({"rope_type": "longrope"} if is_long else {})


def _write_longrope(config: Config) -> Values:
    """As transformers 4 insists on it: with no more settings than are needed."""
    if not (scaling := config.rotary_scaling) or scaling.rope_type != "longrope":
        return {}
    settings = scaling.to_json()
    settings["type"], original = settings.pop("rope_type"), settings.pop(conversions.ORIGINAL)
    if scaling.factor == config.n_ctx / original:
        del settings["factor"]
    return {"rope_scaling": settings, conversions.ORIGINAL: original}


FAMILY = llama.FAMILY.derive(
    "phi3",
    "Phi3ForCausalLM",
    defaults={
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
        "vocab_size": 32064,
        "rms_norm_eps": 1e-5,
        conversions.ORIGINAL: 4096,
    },
    conversions=(
        conversions.activation("hidden_act"),
        conversions.rope(
            fraction="partial_rotary_factor", scalings=("longrope",), adjust=_usual_name
        ),
        Conversion(lambda *_: {}, _write_longrope),
        conversions.sliding_window(),
        conversions.dropouts(attn_dropout="attention_dropout", res_dropout="resid_pdrop"),
        conversions.own_code("modeling_phi3.Phi3ForCausalLM"),
    ),
    names={
        "attn/q": "self_attn.qkv_proj",
        "attn/k": "self_attn.qkv_proj",
        "attn/v": "self_attn.qkv_proj",
        "mlp/c_gate": "mlp.gate_up_proj",
        "mlp/c_fc": "mlp.gate_up_proj",
    },
    context_names=(conversions.ORIGINAL,),
    # llama.cpp's converter recognises Phi-4 by the name of that class.
    tokenizer=TokenizerClass(is_forced=True, byte_level_name="GPT2Tokenizer"),
    gguf=Gguf(
        "phi3", (SILU, WHOLE_HEADS), JOINED_QKV | {"mlp/c_gate": "ffn_up"}, scalings=("longrope",)
    ),
)
