"""Qwen3: Llama with a norm on each head's queries and keys."""

from gptmesh.families import conversions, llama, qwen2

FAMILY = llama.FAMILY.derive(
    "qwen3",
    "Qwen3ForCausalLM",
    defaults=qwen2.DEFAULTS | {"head_dim": 128},
    fixed={"qk_norm": True},
    conversions=(*llama.USUAL, conversions.biases("attention_bias"), qwen2.WINDOW),
)
