"""How a key is declared: its default, what it needs, who uses it and who inherits it."""

import dataclasses
import functools
import json
from collections.abc import Callable
from typing import Any, Literal, NoReturn

from gptmesh.errors import InputError

# `train` uses every key. These are the other commands and functions that take keys.
EVERY_COMMAND = "eval predict chat load keras_layer export plan"


@dataclasses.dataclass(frozen=True, eq=False)
class Need:
    """What a key must have in order to take effect. Training warns if it is missing."""

    what: str
    # Takes the config. If None, it depends on the run's data or job, and the run's setup decides.
    is_met: Callable[[Any], object] | None = None
    refuses: bool = False  # An error in place of the warning. GPT-Neo's own keys only warn.
    overrides_only: bool = False  # A config file may hold the key for runs that do need it.


def other_key(name: str, *values: str, refuses: bool = False) -> Need:
    """Another key must be on or, with `values`, be one of them."""
    if not values:
        return Need(f'"{name}"', lambda config: getattr(config, name), refuses)
    what = f'"{name}": {" or ".join(map(json.dumps, values))}'
    return Need(what, lambda config: getattr(config, name) in values, refuses)


def key(
    default: Any,
    description: str,
    section: str | None = None,
    *,
    needs: Need | tuple[Need, ...] = (),
    used_by: str = EVERY_COMMAND,
    inherited_on: Literal["fine-tune", "resume"] | None = None,
    **marks: bool,
) -> Any:
    """A config key. One with a `section` starts that section of the reference page.

    A command that is not in `used_by` warns if the key is overridden. Where a config leaves the key
    out, `inherited_on` takes it from the stored model; a resume inherits all that a fine-tune does.
    """
    assert set(used_by.split()) <= set(EVERY_COMMAND.split()), used_by
    metadata = {
        "description": description,
        "section": section,
        "needs": needs if isinstance(needs, tuple) else (needs,),
        "used_by": used_by.split(),
        "inherited_on": inherited_on,
        **marks,
    }
    return dataclasses.field(default=default, metadata=metadata)


# A key that says what the weights are or what they compute, and so travels with them. One that is
# marked `tunable` shapes no weight, and a fine-tune or an evaluation may change it.
model_key = functools.partial(key, inherited_on="fine-tune", of_model=True, tunable=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class KeyGroup:
    # Not a key: what messages call this config.
    source: str = dataclasses.field(default="config", compare=False)

    def _refuse(self, message: str) -> NoReturn:
        raise InputError(f"{self.source}: {message}")
