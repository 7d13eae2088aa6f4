"""The architectures of transformers that we read and write, and what each can hold."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple


class Setting(NamedTuple):
    """A key of their `config.json`, and its value where a file leaves it out."""

    name: str
    default: Any


@dataclasses.dataclass(frozen=True)
class Architecture:
    model_type: str
    class_name: str
    # Our keys that it has a setting for.
    settings: Mapping[str, Setting]
    dropouts: Mapping[str, str]
    # Our keys that it has one value for, where that is not our default.
    fixed: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # Whether it divides scores by √(head width); None if a setting says.
    scales_scores: bool | None = True
    # Their settings that turn on the attention's biases, then the MLP's.
    bias_switches: tuple[str, ...] = ()

    @property
    def is_llama_style(self) -> bool:
        return "rotary_emb" in self.fixed


GPT2 = Architecture(
    "gpt2",
    "GPT2LMHeadModel",
    settings={
        "n_layer": Setting("n_layer", 12),
        "n_head": Setting("n_head", 12),
        "n_embd": Setting("n_embd", 768),
        "n_inner": Setting("n_inner", None),
        "n_ctx": Setting("n_positions", 1024),
        "n_vocab": Setting("vocab_size", 50257),
        "norm_epsilon": Setting("layer_norm_epsilon", 1e-5),
        "activation_function": Setting("activation_function", "gelu_new"),
        "scale_attention": Setting("scale_attn_weights", True),
    },
    dropouts={
        "embed_dropout": "embd_pdrop",
        "attn_dropout": "attn_pdrop",
        "res_dropout": "resid_pdrop",
    },
    scales_scores=None,
)
GPT_NEO = Architecture(
    "gpt_neo",
    "GPTNeoForCausalLM",
    settings={
        "n_layer": Setting("num_layers", 24),
        "n_head": Setting("num_heads", 16),
        "n_embd": Setting("hidden_size", 2048),
        "n_inner": Setting("intermediate_size", None),
        "n_ctx": Setting("max_position_embeddings", 2048),
        "n_vocab": Setting("vocab_size", 50257),
        "norm_epsilon": Setting("layer_norm_epsilon", 1e-5),
        "activation_function": Setting("activation_function", "gelu_new"),
        "attention_types": Setting("attention_types", [[["global", "local"], 12]]),
        "local_attention_radius": Setting("window_size", 256),
    },
    dropouts={
        "embed_dropout": "embed_dropout",
        "attn_dropout": "attention_dropout",
        "res_dropout": "resid_dropout",
    },
    scales_scores=False,
)
LLAMA = Architecture(
    "llama",
    "LlamaForCausalLM",
    settings={
        "n_layer": Setting("num_hidden_layers", 32),
        "n_head": Setting("num_attention_heads", 32),
        "n_kv_head": Setting("num_key_value_heads", None),
        "n_embd": Setting("hidden_size", 4096),
        "n_inner": Setting("intermediate_size", 11008),
        "n_ctx": Setting("max_position_embeddings", 2048),
        "n_vocab": Setting("vocab_size", 32000),
        "norm_epsilon": Setting("rms_norm_eps", 1e-6),
        "activation_function": Setting("hidden_act", "silu"),
        "rotary_base": Setting("rope_theta", 10000.0),
    },
    dropouts={"attn_dropout": "attention_dropout"},
    fixed={"rotary_emb": True, "rms_norm": True, "mlp_glu": True},
    bias_switches=("attention_bias", "mlp_bias"),
)
QWEN3 = Architecture(
    "qwen3",
    "Qwen3ForCausalLM",
    settings={
        **LLAMA.settings,
        "n_kv_head": Setting("num_key_value_heads", 32),
        "n_inner": Setting("intermediate_size", 22016),
        "n_ctx": Setting("max_position_embeddings", 32768),
        "n_vocab": Setting("vocab_size", 151936),
    },
    dropouts=LLAMA.dropouts,
    fixed={**LLAMA.fixed, "qk_norm": True},
    bias_switches=("attention_bias",),
)
ARCHITECTURES = {known.model_type: known for known in (GPT2, GPT_NEO, LLAMA, QWEN3)}

# Each of ours, with their names for it. The first is the one that we write.
# Their `leaky_relu` is left out, since it has another slope.
ACTIVATIONS = {
    "gelu": ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"),
    "gelu_exact": ("gelu", "gelu_python"),
    "quick_gelu": ("quick_gelu",),
    "relu": ("relu",),
    "relu6": ("relu6",),
    "squared_relu": ("relu2",),
    "silu": ("silu", "swish"),
    "swish": ("swish",),
    "hard_swish": ("hardswish",),
    "mish": ("mish",),
    "sigmoid": ("sigmoid",),
    "tanh": ("tanh",),
    "identity": ("linear",),
}
