"""From a command's MODEL and `--set` flags to a `Config`."""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gptmesh import storage
from gptmesh.config.messages import show, suggest
from gptmesh.config.run_folder import find_run, run_config_path, unpack_run_config
from gptmesh.config.schema import Config, check_keys
from gptmesh.config.syntax import read_json_object
from gptmesh.errors import InputError, for_caller, option

_PACKAGE = Path(__file__).resolve().parents[1]
# An installed package holds the shipped configs; a checkout has them beside the package.
_SHIPPED_FOLDERS = (_PACKAGE / "configs", _PACKAGE.parent / "configs")
_DICT_NAME, _DICT_MODEL_PATH = "config dict", "runs/untitled"

# GPT-Neo's defaults, where they differ from gptmesh's. They fill in a config written for it.
NEO_DEFAULTS = {
    "bias_correction": False,
    "scale_attention": False,
    "qkv_bias": False,
    "lr_decay": "none",
}


@dataclasses.dataclass(frozen=True)
class ConfigValues:
    """The keys that the user gave, each checked alone and typed as `Config` holds it."""

    values: dict[str, Any]
    overridden: frozenset[str]
    source: str
    config_dir: str
    is_run_folder: bool
    checkpoint: str | None = None  # If MODEL names one of the run's.

    @property
    def model_path(self) -> str:
        """The run folder, which is needed before the whole config can be built."""
        return Config(model_path=self.values.get("model_path", ""), source=self.source).model_path

    def build(self, **defaults: Any) -> Config:
        """The whole config. Given values win over `defaults`, and those over `Config`'s own."""
        return Config.from_dict(overlay(defaults, self.values), self.source, self.config_dir)

    def for_planning(self, keep_mesh: bool) -> "ConfigValues":
        """Drops the layout if the config is invalid with it, since the planner replaces it."""
        try:
            self.build()
        except InputError:
            dropped = dict.fromkeys(["layout"] if keep_mesh else ["layout", "mesh_shape"])
            return dataclasses.replace(self, values=self.values | dropped)
        return self


def overlay(inherited: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Overrides a stored model's keys with `given`. `moe_params` is merged setting by setting."""
    values = inherited | given
    if "moe_params" in inherited and "moe_params" in given:
        values["moe_params"] = given["moe_params"].over(inherited["moe_params"])
    return values


def load_config(model: str, overrides: Sequence[str] = ()) -> Config:
    return read_config_values(model, overrides).build()


def read_config_values(
    model: str | Mapping[str, Any], overrides: Sequence[str] = ()
) -> ConfigValues:
    """Reads a config file, shipped config, run folder or dict, then `key=value` overrides."""
    run, checkpoint = (model and isinstance(model, str) and find_run(model)) or ("", None)
    from_run = bool(run)
    if isinstance(model, str):
        path = run_config_path(run) if from_run else _find_config_file(model)
        values = read_json_object(path)
    else:
        path, values = _DICT_NAME, dict(model)
    folder, config_dir = os.path.dirname(path) or ".", None
    values.pop("$schema", None)  # For editors.
    if "format_version" in values:
        values, config_dir = unpack_run_config(values, path)
    if from_run:
        values["model_path"] = folder
    changes = parse_overrides(overrides)
    # An override may be there to replace a value that would be refused.
    overridden = frozenset(override.partition("=")[0].strip() for override in overrides)
    kept = check_keys({key: values[key] for key in values if key not in overridden}, path)
    if from_run and "moe_params" in values:
        kept |= check_keys({"moe_params": values["moe_params"]}, path)
    given = overlay(kept, changes)
    if not isinstance(model, str) and not given.get("model_path"):
        given["model_path"] = _DICT_MODEL_PATH
    return ConfigValues(
        given,
        frozenset(changes),
        path,
        config_dir or folder,
        is_run_folder=from_run,
        checkpoint=checkpoint,
    )


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    """The checked values of `--set key=value` flags. A key's last value wins."""
    values, source = {}, for_caller("--set", "arguments")
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise InputError(f"{source}: {show(override)} has no value. Write it as key=value.")
        values[key.strip()] = _override_value(text)
    return check_keys(values, source)


def _override_value(text: str) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    # A number stays text until its key's type is known: `model_path=1.10` names a folder.
    return text if type(value) in (int, float) else value


def shipped_configs() -> dict[str, str]:
    """The path of each config that comes with gptmesh, by name."""
    folder = next(filter(Path.is_dir, _SHIPPED_FOLDERS), _SHIPPED_FOLDERS[0])
    return {path.stem: str(path) for path in sorted(folder.glob("*.json"))}


def _find_config_file(model: str) -> str:
    if storage.exists(model) and not storage.is_dir(model):
        return model
    shipped, name = shipped_configs(), model.removesuffix(".json")
    if name in shipped:
        return shipped[name]
    if moved := model and storage.glob(f"{model.rstrip('/')}.old-*"):
        newest = max(moved, key=lambda path: (len(path), path))
        raise InputError(
            f"{model}: holds no run, but {option('new', True)} has moved an earlier one to "
            f"{newest}. Give that folder instead."
        )
    if storage.is_dir(model):
        raise InputError(
            f"{model}: is not a run folder, since it has no config.json written by gptmesh. "
            "Give a config file or a run's model_path."
        )
    advice = suggest(name, shipped, f"The shipped configs are {', '.join(shipped)}.")
    raise InputError(f"{model or show(model)}: no such config file or run folder. {advice}")
