"""OLMo 3: OLMo 2 with three local layers in four. Only the global ones stretch RoPE."""

from gptmesh.config import Config
from gptmesh.families import conversions, olmo2
from gptmesh.families.family import Conversion, HfConfig, Values

_BASE = 5e5


def _read_rope(theirs: HfConfig, ours: Values) -> Values:
    if theirs.raw("rope_theta") != _BASE and not theirs.raw("rope_parameters"):
        # transformers 4 gives it to the local layers too, and 5 does not.
        theirs.refuse("rope_theta", '"rope_parameters" for each kind of layer')
    bases = theirs.raw("rope_theta"), _BASE
    return conversions.read_rope_by_kind(theirs, ours, conversions.SCALINGS, bases)


def _write_rope(config: Config) -> Values:
    """In transformers 4's form, which more programs read, where that means the same to 5."""
    if config.rotary_base == _BASE and config.rotary_base_local in (None, _BASE):
        return {"rope_theta": _BASE, **conversions.write_scaling(config, conversions.SCALINGS)}
    return conversions.rope_by_kind(conversions.SCALINGS).write(config)


FAMILY = olmo2.FAMILY.derive(
    "olmo3",
    "Olmo3ForCausalLM",
    defaults={"rope_theta": _BASE, "sliding_window": 4096},
    conversions=(
        conversions.activation("hidden_act"),
        conversions.layer_kinds(
            ("global", "local"), lambda _, i: "local" if i % 4 < 3 else "global"
        ),
        Conversion(_read_rope, _write_rope),
        conversions.biases("attention_bias"),
        conversions.dropouts(attn_dropout="attention_dropout"),
    ),
    last_resort=True,
    tokenizer=olmo2.FAMILY.tokenizer,
)
