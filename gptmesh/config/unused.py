"""Keys that have no effect: on a command, or beside the values of other keys."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence

from gptmesh.config.keys.data import READING_KEYS, DataKeys
from gptmesh.config.keys.mesh import MeshKeys
from gptmesh.config.keys.optimizer import OptimizerKeys
from gptmesh.config.keys.run import RunKeys
from gptmesh.config.loading import ConfigValues, parse_overrides
from gptmesh.config.schema import KEYS, Config

logger = logging.getLogger(__name__)


def _keys(*groups: type) -> set[str]:
    return {field.name for group in groups for field in dataclasses.fields(group)}


_RUN = _keys(RunKeys) - {"model_path"}
# What `eval` reads of those. With --watch it also keeps the best weights.
_EVALUATION = {"eval_steps", "eval_tasks", "lambada_path", "seed"}
_BEST = {"best_metric", "best_mode", "export_on_best"}
_DROPOUT = {"embed_dropout", "attn_dropout", "res_dropout"}
_INITIALIZATION = {"init_from", "init_std", "init_std_out", "scale_by_depth", "scale_by_in"}
_LOSS = {"objective", "z_loss", "entmax_loss"}
_RAW_TEXT = {"tokenizer", "eval_fraction", "new_tokens"}
_RATES = {"lr", "muon_lr", "beta2", "epsilon", "weight_decay", "warmup_steps", "lr_decay"}
# `split_weights` and `offload` also say where the weights lie during inference.
_TRAINING = _RUN | _RAW_TEXT | _LOSS | _keys(OptimizerKeys) - {"split_weights", "offload"}
_BATCHES = _keys(DataKeys) - {"eos_id", "mlm_training", "chat_template", "chat_template_kwargs"}
_ROWS = {"datasets", "pack_examples"}

_UNUSED = {
    "eval": (_TRAINING | _DROPOUT | {"predict_batch_size"}) - _EVALUATION - _BEST,
    "predict": _TRAINING | _DROPOUT | _INITIALIZATION | _ROWS | {"eval_batch_size"},
    "chat": _TRAINING
    | _DROPOUT
    | _INITIALIZATION
    | _ROWS.union(READING_KEYS)
    | {"eval_batch_size", "predict_batch_size"},
    "load": _TRAINING | _DROPOUT | _INITIALIZATION | _ROWS | {"columns", "preferred_shape"},
    "keras_layer": _TRAINING - {"seed"}
    | _BATCHES
    | {"chat_template", "chat_template_kwargs", "tf32"},
    "export": _RUN | _BATCHES | _INITIALIZATION | _keys(OptimizerKeys, MeshKeys),
    "plan": _RUN | _RATES | _INITIALIZATION - {"init_from"} | {"tf32"},
}


def warn_of_unused_keys(command: str, overrides: Sequence[str]) -> None:
    for key in parse_overrides(overrides):
        if key in _UNUSED.get(command, ()):
            logger.warning('"%s" has no effect on %s.', key, command)


# Keys, what they need in order to have an effect, and whether a config has that.
_CONDITIONAL: list[tuple[str, str, Callable[[Config], object]]] = [
    ("lr_decay_share", '"lr_decay": "wsd"', lambda c: c.lr_decay == "wsd"),
    ("lr_decay_end lr_final_share", 'an "lr_decay"', lambda c: c.lr_decay != "none"),
    ("muon_lr muon_momentum muon_steps", "Muon", lambda c: c.opt_name == "muon"),
    ("ada_epsilon1 ada_epsilon2", "Adafactor", lambda c: c.opt_name == "adafactor"),
    ("beta2 epsilon bias_correction", "AdamW", lambda c: c.opt_name in ("adam", "muon")),
    ("beta1", "a built-in optimizer", lambda c: c.opt_name in ("adam", "muon", "adafactor")),
    (
        "mlm_mask_id mlm_mask_prob mlm_same_token_prob mlm_random_token_prob mlm_cls_token_id "
        "mlm_mask_ignore_ids",
        '"mlm_training"',
        lambda c: c.mlm_training,
    ),
    ("moe_params", '"moe_layers"', lambda c: c.moe_layers),
    ("lora_alpha lora_token_ids train_embeddings", '"lora_rank"', lambda c: c.lora_rank),
    ("rotary_base", '"rotary_emb"', lambda c: c.rotary_emb),
    (
        "local_attention_radius rotary_base_local",
        'a local layer in "attention_types"',
        lambda c: "local" in c.layer_attention,
    ),
    (
        "num_mem_kv attn_dropout",
        'a global or local layer in "attention_types"',
        lambda c: {"global", "local"} & set(c.layer_attention),
    ),
    (
        "init_std init_std_out scale_by_depth scale_by_in",
        'random initial weights, and "init_from" gives others',
        lambda c: not c.init_from,
    ),
    ("shuffle_input_filenames", '"input_fn": "sequential_input"', lambda c: c.reads_in_order),
    ("dataset_mixing", '"input_fn": "generic_text"', lambda c: not c.reads_in_order),
    (
        "sample_prompts sample_tokens",
        '"sample_every" or "predict_steps"',
        lambda c: c.asks_for_samples,
    ),
    ("eval_every eval_every_secs", '"eval_steps" other than 0', lambda c: c.eval_steps != 0),
    ("early_stopping_min_delta", '"early_stopping_patience"', lambda c: c.early_stopping_patience),
    ("lambada_path", '"lambada" in "eval_tasks"', lambda c: c.eval_tasks),
]


def keys_without_effect(given: ConfigValues, config: Config) -> Iterator[str]:
    """A note for each key that the user set in vain. GPT-Neo's configs have some, so no error."""
    chosen = given.overridden if given.is_run_folder else given.values
    for keys, needed, has_it in _CONDITIONAL:
        idle = [k for k in keys.split() if k in chosen and getattr(config, k) != KEYS[k].default]
        if idle and not has_it(config):
            names, verb = ", ".join(f'"{key}"' for key in idle), "have" if idle[1:] else "has"
            yield f"{names} {verb} no effect: that needs {needed}."
    weights = {ref.weight for ref in config.datasets}
    if len(weights) > 1 and (config.dataset_mixing == "rotation" or config.reads_in_order):
        yield 'The weights in "datasets" have no effect: the data sets are not drawn at random.'
