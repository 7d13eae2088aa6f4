"""GPT-2 and DistilGPT2."""

from gptmesh.families import conversions
from gptmesh.families.family import Family, TokenizerClass
from gptmesh.families.llama_cpp import GELU, JOINED_QKV, Gguf

GGUF = Gguf("gpt2", (GELU,), JOINED_QKV)

FAMILY = Family(
    "gpt2",
    "GPT2LMHeadModel",
    defaults={
        "n_layer": 12,
        "n_head": 12,
        "n_embd": 768,
        "n_positions": 1024,
        "vocab_size": 50257,
        "layer_norm_epsilon": 1e-5,
        "activation_function": "gelu_new",
        "scale_attn_weights": True,
        "tie_word_embeddings": True,
    },
    keys={
        "n_layer": "n_layer",
        "n_head": "n_head",
        "n_embd": "n_embd",
        "n_inner": "n_inner",
        "n_ctx": "n_positions",
        "n_vocab": "vocab_size",
        "norm_epsilon": "layer_norm_epsilon",
        "scale_attention": "scale_attn_weights",
    },
    fixed={},
    conversions=(
        conversions.activation("activation_function"),
        conversions.dropouts(
            embed_dropout="embd_pdrop", attn_dropout="attn_pdrop", res_dropout="resid_pdrop"
        ),
    ),
    names={
        "wte": "wte",
        "wpe": "wpe",
        "norm_1": "ln_1",
        "attn/q": "attn.c_attn",
        "attn/k": "attn.c_attn",
        "attn/v": "attn.c_attn",
        "attn/o": "attn.c_proj",
        "norm_2": "ln_2",
        "mlp/c_fc": "mlp.c_fc",
        "mlp/c_proj": "mlp.c_proj",
        "ln_f": "ln_f",
    },
    prefix="transformer.",
    block="h",
    inputs_first=True,
    context_names=("n_ctx",),
    tokenizer=TokenizerClass("GPT2Tokenizer"),
    gguf=GGUF,
)
