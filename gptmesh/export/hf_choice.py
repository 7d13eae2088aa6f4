"""Which of transformers' architectures holds a model, and the refusal when none does."""

from typing import Any

from gptmesh.config import KEYS, SHAPE_KEYS, Config
from gptmesh.config.messages import show
from gptmesh.errors import InputError
from gptmesh.export.hf_architectures import ACTIVATIONS, GPT2, GPT_NEO, LLAMA, QWEN3, Architecture

# Any architecture holds these: as weights that are zero, scaled or repeated, or by a common name.
_ALWAYS_HELD = ("qkv_bias", "no_bias", "scale_attention", "share_parameters", "no_weight_tie")
# These change what a model computes or samples, but not its weights.
_BEHAVIOURS = ("mlm_training", "mask_documents", "entmax_sampling")


def has_query_bias(config: Config) -> bool:
    return config.qkv_bias and not config.no_bias


def choose_architecture(config: Config) -> Architecture:
    """Refuses a model with any option that the nearest architecture would lose."""
    architecture = _nearest(config)
    values = config.to_dict()
    if lost := _lost_keys(architecture, config):
        options = ", ".join(f'"{key}": {show(values[key])}' for key in lost)
        raise InputError(
            f"{config.source}: Hugging Face's nearest architecture, {architecture.model_type}, "
            f"cannot hold {options}. Export a savedmodel instead."
        )
    for key in filter(values.get, _BEHAVIOURS):
        raise InputError(
            f'{config.source}: Hugging Face\'s {architecture.model_type} has no "{key}". Export a '
            f"savedmodel, or add --set {key}=false to export the weights without it."
        )
    return architecture


def _nearest(config: Config) -> Architecture:
    if config.rotary_emb:
        return QWEN3 if config.qk_norm else LLAMA
    # GPT-2 has no local attention; GPT-Neo has no q, k or v bias.
    has_local = "local" in config.layer_attention
    if has_query_bias(config):
        return GPT_NEO if has_local and config.local_attention_radius < config.n_ctx else GPT2
    return GPT_NEO if has_local or not config.scale_attention else GPT2


def _lost_keys(architecture: Architecture, config: Config) -> list[str]:
    """A key that nothing here knows of is held at its default alone, so a new one is refused."""
    kinds = {"global"}
    if "attention_types" in architecture.settings or config.local_attention_radius >= config.n_ctx:
        kinds.add("local")
    held: dict[str, Any] = dict.fromkeys((*architecture.settings, *_ALWAYS_HELD), True)
    held |= {
        "attention_types": kinds.issuperset(config.layer_attention),
        "activation_function": config.activation_function in ACTIVATIONS,
        "n_kv_head": "n_kv_head" in held or config.kv_heads == config.n_head,
        "no_bias": config.no_bias or architecture is not QWEN3,
    }
    # Each has an effect only through another key.
    held |= dict.fromkeys(("local_attention_radius", "rotary_base", "moe_params"), True)
    return [
        key
        for key in SHAPE_KEYS
        if not held.get(key, getattr(config, key) == architecture.fixed.get(key, KEYS[key].default))
    ]
