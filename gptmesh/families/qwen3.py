"""Qwen3: Llama with a norm on each head's queries and keys."""

from gptmesh.families import conversions, llama, qwen2
from gptmesh.families.family import TokenizerClass
from gptmesh.families.llama_cpp import NO_BIASES, SILU, Gguf

FAMILY = llama.FAMILY.derive(
    "qwen3",
    "Qwen3ForCausalLM",
    defaults=qwen2.DEFAULTS | {"head_dim": 128},
    fixed={"qk_norm": True},
    conversions=(*llama.USUAL, conversions.biases("attention_bias"), qwen2.WINDOW),
    tokenizer=TokenizerClass("Qwen2Tokenizer"),
    gguf=Gguf("qwen3", (SILU, NO_BIASES)),
)
