"""OLMo 2: Llama with its norms on the outputs, and on all heads of queries and of keys."""

from gptmesh.families import conversions, llama
from gptmesh.families.family import TokenizerClass
from gptmesh.families.llama_cpp import NO_BIASES, SILU, WHOLE_HEADS, Gguf

GGUF = Gguf("olmo2", (SILU, NO_BIASES, WHOLE_HEADS), needs_head=True)

FAMILY = llama.FAMILY.derive(
    "olmo2",
    "Olmo2ForCausalLM",
    defaults={"vocab_size": 50304, "rms_norm_eps": 1e-5},
    fixed={"qk_norm": True, "qk_norm_across_heads": True, "norm_placement": "output"},
    conversions=(*llama.USUAL, conversions.biases("attention_bias")),
    names={"norm_1_out": "post_attention_layernorm", "norm_2_out": "post_feedforward_layernorm"},
    tokenizer=TokenizerClass(is_forced=True),
    gguf=GGUF,
)
