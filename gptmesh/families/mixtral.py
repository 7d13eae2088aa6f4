"""Mixtral: Mistral whose every MLP is a mixture of experts."""

import dataclasses

from gptmesh.families import conversions, llama, mistral

FAMILY = mistral.FAMILY.derive(
    "mixtral",
    "MixtralForCausalLM",
    defaults={
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "output_router_logits": False,
        "router_aux_loss_coef": 0.001,
    },
    keys={"n_inner": None},
    conversions=(
        *mistral.FAMILY.conversions,
        conversions.experts("num_local_experts", "intermediate_size"),
    ),
    names={
        "moe/router": "block_sparse_moe.gate",
        "moe/w_gate": "block_sparse_moe.experts.{expert}.w1",
        "moe/w_out": "block_sparse_moe.experts.{expert}.w2",
        "moe/w_in": "block_sparse_moe.experts.{expert}.w3",
    },
    tokenizer=mistral.FAMILY.tokenizer,
    gguf=dataclasses.replace(
        llama.GGUF,
        metadata=lambda config: {"feed_forward_length": config.moe_params.moe_hidden_size},
    ),
)
