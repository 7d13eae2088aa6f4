"""The kinds of value that a key can hold, as pydantic annotations."""

import dataclasses
import json
import os
from collections.abc import Callable
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    GetJsonSchemaHandler,
    PlainValidator,
    WithJsonSchema,
)

from gptmesh.config.plugins import Choice, modules_in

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


def _nameable(text: str) -> str:
    if "\0" in text:
        raise ValueError("it should hold no null character")
    try:
        if len(os.fsencode(text)) > _LONGEST_PATH:
            raise ValueError("it is too long for a path")
    except UnicodeEncodeError as error:
        raise ValueError(f"no file's name can hold {text[error.start]!a}") from None
    return text


def _also_taking(convert: Callable[[Any], Any], forms: dict[str, Any]) -> BeforeValidator:
    """Converts other forms of a value, and tells the JSON Schema of them."""

    class Converter(BeforeValidator):
        def __get_pydantic_json_schema__(self, inner: Any, handler: GetJsonSchemaHandler) -> Any:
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
# No shell expands the ~ in a config file, or in `--set model_path=~/run`.
Path = Annotated[str, AfterValidator(_nameable), AfterValidator(os.path.expanduser)]
Name = Annotated[
    str, Field(min_length=1), AfterValidator(_nameable), AfterValidator(os.path.expanduser)
]

_MATRICES = ("q", "k", "v", "o", "c_fc", "c_gate", "c_proj")
_MATRICES_BY_NAME = {
    **{name: [name] for name in _MATRICES},
    **{f"{name}_proj": [name] for name in "qkvo"},
    **{name: ["q", "k", "v"] for name in ("qkv_proj", "c_attn", "query_key_value")},
    **{name: ["o"] for name in ("out_proj", "dense")},
    **{name: ["c_fc"] for name in ("up_proj", "dense_h_to_4h")},
    **{name: ["c_proj"] for name in ("down_proj", "dense_4h_to_h")},
    "gate_proj": ["c_gate"],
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
            return JsonObject(json.dumps(value or {}, sort_keys=True))
    except (TypeError, ValueError, RecursionError):
        pass
    raise ValueError("it should be a JSON object")


COLUMN_ROLES: tuple[str, ...] = (
    "text",
    "prompt",
    "completion",
    "system",
    "messages",
    "chosen",
    "rejected",
    "label",
)
COLUMN_ROLES += ("input", "history", "reasoning", "tools")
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
