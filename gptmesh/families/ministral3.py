"""Ministral 3: Mistral with YaRN, and with queries that grow at far positions."""

from gptmesh.config import Config
from gptmesh.families import conversions, mistral
from gptmesh.families.conversions import QUERY_GROWTH
from gptmesh.families.family import Conversion, HfConfig, Values
from gptmesh.families.llama_cpp import SILU, Gguf, interleave_rope


def _read_rope(theirs: HfConfig, ours: Values) -> Values:
    name = "rope_scaling" if theirs.raw("rope_scaling") else "rope_parameters"
    settings = conversions.rope_settings(theirs, name, theirs.raw(name))
    settings.pop("max_position_embeddings", None)  # A copy that nothing reads.
    if type(growth := settings.pop(QUERY_GROWTH, None)) not in (int, float):
        theirs.refuse(name, f'YaRN, and a number for "{QUERY_GROWTH}"')
    settings.setdefault("rope_theta", theirs.raw("rope_theta"))
    found = conversions.read_rope(theirs, ours, name, settings, ("yarn",))
    if not (scaling := found.get("rotary_scaling")):
        theirs.refuse(name, "YaRN")
    return found | {"rotary_scaling": scaling.to_json() | {QUERY_GROWTH: growth}}


def _write_rope(config: Config) -> Values:
    scaling = config.rotary_scaling.to_json() if config.rotary_scaling else {}
    return {"rope_parameters": {"rope_theta": config.rotary_base, QUERY_GROWTH: 0.0, **scaling}}


def _gguf_growth(config: Config) -> Values:
    assert config.rotary_scaling
    return {"attention.temperature_scale": config.rotary_scaling.llama_4_scaling_beta or 0.0}


FAMILY = mistral.FAMILY.derive(
    "ministral3",
    "Ministral3ForCausalLM",
    defaults={
        "num_hidden_layers": 34,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "vocab_size": 131072,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
        "rope_parameters": {
            **{"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, conversions.ORIGINAL: 16384},
            **{"mscale": 1.0, "mscale_all_dim": 1.0, QUERY_GROWTH: 0.1},
        },
    },
    conversions=(
        conversions.activation("hidden_act"),
        Conversion(_read_rope, _write_rope),
        conversions.sliding_window(),
        conversions.dropouts(attn_dropout="attention_dropout"),
    ),
    last_resort=True,
    tokenizer=mistral.FAMILY.tokenizer,
    gguf=Gguf("mistral3", (SILU,), metadata=_gguf_growth, change=interleave_rope),
)
