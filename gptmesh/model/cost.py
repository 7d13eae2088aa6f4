"""What a training step costs, from the config alone."""

from gptmesh.config import Config
from gptmesh.model.weights import count_parameters

FLOAT_BYTES = 4


def flops_per_token(config: Config) -> float:
    """The useful arithmetic of training: none that is recomputed, masked or for frozen weights."""
    assert config.n_vocab is not None
    width, n_ctx = config.n_embd, config.n_ctx
    in_products = 12 * config.n_layer * width**2 + config.n_vocab * width
    if config.lora_rank:
        products = 4 * in_products + 6 * count_parameters(config, trainable_only=True)
    else:
        products = 6 * in_products
    radius = min(config.local_attention_radius, n_ctx)
    keys_seen = {"global": n_ctx / 2, "local": radius - radius**2 / (2 * n_ctx)}
    return products + 12 * width * sum(keys_seen[kind] for kind in config.layer_attention)


def activation_bytes_per_token(config: Config) -> int:
    """In widths: a block keeps 10 for its backward pass, and needs about 16 more during it."""
    kept = config.n_layer + 10 if config.recompute_grad else 10 * config.n_layer
    return (kept + 16) * config.n_embd * FLOAT_BYTES


def gradient_bytes(config: Config) -> int:
    return count_parameters(config, trainable_only=True) * FLOAT_BYTES


def state_bytes(config: Config, replicas: int) -> int:
    """Weights, two slots, and each replica's gradients."""
    return count_parameters(config) * FLOAT_BYTES + (2 + replicas) * gradient_bytes(config)
