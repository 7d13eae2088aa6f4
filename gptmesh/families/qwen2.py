"""Qwen2 and Qwen2.5: Llama with a bias on q, k and v."""

from gptmesh.families import conversions, llama
from gptmesh.families.family import HfConfig, TokenizerClass, Values
from gptmesh.families.llama_cpp import SILU, WHOLE_HEADS, Gguf


def _is_local(theirs: HfConfig, _: Values, layer: int) -> bool:
    return theirs.raw("max_window_layers") == 0 or layer >= theirs.get("max_window_layers")


WINDOW = conversions.sliding_window("use_sliding_window", _is_local)
DEFAULTS = {
    "num_key_value_heads": 32,
    "intermediate_size": 22016,
    "max_position_embeddings": 32768,
    "vocab_size": 151936,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}

FAMILY = llama.FAMILY.derive(
    "qwen2",
    "Qwen2ForCausalLM",
    defaults=DEFAULTS,
    fixed={"no_bias": False, "qkv_bias": True, "attn_out_bias": False, "mlp_bias": False},
    conversions=(*llama.USUAL, WINDOW),
    tokenizer=TokenizerClass("Qwen2Tokenizer", is_forced=True),
    gguf=Gguf("qwen2", (SILU, WHOLE_HEADS)),
)
