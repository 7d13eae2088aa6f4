"""OLMo 3: OLMo 2 with three local layers in four. Only the global ones stretch RoPE."""

import dataclasses

from gptmesh.config import Config
from gptmesh.families import conversions, olmo2
from gptmesh.families.family import Conversion, HfConfig, Values
from gptmesh.families.llama_cpp import PERIODIC, Limit, periodic_windows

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


_ONE_BASE = Limit(
    "rotary_base_local",
    lambda config: config.rotary_base_local in (None, config.rotary_base),
    'gives every layer the "rotary_base"',
)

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
    gguf=dataclasses.replace(
        olmo2.GGUF, limits=(*olmo2.GGUF.limits, PERIODIC, _ONE_BASE), metadata=periodic_windows
    ),
)
