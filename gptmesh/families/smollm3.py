"""SmolLM3: Llama in which every fourth layer has no RoPE."""

from gptmesh.config import Config
from gptmesh.families import conversions, llama
from gptmesh.families.family import Conversion, HfConfig, Values
from gptmesh.families.llama_cpp import NO_BIASES, SILU, Gguf, Limit, interleave_rope


def _read_nope(theirs: HfConfig, ours: Values) -> Values:
    # Despite its name, their list has a 1 for each layer that does use RoPE.
    layers, turns = range(ours["n_layer"]), theirs.raw("no_rope_layers")
    if turns is None:
        turns = [(layer + 1) % theirs.get("no_rope_layer_interval") for layer in layers]
    if not isinstance(turns, list) or len(turns) < len(layers):
        theirs.refuse("no_rope_layers", "a 0 or a 1 for each layer")
    return {"no_rotary_layers": [layer for layer in layers if not turns[layer]]}


def _write_nope(config: Config) -> Values:
    return {
        "no_rope_layers": [int(i not in config.no_rotary_layers) for i in range(config.n_layer)]
    }


def _is_local(_: HfConfig, ours: Values, layer: int) -> bool:
    return layer in ours["no_rotary_layers"]


_EVERY_FOURTH = Limit(
    "no_rotary_layers",
    lambda config: config.no_rotary_layers == tuple(range(3, config.n_layer, 4)),
    "leaves RoPE out of every fourth layer, and no other",
)

FAMILY = llama.FAMILY.derive(
    "smollm3",
    "SmolLM3ForCausalLM",
    defaults={
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "hidden_size": 2048,
        "max_position_embeddings": 32768,
        "vocab_size": 128256,
        "rope_theta": 2e6,
        "no_rope_layer_interval": 4,
        "use_sliding_window": False,
        "tie_word_embeddings": True,
    },
    conversions=(
        *llama.USUAL,
        conversions.biases("attention_bias", "mlp_bias"),
        Conversion(_read_nope, _write_nope),
        conversions.sliding_window("use_sliding_window", _is_local),
    ),
    gguf=Gguf("smollm3", (SILU, NO_BIASES, _EVERY_FOURTH), change=interleave_rope),
)
