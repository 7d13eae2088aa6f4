"""The objectives. A file's name is its value of the key `objective`, and it defines `OBJECTIVE`."""

import importlib
from collections.abc import Sequence

from gptmesh.config import SHAPE_KEYS, Config
from gptmesh.config.plugins import registered
from gptmesh.errors import InputError
from gptmesh.model.decoder import decoder_of
from gptmesh.model.lazy import Tensor, ops
from gptmesh.model.objective import Microbatch, Objective

# How the trained model is held and split, which goes for the second one too.
_SHARED_KEYS = (
    *("mesh_shape", "layout", "train_batch_size", "n_ctx", "precision", "n_vocab"),
    *("split_weights", "offload", "mask_documents", "eos_id", "tokens_per_mb_per_replica"),
    "pipeline_interleave",
)


class _PlugIn(Objective):
    """A plug-in's function of logits and labels."""

    needs_whole_logits = True

    def loss(self, batch: Microbatch) -> Sequence[Tensor]:
        function = registered("objective")[self.config.objective]
        hidden, table, head, ids = batch.model
        return ops.custom_loss(function, hidden, table, batch.labels, batch.weight, head, ids)


def objective_of(config: Config) -> Objective:
    if config.objective in registered("objective"):
        return _PlugIn(config)
    return importlib.import_module(f"{__name__}.{config.objective}").OBJECTIVE(config)


def needs_second_model(config: Config) -> bool:
    """With adapters, the run's start is the trained model without them, and needs no copy."""
    reference = objective_of(config).reference
    return reference == "teacher" or (reference == "start" and not config.lora_rank)


def can_share_prompts(config: Config) -> bool:
    """Whether sampled answers may share their prompt's tokens. A teacher reads the same rows."""
    teacher = config.sources.teacher
    if config.teacher and not (
        teacher and decoder_of(placed_beside(teacher, config)).can_share_prefixes
    ):
        return False
    return decoder_of(config).can_share_prefixes


def placed_beside(second: Config, config: Config) -> Config:
    """The second model's config on the trained model's mesh, with its vocabulary."""
    if second.n_ctx < config.n_ctx and not second.rotary_emb:
        raise InputError(
            f'{config.source}: "n_ctx" is {config.n_ctx}, but the "teacher" has '
            f"{second.n_ctx} positions. Lower it."
        )
    values = {key: getattr(second, key) for key in SHAPE_KEYS}
    values |= {key: getattr(config, key) for key in _SHARED_KEYS}
    # A copy of the run's start is not rounded, or the two would differ before any training.
    values["weight_dtype"] = config.weight_dtype if config.teacher else "auto"
    values["round_experts"] = config.round_experts
    return Config.from_dict(values, f'the "teacher" of {config.source}')
