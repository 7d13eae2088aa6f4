"""The whole config: checking each key with a plain message, and the checks that span groups."""

import dataclasses
import functools
import math
import pathlib
from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema

from gptmesh.config.keys.data import DataKeys
from gptmesh.config.keys.mesh import MeshKeys
from gptmesh.config.keys.model import ModelKeys
from gptmesh.config.keys.objective import ObjectiveKeys
from gptmesh.config.keys.optimizer import OptimizerKeys
from gptmesh.config.keys.run import RunKeys
from gptmesh.config.layout import check_layout
from gptmesh.config.messages import show, suggest
from gptmesh.config.metric_names import higher_is_better
from gptmesh.config.plugins import UNKNOWN_CHOICE
from gptmesh.config.value_types import MIXERS
from gptmesh.errors import InputError, for_caller


@dataclasses.dataclass(frozen=True)
class Sources:
    """What the planner must know of the models that a config only names."""

    start_fits_bfloat16: bool = False  # The initial matrices lose nothing in bfloat16.
    teacher: "Config | None" = None
    teacher_fits_bfloat16: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(RunKeys, MeshKeys, DataKeys, OptimizerKeys, ObjectiveKeys, ModelKeys):
    """All that decides a run. An instance is always valid: a bad value raises `InputError`."""

    # Not a key: the folder that holds this config's `dataset_configs/`.
    config_dir: str | None = dataclasses.field(default=None, compare=False)
    sources: Sources = dataclasses.field(default=Sources(), compare=False, repr=False)
    # Not a key: `precision` holds what "auto" chose, which is for training steps alone.
    auto_precision: bool = dataclasses.field(default=False, compare=False)

    def __post_init__(self) -> None:
        values = check_keys({key: getattr(self, key) for key in KEYS}, self.source)
        values["model_path"] = self.model_path or f"runs/{_config_name(self.source)}"
        for key, value in values.items():
            object.__setattr__(self, key, value)
        self._check_needs()
        self._check_model()
        self._check_objective()
        self._check_optimizer()
        self._check_data()
        self._check_run(self.objective, self.rewards.to_json(), self.judges_answers)
        self._check_across_groups()
        check_layout(self.layout_rules, self.mesh_axes, self.dimension_sizes(), self.source)

    @classmethod
    def from_dict(
        cls, values: Mapping[str, Any], source: str = "config", config_dir: str | None = None
    ) -> "Config":
        return cls(**check_keys(values, source), source=source, config_dir=config_dir)

    def to_dict(self) -> dict[str, Any]:
        """Every key, as JSON holds it."""
        return {key: to_json(getattr(self, key)) for key in KEYS}

    def replace(self, **changes: Any) -> "Config":
        """A validated copy with some keys, or fields that are not keys, changed."""
        if "precision" in changes:
            changes.setdefault("auto_precision", False)
        not_keys = "source", "config_dir", "sources", "auto_precision"
        others = {x: changes.pop(x, getattr(self, x)) for x in not_keys}
        return type(self)(**check_keys(self.to_dict() | changes, others["source"]), **others)

    @property
    def judges_answers(self) -> bool:
        """Whether validation generates answers and scores them."""
        return self.objective == "grpo" or "answers" in self.eval_tasks

    @property
    def answers_in_validation(self) -> bool:
        """Whether validation answers prompts, to judge them or to compare with a teacher."""
        return self.judges_answers or self.is_on_policy

    @property
    def prompts_per_step(self) -> int:
        """Where training samples its answers."""
        return self.train_batch_size // self.answers_per_prompt

    @property
    def answer_tokens(self) -> int:
        """Most tokens of an answer that is judged."""
        return self.eval_max_tokens or (self.grpo_max_tokens if self.is_on_policy else 256)

    @property
    def higher_is_better(self) -> bool:
        """The direction of `best_metric`."""
        return higher_is_better(self.best_metric, self.best_mode, self.rewards.to_json())

    def dimension_sizes(self) -> dict[str, int]:
        """What an axis must divide to split each dimension. Those left out are padded to fit."""
        sizes = {
            "batch": self.train_batch_size,
            "sequence": self.n_ctx,
            "memory_length": self.n_ctx,
            "embed_sequence": self.n_ctx,
            "embd": self.n_embd,
            "heads": self.head_groups,
            "features_per_head": math.gcd(self.head_width, self.global_head_width),
            "intermediate_expanded": math.gcd(self.mlp_width, self.kv_shared_mlp_width),
        }
        return sizes | ({"experts": self.moe_params.moe_num_experts} if self.moe_layers else {})

    def _check_needs(self) -> None:
        for key, field in KEYS.items():
            for need in field.metadata["needs"]:
                is_set = getattr(self, key) not in (field.default, 0)  # 0 turns a key off.
                if need.refuses and is_set and not need.is_met(self):
                    self._refuse(
                        f'"{key}" has no effect without {need.what}. Set both, or neither.'
                    )

    def _check_across_groups(self) -> None:
        if self.eos_id is not None and self.n_vocab is not None and self.eos_id >= self.n_vocab:
            self._refuse(
                f'"eos_id" ({self.eos_id}) lies outside the vocabulary. '
                f'Use an id below "n_vocab" ({self.n_vocab}).'
            )
        if self.n_vocab is not None and max(self.lora_token_ids, default=0) >= self.n_vocab:
            self._refuse(
                f'"lora_token_ids" holds {max(self.lora_token_ids)}, outside the vocabulary. '
                f'Use ids below "n_vocab" ({self.n_vocab}).'
            )
        if self.is_on_policy:
            self._check_on_policy()
        for kind in MIXERS if self.mlm_training else ():
            if kind in self.layer_attention:
                self._refuse(
                    f'"mlm_training" needs the tokens ahead, which {kind} attention cannot see. '
                    'Turn it off, or change "attention_types".'
                )

    def _check_on_policy(self) -> None:
        if self.train_batch_size % self.answers_per_prompt:
            self._refuse(
                f'"train_batch_size" ({self.train_batch_size}) counts answers, so make it a '
                f'multiple of "grpo_generations" ({self.grpo_generations}).'
            )
        if self.objective == "grpo" and not self.rewards.to_json():
            self._refuse(
                '"objective": "grpo" needs "rewards". Name exact_match, last_number, valid_json, '
                "tool_call or a plug-in's."
            )
        for key in ("mlm_training", "entmax_sampling", "gradient_combination"):
            if getattr(self, key) != (default := KEYS[key].default):
                self._refuse(
                    f'"{key}" does not go with training on sampled answers. '
                    f"Set it to {show(default)}."
                )


KEYS = {field.name: field for field in dataclasses.fields(Config) if field.metadata}
# The keys that fix what the weights are and what they compute, adapters aside.
SHAPE_KEYS = tuple(key for key, field in KEYS.items() if field.metadata.get("of_model"))
TUNABLE_KEYS = tuple(key for key in SHAPE_KEYS if KEYS[key].metadata["tunable"])
# Fixed within a run, but a fine-tuning run chooses its own whatever its source had.
ADAPTER_KEYS = ("lora_rank", "lora_alpha", "lora_targets", "lora_token_ids", "train_embeddings")
_ANNOTATIONS: dict[str, Any] = {key: field.type for key, field in KEYS.items()}


def columns_given(columns: Any, text_key: str | None, source: str) -> dict[str, str]:
    """The value of `columns`, with a text key as short for its `text`."""
    roles: dict[str, str] = check_keys({"columns": columns}, source)["columns"].to_json()
    if text_key and text_key != "text" and roles.setdefault("text", text_key) != text_key:
        raise InputError(f"{source}: names the text, and so does the text key. Drop one.")
    return roles


def to_json(value: Any) -> Any:
    """A key's value as JSON holds it."""
    if hasattr(value, "to_json"):
        return value.to_json()
    return [to_json(item) for item in value] if isinstance(value, tuple) else value


def json_schema() -> dict[str, Any]:
    """For editors. It describes each key alone, without the rules that span keys."""
    schemas, shared = TypeAdapter.json_schemas(
        [(key, "validation", TypeAdapter(kind)) for key, kind in _ANNOTATIONS.items()]
    )
    properties = {
        key: schemas[key, "validation"]
        | {"description": field.metadata["description"], "default": to_json(field.default)}
        for key, field in KEYS.items()
    }
    return {
        "$schema": GenerateJsonSchema.schema_dialect,
        "title": "gptmesh config",
        "type": "object",
        "properties": {"$schema": {"type": "string"}, **properties},
        "additionalProperties": False,
        **shared,
    }


def _config_name(source: str) -> str:
    # Not `stem`, which would cut a name such as "gpt-neo-1.3B" short.
    path = pathlib.PurePath(source)
    return path.stem if path.suffix.lower() in (".json", ".json5", ".jsonc") else path.name


_NESTED_FORMS = {
    "attention_types": '[[["global", "local"], 6]]',
    "rotary_scaling": '{"rope_type": "linear", "factor": 2}',
    "columns": "prompt=question,completion=answer",
    "chat_template_kwargs": '{"enable_thinking": false}',
    "rewards": "last_number,valid_json=0.5",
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
        "rewards": "reward_funcs reward_weights",
        "grpo_generations": "num_generations",
        "grpo_max_tokens": "max_completion_length",
    }.items()
    for theirs in names.split()
}
_EXPECTATIONS = {
    "tuple_type": "it should be a list",
    "too_long": "it has too many items",
    "string_too_short": "it should not be empty",
    **dict.fromkeys(["too_short", "missing"], "it has too few items"),
    **dict.fromkeys(["bool_parsing", "bool_type"], "it should be true or false"),
    **dict.fromkeys(["int_parsing", "int_type", "int_from_float"], "it should be a whole number"),
    **dict.fromkeys(["float_parsing", "float_type"], "it should be a number"),
}


@functools.cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)


def check_keys(values: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Some of a config's keys, each checked alone and converted to the type `Config` holds."""
    return check_values(values, _ANNOTATIONS, source)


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
        except ValidationError as error:
            if error.errors()[0]["type"] != UNKNOWN_CHOICE:
                raise InputError(f"{source}: {_explain(key, error)}") from None
            unknown.append(_explain(key, error))  # One plug-in may have registered several parts.
    if unknown:
        raise InputError(
            f"{source}: {' '.join(unknown)} If a plug-in registers what is missing, load it with "
            f"{for_caller('--plugin FILE', 'an import, before this call')}."
        )
    return checked


def _explain(key: str, error: ValidationError) -> str:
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
