"""Mistral: Llama with a sliding window on every layer."""

from gptmesh.families import conversions, llama
from gptmesh.families.family import TokenizerClass

FAMILY = llama.FAMILY.derive(
    "mistral",
    "MistralForCausalLM",
    defaults={
        "num_key_value_heads": 8,
        "intermediate_size": 14336,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    },
    conversions=(*llama.USUAL, conversions.sliding_window()),
    tokenizer=TokenizerClass(is_forced=True),
    gguf=llama.GGUF,
)
