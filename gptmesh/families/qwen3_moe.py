"""Qwen3's mixtures of experts, in which some layers may keep a plain MLP."""

from gptmesh.config import Config
from gptmesh.families import conversions, llama, qwen3
from gptmesh.families.family import Conversion, HfConfig, Values
from gptmesh.families.llama_cpp import NO_BIASES, SILU, Gguf, Limit


def _read_sparse_layers(theirs: HfConfig, ours: Values) -> Values:
    dense, step = theirs.raw("mlp_only_layers") or [], theirs.get("decoder_sparse_step")
    if not isinstance(dense, list):
        theirs.refuse("mlp_only_layers", "a list of layers there")
    return {"moe_layers": [i for i in ours["moe_layers"] if i not in dense and (i + 1) % step == 0]}


def _write_sparse_layers(config: Config) -> Values:
    return {"mlp_only_layers": [i for i in range(config.n_layer) if i not in config.moe_layers]}


_ALL_SPARSE = Limit(
    "moe_layers",
    lambda config: len(config.moe_layers) == config.n_layer,
    "has experts in every layer",
)
_RESCALED = Limit(
    "moe_params", lambda config: config.moe_params.moe_normalize, 'always has "moe_normalize" on'
)

FAMILY = qwen3.FAMILY.derive(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    defaults={
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "head_dim": None,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_experts": 128,
        "moe_intermediate_size": 768,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
        "output_router_logits": False,
        "router_aux_loss_coef": 0.001,
    },
    conversions=(
        *llama.USUAL,
        conversions.biases("attention_bias"),
        conversions.sliding_window("use_sliding_window"),
        conversions.experts("num_experts", "moe_intermediate_size", "norm_topk_prob"),
        Conversion(_read_sparse_layers, _write_sparse_layers),
    ),
    names={
        "moe/router": "mlp.gate",
        "moe/w_gate": "mlp.experts.{expert}.gate_proj",
        "moe/w_in": "mlp.experts.{expert}.up_proj",
        "moe/w_out": "mlp.experts.{expert}.down_proj",
    },
    tokenizer=qwen3.FAMILY.tokenizer,
    gguf=Gguf("qwen3moe", (SILU, NO_BIASES, _ALL_SPARSE, _RESCALED)),
)
