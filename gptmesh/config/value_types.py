"""The kinds of value that a key can hold, as pydantic annotations."""

import dataclasses
import json
import logging
import os
from collections.abc import Callable
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, WithJsonSchema
from pydantic.json_schema import SkipJsonSchema

from gptmesh.config.messages import show
from gptmesh.config.plugins import Choice, modules_in

logger = logging.getLogger(__name__)

INT32_MAX = 2**31 - 1
_LONGEST_PATH = 4096
_OFF_VALUES: tuple[object, ...] = (None, False, "false", "0", "", [], (), {})


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    try:  # pydantic refuses "1e3" as an integer, and takes "0._1" for a number.
        return float(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError("it should be a number") from None


def _listed(value: Any) -> Any:
    """Lets `--set datasets=folder` do without brackets and quotes."""
    if value is None:
        return ()
    return (value,) if isinstance(value, str) else value


def _numbers(value: Any) -> Any:
    """One number stands for a list of one."""
    if type(value) in (int, float) or (isinstance(value, str) and value.isdigit()):
        return (value,)
    return () if value in _OFF_VALUES else value


def _path(text: str) -> str:
    if "\0" in text:
        raise ValueError("it should hold no null character")
    try:
        if len(os.fsencode(text)) > _LONGEST_PATH:
            raise ValueError("it is too long for a path")
    except UnicodeEncodeError as error:
        raise ValueError(f"no file's name can hold {text[error.start]!a}") from None
    return os.path.expanduser(text)  # No shell expands the ~ in a file, or in `--set key=~/run`.


def _also_taking(convert: Callable[[Any], Any], forms: dict[str, Any]) -> BeforeValidator:
    """Converts other forms of a value, and tells the JSON Schema of them."""

    class Converter(BeforeValidator):
        def __get_pydantic_json_schema__(self, inner: Any, handler: Callable[[Any], Any]) -> Any:
            return {"anyOf": [handler(inner), forms]}

    return Converter(convert)


_Number = BeforeValidator(_number)
Listed = _also_taking(_listed, {"type": ["string", "null"]})


def off_means(value: Any) -> BeforeValidator:
    """GPT-Neo's configs turn an option off with any of null, false, 0 and an empty value."""
    forms: dict[str, Any] = {"enum": [None, False, 0, "", [], {}]}
    return _also_taking(lambda given: value if given in _OFF_VALUES else given, forms)


Count = Annotated[int, Field(ge=0, le=INT32_MAX), _Number]
Size = Annotated[int, Field(ge=1, le=INT32_MAX), _Number]
Depth = Annotated[int, Field(ge=1, le=10_000), _Number]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), _Number]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), _Number]
Fraction = Annotated[float, Field(ge=0, lt=1, allow_inf_nan=False), _Number]
Share = Annotated[float, Field(ge=0, le=1, allow_inf_nan=False), _Number]
# For these two, 0 is a valid layer or id, and does not mean off.
Counts = Annotated[
    tuple[Count, ...],
    _also_taking(_numbers, {"anyOf": [{"type": "integer"}, {"enum": [None, False, "", {}]}]}),
]
OptionalId = Annotated[
    Count | None, _also_taking(lambda v: None if v is False else v, {"const": False})
]
Switch = Annotated[bool, off_means(False)]
Path = Annotated[str, AfterValidator(_path)]
Name = Annotated[str, Field(min_length=1), AfterValidator(_path)]

_MATRICES = (
    *("q", "k", "v", "o", "c_fc", "c_gate", "c_proj", "gate"),
    *("in_q", "in_k", "in_v", "in_z", "in_b", "in_a", "in_pre", "in_post", "in_x"),
    *("ple_in", "ple_gate", "ple_out"),
)
_MATRICES_BY_NAME = {
    **{name: [name] for name in _MATRICES},
    **{f"{name}_proj": [name] for name in "qkvo"},
    **{name: ["q", "k", "v"] for name in ("qkv_proj", "c_attn", "query_key_value")},
    **{name: ["o"] for name in ("out_proj", "dense")},
    **{name: ["c_fc"] for name in ("up_proj", "dense_h_to_4h", "w3")},
    **{name: ["c_proj"] for name in ("down_proj", "dense_4h_to_h", "w2")},
    **{name: ["c_gate"] for name in ("gate_proj", "w1")},
    **{f"in_proj_{name}": [f"in_{x}" for x in name] for name in ("qkv", "z", "b", "a")},
    "in_proj": ["in_pre", "in_post", "in_x"],
    "g_proj": ["gate"],
    "per_layer_model_projection": ["ple_in"],
    "per_layer_input_gate": ["ple_gate"],
    "per_layer_projection": ["ple_out"],
    "gate_up_proj": ["c_gate", "c_fc"],
}


def _matrices(value: Any) -> tuple[str, ...] | None:
    """In a fixed order and spelling, so that equal choices compare equal."""
    names = value.split(",") if isinstance(value, str) else value
    if names is None or names == ["all-linear"]:
        return None
    if not isinstance(names, list | tuple) or not names:
        raise ValueError("it should be a list of names")
    chosen = set()
    for name in (str(name).strip() for name in names):
        if name not in _MATRICES_BY_NAME:
            raise ValueError(f"{name[:40]!r} is none of {', '.join(_MATRICES)}")
        chosen.update(_MATRICES_BY_NAME[name])
    return tuple(name for name in _MATRICES if name in chosen)


LoraTargets = Annotated[tuple[str, ...] | None, _also_taking(_matrices, {"type": "string"})]

MIXERS = modules_in("model/mixers")
AttentionKind = Annotated[str, Choice("attention", ("global", "local", *MIXERS, "none"))]
AttentionPattern = Annotated[tuple[AttentionKind, ...], Field(min_length=1)]
AttentionTypes = tuple[tuple[AttentionPattern, Count], ...]


@dataclasses.dataclass(frozen=True)
class JsonObject:
    """Held as text, since a config must be hashable."""

    text: str = "{}"

    def to_json(self) -> dict[str, Any]:
        return dict(json.loads(self.text))


def _json_object(value: Any) -> JsonObject:
    if isinstance(value, JsonObject):
        return value
    try:
        if value is None or isinstance(value, dict):
            return JsonObject(json.dumps(value or {}, sort_keys=True, allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        pass
    raise ValueError("it should be a JSON object, without NaN or infinity")


COLUMN_ROLES = (
    *("text", "prompt", "completion", "system", "messages", "chosen", "rejected", "label"),
    *("input", "history", "reasoning", "tools"),
)
MEDIA_FIELDS = ("image", "images", "audio", "audios", "video", "videos")  # Can only be ignored.


def _columns(value: Any) -> JsonObject:
    if isinstance(value, str):
        pairs = [[x.strip() for x in pair.split("=", 1)] for pair in value.split(",")]
        if any(len(pair) != 2 for pair in pairs) or len(value := dict(pairs)) < len(pairs):
            raise ValueError("it should give each role once, as role=field")
    columns = _json_object(value)
    for role, field in columns.to_json().items():
        if role not in COLUMN_ROLES and (role not in MEDIA_FIELDS or field):
            raise ValueError(f"{role[:40]!r} is none of {', '.join(COLUMN_ROLES)}")
        if not isinstance(field, str):
            raise ValueError(f"{role} should be a field's name")
    return columns


TemplateVariables = Annotated[
    JsonObject, PlainValidator(_json_object), WithJsonSchema({"type": ["object", "null"]})
]
Columns = Annotated[
    JsonObject, PlainValidator(_columns), WithJsonSchema({"type": ["object", "string", "null"]})
]


def _rewards(value: Any) -> JsonObject:
    """Each name's weight. Names are looked up on use, so a run opens without its plug-in."""
    if isinstance(value, JsonObject | None):
        return _json_object(value)
    entries = value.split(",") if isinstance(value, str) else value
    if not isinstance(entries, dict | list | tuple):
        raise ValueError("it should be names, or names with weights")
    weights = {}
    for entry in entries.items() if isinstance(entries, dict) else entries:
        parts = [*entry.split("=", 1), 1.0][:2] if isinstance(entry, str) else entry
        if not (isinstance(parts, list | tuple) and len(parts) == 2 and isinstance(parts[0], str)):
            raise ValueError("it should be names, or names with weights")
        name, weight = parts[0].strip(), _number(parts[1])
        if not name or name in weights:
            raise ValueError("it should name each reward once")
        if type(weight) not in (int, float) or not abs(weight) <= INT32_MAX:
            raise ValueError("each weight should be a number")
        weights[name] = float(weight)
    return _json_object(weights)


Rewards = Annotated[
    JsonObject,
    PlainValidator(_rewards),
    WithJsonSchema({"type": ["object", "array", "string", "null"]}),
]

DataMode = Literal["chunks", "documents_fixed", "documents_random", "slices"]


@dataclasses.dataclass(frozen=True)
class DatasetRef:
    """One entry of `datasets`: which data, how windows are cut from it, and its share."""

    name: Name
    stitch: Annotated[Size | None, off_means(None)] = None
    mode: DataMode | None = None
    weight: Positive = 1.0

    def to_json(self) -> str | list[Any]:
        return self.name if self == DatasetRef(self.name) else list(dataclasses.astuple(self))


def _dataset_fields(value: Any) -> dict[str, Any]:
    if isinstance(value, DatasetRef):
        return dataclasses.asdict(value)
    parts = [value] if isinstance(value, str) else value
    if not isinstance(parts, list | tuple) or not 1 <= len(parts) <= 4:
        raise ValueError("it should be a name or [name, stitch, mode, weight]")
    # GPT-Neo's configs write null for a part that they do not use.
    named = zip(("name", "stitch", "mode", "weight"), parts, strict=False)
    return {field: part for field, part in named if part is not None or field == "name"}


_DATASET_ENTRY = {
    "type": ["string", "array"],
    "prefixItems": [
        {"type": "string"},
        {"type": ["integer", "null"], "minimum": 0},
        {"enum": [*get_args(DataMode), None]},
        {"type": ["number", "null"], "exclusiveMinimum": 0},
    ],
    "minItems": 1,
    "maxItems": 4,
}
_Dataset = Annotated[DatasetRef, BeforeValidator(_dataset_fields), WithJsonSchema(_DATASET_ENTRY)]
Datasets = Annotated[tuple[_Dataset, ...], Listed]


# Mesh TensorFlow's other settings. They concern capacity, noise and other kinds of routing.
IGNORED_SETTINGS = (
    *("moe_gating", "moe_capacity_factor_train", "moe_capacity_factor_eval", "moe_group_size"),
    *("moe_use_second_place_loss", "moe_second_policy_train", "moe_second_policy_eval"),
    *("moe_second_threshold_train", "moe_second_threshold_eval", "moe_dropout_rate"),
    *("moe_min_expert_capacity", "moe_rand_1_policy_train", "moe_rand_1_policy_eval"),
    *("moe_rand_1_dropout", "moe_rand_1_temperature", "moe_rand_1_jitter", "moe_switch_top_k"),
    *("moe_switch_policy_train", "moe_switch_policy_eval", "moe_switch_dropout"),
    *("moe_switch_temperature", "moe_switch_jitter", "moe_output_dim", "moe_ntlb_top_k"),
    "moe_use_experts_attention",
)


@dataclasses.dataclass(frozen=True)
class ExpertSettings:
    moe_num_experts: Annotated[Size, Field(ge=2, le=4096)] = 16
    moe_hidden_size: Size = 4096
    moe_loss_coef: NonNegative = 0.01
    moe_top_k: Size = 2
    moe_glu: bool = False
    moe_normalize: bool = True  # The chosen experts' probabilities are rescaled to sum to one.
    # The names of the settings that the user wrote. A fine-tune inherits the others.
    given: SkipJsonSchema[frozenset[str]] = dataclasses.field(
        default=frozenset(), compare=False, repr=False
    )

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "given"}

    def over(self, inherited: "ExpertSettings") -> "ExpertSettings":
        return dataclasses.replace(inherited, **{name: getattr(self, name) for name in self.given})


def _own_settings(value: Any) -> dict[str, Any]:
    if isinstance(value, ExpertSettings):
        return vars(value)
    if not isinstance(value, dict):
        raise ValueError("it should be an object")
    own = ExpertSettings().to_json()
    if unknown := [name for name in value if name not in (*own, *IGNORED_SETTINGS)]:
        raise ValueError(f"{show(unknown[0])} is none of {', '.join(own)}")
    if ignored := [name for name in value if name not in own]:
        logger.info(
            "moe_params: %s will have no effect. Each token goes to its likeliest experts, and "
            "none is dropped.",
            ", ".join(ignored),
        )
    given = [name for name in own if name in value]
    return {name: value[name] for name in given} | {"given": given}


Experts = Annotated[ExpertSettings, BeforeValidator(_own_settings), off_means({})]


_ORIGINAL = "original_max_position_embeddings"
# Each kind's settings beside `factor`, under transformers' names.
_SCALING_SETTINGS = {
    "linear": (),
    "llama3": (_ORIGINAL, "low_freq_factor", "high_freq_factor"),
    "yarn": (
        *(_ORIGINAL, "beta_fast", "beta_slow", "attention_factor", "truncate"),
        *("mscale", "mscale_all_dim", "llama_4_scaling_beta"),
    ),
    "longrope": (_ORIGINAL, "short_factor", "long_factor", "attention_factor"),
    "proportional": ("partial_rotary_factor",),
}
_REQUIRED_SETTINGS = ("factor", _ORIGINAL, "short_factor", "long_factor")


@dataclasses.dataclass(frozen=True)
class RotaryScaling:
    rope_type: Literal["linear", "llama3", "yarn", "longrope", "proportional"]
    factor: Positive
    original_max_position_embeddings: Size | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    attention_factor: Positive | None = None
    truncate: bool = True
    mscale: NonNegative | None = None
    mscale_all_dim: NonNegative | None = None
    llama_4_scaling_beta: NonNegative | None = None
    short_factor: tuple[Positive, ...] = ()
    long_factor: tuple[Positive, ...] = ()
    partial_rotary_factor: Share = 1.0

    def __post_init__(self) -> None:
        if self.low_freq_factor >= self.high_freq_factor:
            raise ValueError('"low_freq_factor" should be below "high_freq_factor"')
        if self.rope_type == "longrope":
            if not 0 < len(self.short_factor) == len(self.long_factor):
                raise ValueError('"short_factor" and "long_factor" should be lists of one length')
            if self.original_max_position_embeddings == 1:
                raise ValueError(f'"{_ORIGINAL}" should be above 1')

    def to_json(self) -> dict[str, Any]:
        names = ("rope_type", "factor", *_SCALING_SETTINGS[self.rope_type])
        values = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        return {name: list(x) if isinstance(x, tuple) else x for name, x in values.items()}


def _scaling_settings(value: Any) -> dict[str, Any]:
    if isinstance(value, RotaryScaling):
        return value.to_json()
    if not isinstance(value, dict):
        raise ValueError("it should be an object")
    settings = {name: x for name, x in value.items() if x is not None}
    kind = settings.setdefault("rope_type", settings.pop("type", None))
    if kind not in list(_SCALING_SETTINGS):
        raise ValueError(f'its "rope_type" should be one of {", ".join(_SCALING_SETTINGS)}')
    own = ("rope_type", "factor", *_SCALING_SETTINGS[kind])
    if kind == "proportional":
        settings.setdefault("factor", 1.0)
    if unknown := [name for name in settings if name not in own]:
        raise ValueError(f"{show(unknown[0])} is none of {', '.join(own)}")
    if missing := [name for name in _REQUIRED_SETTINGS if name in own and name not in settings]:
        raise ValueError(f'it should have "{missing[0]}"')
    return settings


Scaling = Annotated[RotaryScaling, BeforeValidator(_scaling_settings)]
