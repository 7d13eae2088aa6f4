"""A sample as a line of JSON."""

from collections.abc import Mapping
from typing import Any


def with_fields(line: dict[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    """A row's field with one of the line's names is kept as `row_NAME`, unless it is the prompt."""
    return line | {
        f"row_{name}" if name in line else name: value
        for name, value in fields.items()
        if name not in line or value != line["prompt"]
    }
