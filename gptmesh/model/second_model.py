"""The frozen model that an objective compares with: a teacher, or DPO's reference."""

from gptmesh.config import SHAPE_KEYS, Config
from gptmesh.errors import InputError

# How the trained model is held and split, which goes for the second one too.
_SHARED_KEYS = (
    *("mesh_shape", "layout", "train_batch_size", "n_ctx", "precision", "n_vocab"),
    *("split_weights", "offload", "mask_documents", "eos_id", "tokens_per_mb_per_replica"),
)


def needs_second_model(config: Config) -> bool:
    """With adapters, DPO's reference is the trained model without them."""
    return config.objective == "distill" or (config.objective == "dpo" and not config.lora_rank)


def placed_beside(second: Config, config: Config) -> Config:
    """The second model's config on the trained model's mesh, with its vocabulary."""
    if second.n_ctx < config.n_ctx and not second.rotary_emb:
        raise InputError(
            f'{config.source}: "n_ctx" is {config.n_ctx}, but the "teacher" has '
            f"{second.n_ctx} positions. Lower it."
        )
    values = {key: getattr(second, key) for key in SHAPE_KEYS}
    values |= {key: getattr(config, key) for key in _SHARED_KEYS}
    # Rounding DPO's reference alone would give rewards before any training.
    values["weight_dtype"] = config.weight_dtype if config.teacher else "auto"
    return Config.from_dict(values, f'the "teacher" of {config.source}')
