"""The config's JSON Schema, from which editors complete and check its keys."""

from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from gptmesh.config.schema import KEYS, to_json


def json_schema() -> dict[str, Any]:
    """Describes each key alone. What keys ask of each other is checked when a config is read."""
    types: dict[str, Any] = {key: field.type for key, field in KEYS.items()}
    schemas, shared = TypeAdapter.json_schemas(
        [(key, "validation", TypeAdapter(kind)) for key, kind in types.items()]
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
