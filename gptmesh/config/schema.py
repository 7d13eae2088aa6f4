"""Every config key, with its type, default and meaning."""

# ruff: noqa: RUF009  (`_key` returns a `dataclasses.field`, not a shared default.)

import dataclasses
import math
import pathlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from gptmesh.config.layout import check_layout, parse_layout, parse_mesh_shape
from gptmesh.config.messages import show, suggest
from gptmesh.config.validation import check_values
from gptmesh.config.value_types import (
    AttentionTypes,
    Count,
    DatasetRef,
    Datasets,
    Depth,
    Fraction,
    Listed,
    Name,
    NonNegative,
    Path,
    Positive,
    Size,
)
from gptmesh.errors import InputError

# The keys that fix what the weights are and what they compute, adapters aside.
SHAPE_KEYS = (
    "n_layer",
    "n_head",
    "n_embd",
    "n_ctx",
    "n_vocab",
    "attention_types",
    "local_attention_radius",
    "activation_function",
    "no_weight_tie",
    "scale_attention",
    "qkv_bias",
)
# Fixed within a run too, but a fine-tuning run chooses its own whatever its source had.
ADAPTER_KEYS = ("lora_rank", "lora_alpha")

_ACCURACIES = ("accuracy", "lambada_acc", "lambada_last_token_acc")
_METRICS = (
    *("loss", "perplexity", "bits_per_byte", "mean_logits", "lambada_log_ppl", "lambada_ppl"),
    *_ACCURACIES,
)


def _key(default: Any, description: str, section: str | None = None) -> Any:
    """A config key. One with a `section` starts that section of the reference page."""
    metadata = {"description": description, "section": section}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """All that decides a run. An instance is always valid: a bad value raises `InputError`."""

    n_layer: Depth = _key(4, "Number of transformer blocks.", "Shape")
    n_head: Size = _key(4, "Attention heads per block; divides `n_embd`.")
    n_embd: Size = _key(128, "Width of the residual stream. The MLP is four times as wide.")
    n_ctx: Size = _key(128, "Most tokens that the model sees at once.")
    n_vocab: Size | None = _key(None, "Vocabulary size: the data's if null; it may be larger.")

    attention_types: AttentionTypes | None = _key(
        None,
        'Patterns with repeat counts: `[[["global", "local"], 6]]` is 12 alternating layers. '
        "All global if null.",
        "Layers",
    )
    local_attention_radius: Size = _key(256, "Tokens that a local layer sees, its own included.")
    scale_attention: bool = _key(True, "Divide attention scores by √(head width), as GPT-2 does.")
    qkv_bias: bool = _key(True, "Give queries, keys and values a bias, as GPT-2 does.")
    activation_function: Literal["gelu", "gelu_exact", "relu", "silu"] = _key(
        "gelu", "The MLP's activation; `gelu` is the tanh form."
    )
    embed_dropout: Fraction = _key(0.0, "Dropout on the embeddings.")
    attn_dropout: Fraction = _key(0.0, "Dropout on the attention weights.")
    res_dropout: Fraction = _key(0.0, "Dropout on what attention and the MLP add to the stream.")
    no_weight_tie: bool = _key(False, "Give the output its own matrix, not the token embedding.")
    z_loss: NonNegative = _key(0.0, "Weight of the squared log-normalizer in the training loss.")

    init_std: Positive = _key(0.02, "Deviation of the initial weights.", "Initial weights")
    init_std_out: NonNegative | None = _key(
        None, "The same for output projections; `init_std` if null."
    )
    scale_by_depth: bool = _key(False, "Start output projections at 1/√`n_layer` of their scale.")
    scale_by_in: bool = _key(False, "Start projections at 1/√fan-in of their scale.")
    init_from: Name | None = _key(
        None, "Fine-tune from a run folder, or a Hugging Face name or folder."
    )
    lora_rank: Count = _key(0, "Above 0: train only low-rank adapters of this rank.")
    lora_alpha: Positive | None = _key(
        None, "Adapters are scaled by this over `lora_rank`; the rank if null."
    )

    opt_name: Literal["adam"] = _key("adam", "The optimizer: AdamW.", "Optimizer")
    lr: NonNegative = _key(6e-4, "Peak learning rate.")
    beta1: Fraction = _key(0.9, "Decay of the mean of gradients.")
    beta2: Fraction = _key(0.95, "Decay of the mean of squared gradients.")
    epsilon: Positive = _key(1e-8, "Added to the update's denominator.")
    weight_decay: NonNegative = _key(0.0, "Decoupled weight decay; never on gains or biases.")
    gradient_clipping: NonNegative | None = _key(
        1.0, "Largest global gradient norm; null or 0 turns clipping off."
    )
    bias_correction: bool = _key(True, "Correct Adam's means for their start at zero.")
    max_skipped_steps: Size = _key(10, "Non-finite updates in a row that stop the run.")

    train_steps: Count = _key(1000, "The step at which training ends.", "Schedule")
    warmup_steps: Count = _key(100, "Steps over which the rate rises linearly.")
    lr_decay: Literal["cosine", "linear", "none"] = _key(
        "cosine", "How the rate falls to a tenth of `lr`, counted from step 0."
    )
    lr_decay_end: Size | None = _key(None, "The step at which decay ends; `train_steps` if null.")

    datasets: Datasets = _key(
        (),
        "Each a prepared folder, a dataset config's path or name, or "
        "`[name, stitch, mode, weight]`; a mode is `chunks`, `documents_fixed`, "
        "`documents_random` or `slices`.",
        "Data",
    )
    dataset_mixing: Literal["weighted", "rotation"] = _key(
        "weighted", "Draw from several data sets by weight, or in a fixed rotation."
    )
    tokenizer: Name = _key(
        "bytes", "For `train --data`: `bytes`, `chars`, a `tokenizer.json` or a Hugging Face name."
    )
    eval_fraction: Fraction = _key(0.05, "For `train --data`: the share held out for validation.")
    eos_id: Count | None = _key(None, "The end-of-text id; the data's if null.")
    padding_id: Count | None = _key(None, "An id that is never scored; may exceed the vocabulary.")

    train_batch_size: Size = _key(16, "Sequences per update, over the whole mesh.", "Batches")
    eval_batch_size: Size = _key(16, "Sequences scored at once.")
    predict_batch_size: Size = _key(8, "Prompts continued at once.")
    tokens_per_mb_per_replica: Size | None = _key(
        None, "Cut each replica's batch into microbatches of this many tokens; whole if null."
    )

    mesh_shape: str | None = _key(
        None, 'Axes and sizes, such as `"x:2,y:2"`; chosen for the machine if null.', "Mesh"
    )
    layout: str | None = _key(None, 'Dimensions and their axes, such as `"batch:x,heads:y"`.')
    precision: Literal["float32", "bfloat16", "float16"] = _key(
        "float32", "Type of the activations. Weights stay float32."
    )
    recompute_grad: bool = _key(False, "Save memory by recomputing each block's activations.")

    model_path: Path = _key("", "The run folder; `runs/<config's name>` if empty.", "Run")
    seed: Count = _key(0, "Decides initial weights, dropout and the order of batches.")
    steps_per_checkpoint: Size = _key(1000, "Steps between checkpoints.")
    checkpoint_every_secs: Positive | None = _key(None, "Also save after this many seconds.")
    keep_checkpoints: Size = _key(10, "How many of the newest checkpoints to keep.")
    keep_checkpoint_every_hours: NonNegative = _key(
        2.0, "Also keep one checkpoint per this many hours; 0 turns that off."
    )
    log_every: Size = _key(10, "Steps between lines of `metrics.jsonl`.")
    log_every_secs: Positive | None = _key(None, "Also log after this many seconds.")
    log_grads: bool = _key(False, "Log figures for each variable.")

    eval_steps: Count | None = _key(
        None,
        "Most batches per evaluation; all if null; 0 turns evaluation during training off.",
        "Evaluation",
    )
    eval_every: Size | None = _key(None, "Steps between evaluations; at each checkpoint if null.")
    eval_every_secs: Positive | None = _key(None, "Also evaluate after this many seconds.")
    eval_tasks: Annotated[tuple[Literal["lambada"], ...], Listed] = _key(
        (), 'Tasks scored at each evaluation: `["lambada"]`.'
    )
    lambada_path: Name | None = _key(None, "LAMBADA's passages, as JSON Lines.")
    best_metric: Name = _key("loss", "The metric that picks the `best` checkpoint.")
    best_mode: Literal["min", "max"] | None = _key(
        None, "Which way is better; if null, `max` for accuracies and `min` for the rest."
    )
    early_stopping_patience: Size | None = _key(
        None, "Stop after this many evaluations with no improvement; never if null."
    )
    early_stopping_min_delta: NonNegative = _key(0.0, "The least change that is an improvement.")
    export_on_best: Literal["savedmodel", "hf"] | None = _key(
        None, "Export each new best checkpoint in this format."
    )

    predict_steps: Count = _key(0, "Above 0: sample at each checkpoint.", "Samples during training")
    sample_every: Size | None = _key(None, "Steps between samples.")
    sample_every_secs: Positive | None = _key(None, "Seconds between samples.")
    sample_prompts: Annotated[tuple[str, ...], Listed] = _key(("",), "The prompts to continue.")
    sample_tokens: Size = _key(100, "Most new tokens per sample.")

    model: Literal["GPT"] = _key("GPT", "The architecture.", "Accepted for GPT-Neo's configs")
    causal: Literal[True] = _key(True, "Attention looks only backwards.")
    iterations: Size = _key(100, "Steps per device loop on a TPU; no effect on results.")
    num_cores: Size | None = _key(None, "No effect: `mesh_shape` gives the number of devices.")
    ada_epsilon1: Positive = _key(1e-30, "Adafactor's first epsilon; no effect with `adam`.")
    ada_epsilon2: Positive = _key(1e-3, "Adafactor's second epsilon; no effect with `adam`.")

    # Not keys: what messages call this config, and the folder that holds its `dataset_configs/`.
    source: str = dataclasses.field(default="config", compare=False)
    config_dir: str | None = dataclasses.field(default=None, compare=False)

    def __post_init__(self) -> None:
        values = check_keys({key: getattr(self, key) for key in KEYS}, self.source)
        values["model_path"] = self.model_path or f"runs/{_config_name(self.source)}"
        for key, value in values.items():
            object.__setattr__(self, key, value)
        self._check_shape()
        self._check_evaluation()
        check_layout(self.layout_rules, self.mesh_axes, self._unpadded_sizes(), self.source)

    @classmethod
    def from_dict(
        cls, values: Mapping[str, Any], source: str = "config", config_dir: str | None = None
    ) -> "Config":
        return cls(**check_keys(values, source), source=source, config_dir=config_dir)

    def to_dict(self) -> dict[str, Any]:
        """Every key, as JSON holds it."""
        return {key: to_json(getattr(self, key)) for key in KEYS}

    def replace(self, **changes: Any) -> "Config":
        """A validated copy with some keys, or `source` or `config_dir`, changed."""
        source = changes.pop("source", self.source)
        config_dir = changes.pop("config_dir", self.config_dir)
        return self.from_dict(self.to_dict() | changes, source, config_dir)

    @property
    def layer_attention(self) -> tuple[str, ...]:
        """Each layer's kind of attention."""
        if self.attention_types is None:
            return ("global",) * self.n_layer
        return tuple(kind for kinds, repeats in self.attention_types for kind in kinds * repeats)

    @property
    def mesh_axes(self) -> dict[str, int]:
        return parse_mesh_shape(self.mesh_shape, self.source)

    @property
    def layout_rules(self) -> dict[str, str]:
        """The mesh axis of each dimension that the layout names."""
        return parse_layout(self.layout, self.source)

    @property
    def n_devices(self) -> int:
        return math.prod(self.mesh_axes.values())

    def shards(self, dimension: str) -> int:
        """Into how many slices the layout cuts a dimension."""
        axis = self.layout_rules.get(dimension)
        return 1 if axis is None else self.mesh_axes[axis]

    @property
    def higher_is_better(self) -> bool:
        """The direction of `best_metric`."""
        if self.best_mode is not None:
            return self.best_mode == "max"
        return any(part in _ACCURACIES for part in self.best_metric.split("/"))

    def _unpadded_sizes(self) -> dict[str, int]:
        return {
            "batch": self.train_batch_size,
            "sequence": self.n_ctx,
            "memory_length": self.n_ctx,
            "embed_sequence": self.n_ctx,
            "embd": self.n_embd,
            "heads": self.n_head,
            "features_per_head": self.n_embd // self.n_head,
            "intermediate_expanded": 4 * self.n_embd,
        }

    def _check_shape(self) -> None:
        if self.n_embd % self.n_head:
            raise InputError(
                f'{self.source}: "n_head" ({self.n_head}) does not divide "n_embd" '
                f"({self.n_embd}). Make the width a multiple of the number of heads."
            )
        if self.attention_types is not None:
            layers = sum(len(kinds) * repeats for kinds, repeats in self.attention_types)
            if layers != self.n_layer:
                raise InputError(
                    f'{self.source}: "attention_types" describes {layers} layers, but "n_layer" '
                    f'is {self.n_layer}. Change the repeat counts, or set "attention_types" to '
                    "null for global attention throughout."
                )
        if self.eos_id is not None and self.n_vocab is not None and self.eos_id >= self.n_vocab:
            raise InputError(
                f'{self.source}: "eos_id" ({self.eos_id}) lies outside the vocabulary. '
                f'Use an id below "n_vocab" ({self.n_vocab}).'
            )

    def _check_evaluation(self) -> None:
        if "lambada" in self.eval_tasks and self.lambada_path is None:
            raise InputError(
                f'{self.source}: "eval_tasks" holds "lambada", but "lambada_path" is not set. '
                "Set it to the file of passages."
            )
        # A slash joins a metric to one data set's name.
        if not set(self.best_metric.split("/")) & set(_METRICS):
            advice = suggest(self.best_metric, _METRICS, f"Use one of {', '.join(_METRICS)}.")
            raise InputError(
                f'{self.source}: "best_metric" is {show(self.best_metric)}, which is not a '
                f"metric. {advice}"
            )
        if self.best_metric in _METRICS and "lambada" in self.best_metric and not self.eval_tasks:
            raise InputError(
                f'{self.source}: "best_metric" is "{self.best_metric}", which is never measured. '
                'Add "lambada" to "eval_tasks".'
            )


KEYS = {field.name: field for field in dataclasses.fields(Config) if field.metadata}
_ANNOTATIONS = {key: field.type for key, field in KEYS.items()}


def check_keys(values: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Some of a config's keys, each checked alone and converted to the type `Config` holds."""
    return check_values(values, _ANNOTATIONS, source)


def to_json(value: Any) -> Any:
    """A key's value as JSON holds it."""
    if isinstance(value, DatasetRef):
        return value.to_json()
    return [to_json(item) for item in value] if isinstance(value, tuple) else value


def _config_name(source: str) -> str:
    # Not `stem`, which would cut a name such as "gpt-neo-1.3B" short.
    path = pathlib.PurePath(source)
    return path.stem if path.suffix.lower() in (".json", ".json5", ".jsonc") else path.name
