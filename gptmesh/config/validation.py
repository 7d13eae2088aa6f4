"""Checks keys one by one, and turns pydantic's complaints into one plain line."""

import functools
from collections.abc import Mapping
from typing import Any

import pydantic

from gptmesh.config.messages import show, suggest
from gptmesh.config.plugins import UNKNOWN_CHOICE
from gptmesh.errors import InputError, for_caller

_NESTED_FORMS = {
    "attention_types": '[[["global", "local"], 6]]',
    "rotary_scaling": '{"rope_type": "linear", "factor": 2}',
    "columns": "prompt=question,completion=answer",
    "chat_template_kwargs": '{"enable_thinking": false}',
    "datasets": '["folder", ["name", 25, "documents_random", 1.0]]',
}
# What transformers, TRL, Axolotl and nanoGPT call ours.
_OTHER_TRAINERS_KEYS = {
    theirs: ours
    for ours, names in {
        "lr": "learning_rate max_lr",
        "lr_decay": "lr_scheduler lr_scheduler_type",
        "warmup_steps": "warmup_iters warmup_ratio",
        "train_steps": "max_steps max_iters steps",
        "train_epochs": "num_train_epochs num_epochs epochs",
        "train_batch_size": "batch_size per_device_train_batch_size micro_batch_size",
        "tokens_per_mb_per_replica": "gradient_accumulation_steps",
        "gradient_clipping": "max_grad_norm grad_clip",
        "recompute_grad": "gradient_checkpointing",
        "opt_name": "optim optimizer",
        "beta1": "adam_beta1",
        "beta2": "adam_beta2",
        "epsilon": "adam_epsilon",
        "precision": "bf16 fp16 dtype",
        "n_ctx": "max_length max_seq_length sequence_len block_size max_position_embeddings",
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "n_embd": "hidden_size",
        "n_vocab": "vocab_size",
        "model_path": "output_dir out_dir",
        "init_from": "base_model model_name_or_path",
        "lora_rank": "lora_r r",
        "lora_targets": "target_modules lora_target_modules",
        "pack_examples": "packing sample_packing",
        "steps_per_checkpoint": "save_steps",
        "keep_checkpoints": "save_total_limit",
        "log_every": "logging_steps log_interval",
        "eval_every": "eval_interval",
    }.items()
    for theirs in names.split()
}
_EXPECTATIONS = {
    "tuple_type": "it should be a list",
    "too_short": "it has too few items",
    "too_long": "it has too many items",
    "missing": "it has too few items",
    "string_too_short": "it should not be empty",
    "bool_parsing": "it should be true or false",
    "bool_type": "it should be true or false",
    "int_parsing": "it should be a whole number",
    "int_type": "it should be a whole number",
    "int_from_float": "it should be a whole number",
    "float_parsing": "it should be a number",
    "float_type": "it should be a number",
}


@functools.cache
def _adapter(annotation: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(annotation)


def check_values(
    values: Mapping[str, Any],
    annotations: Mapping[str, Any],
    source: str,
    where_keys_are: str = "docs/config.md lists every key.",
) -> dict[str, Any]:
    """`values` converted to their keys' types."""
    checked, unknown = {}, []
    for key, value in values.items():
        if key not in annotations:
            ours = _OTHER_TRAINERS_KEYS.get(key, "")
            meant = ours if ours in annotations else str(key)
            advice = suggest(meant, annotations, f"Remove it; {where_keys_are}")
            raise InputError(f"{source}: unknown key {show(key)}. {advice}")
        try:
            checked[key] = _adapter(annotations[key]).validate_python(value)
        except pydantic.ValidationError as error:
            if error.errors()[0]["type"] != UNKNOWN_CHOICE:
                raise InputError(f"{source}: {_explain(key, error)}") from None
            unknown.append(_explain(key, error))  # One plug-in may have registered several parts.
    if unknown:
        raise InputError(
            f"{source}: {' '.join(unknown)} If a plug-in registers what is missing, load it with "
            f"{for_caller('--plugin FILE', 'an import, before this call')}."
        )
    return checked


def _explain(key: str, error: pydantic.ValidationError) -> str:
    fault = error.errors()[0]
    found = f'"{key}" {"holds" if fault["loc"] else "is"} {show(fault["input"])}'
    if fault["type"] == UNKNOWN_CHOICE:
        return f"{found}, which is not supported. {fault['ctx']['advice']}".strip()
    if fault["type"] == "literal_error":
        choices = fault["ctx"]["expected"].replace("'", '"').replace("True", "true")
        return f"{found}, which is not supported. Use {choices}."
    message = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    example = f" Write it like {_NESTED_FORMS[key]}." if key in _NESTED_FORMS else ""
    return f"{found}, but {_EXPECTATIONS.get(fault['type'], message)}.{example}"
