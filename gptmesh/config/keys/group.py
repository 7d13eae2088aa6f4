"""What every group of keys is made of."""

import dataclasses
from typing import Any, NoReturn

from gptmesh.errors import InputError


def key(default: Any, description: str, section: str | None = None) -> Any:
    """A config key. One with a `section` starts that section of the reference page."""
    metadata = {"description": description, "section": section}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True, kw_only=True)
class KeyGroup:
    # Not a key: what messages call this config.
    source: str = dataclasses.field(default="config", compare=False)

    def _refuse(self, message: str) -> NoReturn:
        raise InputError(f"{self.source}: {message}")
