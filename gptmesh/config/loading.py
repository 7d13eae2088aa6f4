"""From a command's MODEL, its `--set` flags and any stored model to a `Config`."""

import dataclasses
import json
import logging
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from gptmesh import storage
from gptmesh.config.keys.group import EVERY_COMMAND, Need
from gptmesh.config.layout import parse_mesh_shape
from gptmesh.config.messages import show, suggest
from gptmesh.config.run_folder import AUTO_PRECISION, find_run, run_config_path, unpack_run_config
from gptmesh.config.schema import KEYS, Config, check_keys
from gptmesh.config.syntax import read_json_object
from gptmesh.errors import InputError, for_caller, option

logger = logging.getLogger(__name__)

_PACKAGE = Path(__file__).resolve().parents[1]
# An installed package holds the shipped configs; a checkout has them beside the package.
_SHIPPED_FOLDERS = (_PACKAGE / "configs", _PACKAGE.parent / "configs")
_DICT_NAME, _DICT_MODEL_PATH = "config dict", "runs/untitled"


@dataclasses.dataclass(frozen=True)
class ConfigValues:
    """The keys that the user gave, each checked alone and typed as `Config` holds it."""

    values: dict[str, Any]
    overridden: frozenset[str]
    source: str
    config_dir: str | None = None
    is_run_folder: bool = False
    checkpoint: str | None = None  # Set if MODEL names one checkpoint of a run.
    auto_precision: bool = False  # `precision` is what "auto" chose for a run.

    @property
    def model_path(self) -> str:
        """The run folder, which is needed before the whole config can be built."""
        return Config(model_path=self.values.get("model_path", ""), source=self.source).model_path

    @property
    def chosen(self) -> dict[str, Any]:
        """The values that the user wrote, without those that a run folder stored."""
        keys = self.overridden if self.is_run_folder else self.values
        return {key: value for key, value in self.values.items() if key in keys}

    @property
    def mesh_axes(self) -> dict[str, int]:
        return parse_mesh_shape(self.values.get("mesh_shape"), self.source)

    def with_values(self, changes: Mapping[str, Any]) -> "ConfigValues":
        is_auto = self.auto_precision and "precision" not in changes
        return dataclasses.replace(self, values={**self.values, **changes}, auto_precision=is_auto)

    def with_auto_precision(self) -> "ConfigValues":
        """With "auto" in place of what it chose."""
        return self.with_values({"precision": "auto"}) if self.auto_precision else self

    def build(self, **defaults: Any) -> Config:
        """The whole config. Given values win over `defaults`, and those over `Config`'s own."""
        config = Config.from_dict(_overlay(defaults, self.values), self.source, self.config_dir)
        return config.replace(auto_precision=True) if self.auto_precision else config

    def for_planning(self, keep_mesh: bool) -> "ConfigValues":
        """Drops the layout if the config is invalid with it, since the planner replaces it."""
        try:
            self.build()
        except InputError:
            dropped = dict.fromkeys(["layout"] if keep_mesh else ["layout", "mesh_shape"])
            return self.with_values(dropped)
        return self


def resolve(
    given: ConfigValues, stored: Mapping[str, Any], purpose: Literal["fine-tune", "resume", "load"]
) -> Config:
    """The config for using a stored model, whose keys are `stored`.

    From weakest to strongest: the defaults, the inherited keys, the config file and the overrides.
    Training inherits the keys that say so. Loading inherits all but the mesh.
    """
    values = dict(given.values)
    if purpose == "load":
        inherited = KEYS.keys() - {"mesh_shape", "layout", "pipeline_interleave"}
        # A run knows its context and data better than the file that it was started from.
        outdated = {"n_ctx", "datasets"} - given.overridden
        values = {key: value for key, value in given.chosen.items() if key not in outdated}
    else:
        inherited = {x for x in KEYS if KEYS[x].metadata["inherited_on"] in ("fine-tune", purpose)}
    if values.get("n_vocab") is None:
        values.pop("n_vocab", None)
    # A run adds the ids of its new tokens to those that its config lists.
    if purpose == "resume" and {*values.get("lora_token_ids", ())} <= {*stored["lora_token_ids"]}:
        values.pop("lora_token_ids", None)
    # A shipped config that has gained a floor must not lengthen a run that began without one.
    had_no_floor = purpose == "resume" and stored["train_epochs"] and not stored["min_train_steps"]
    is_shipped = given.source in shipped_configs().values()
    if had_no_floor and is_shipped and "min_train_steps" not in given.overridden:
        values.pop("min_train_steps", None)
    defaults = {key: stored[key] for key in inherited if key in stored}
    return Config.from_dict(_overlay(defaults, values), given.source, given.config_dir)


def keys_without_effect(
    given: ConfigValues, config: Config, unmet: Collection[Need] = ()
) -> Iterator[str]:
    """A warning for each need of a chosen key that `config` does not meet, or that is `unmet`."""
    idle: dict[Need, list[str]] = {}
    chosen = given.chosen
    for key, field in KEYS.items():
        differs = chosen.get(key, field.default) != field.default
        for need in field.metadata["needs"]:
            is_set = key in given.overridden if need.overrides_only else differs
            if is_set and (not need.is_met(config) if need.is_met else need in unmet):
                idle.setdefault(need, []).append(f'"{key}"')
    for need, names in idle.items():
        verb = "have" if names[1:] else "has"
        yield f"{', '.join(names)} {verb} no effect: that needs {need.what}."
    weights = {ref.weight for ref in config.datasets}
    if len(weights) > 1 and (config.dataset_mixing == "rotation" or config.reads_in_order):
        yield 'The weights in "datasets" have no effect: the data sets are not drawn at random.'


def warn_of_unused_keys(command: str, overrides: Sequence[str]) -> None:
    if command not in EVERY_COMMAND.split():  # It trains, or it stores the keys for training.
        return
    for key in parse_overrides(overrides):
        if command not in KEYS[key].metadata["used_by"]:
            logger.warning('"%s" has no effect on %s.', key, command)


def _overlay(inherited: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Overrides a stored model's keys with `given`. `moe_params` is merged setting by setting."""
    values = inherited | given
    if "moe_params" in inherited and "moe_params" in given:
        values["moe_params"] = given["moe_params"].over(inherited["moe_params"])
    return values


def load_config(model: str | Mapping[str, Any], overrides: Sequence[str] = ()) -> Config:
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
    was_auto = AUTO_PRECISION in values and values[AUTO_PRECISION] == values.get("precision")
    if "format_version" in values:
        values, config_dir = unpack_run_config(values, path)
    if from_run:
        values["model_path"] = folder
    changes = parse_overrides(overrides)
    # Skip checking overridden keys: the override may be replacing an invalid value.
    kept = check_keys({key: values[key] for key in values if key not in changes}, path)
    if from_run and "moe_params" in values:
        kept |= check_keys({"moe_params": values["moe_params"]}, path)
    # Either of the two lengths, as an override, replaces the other one in the file.
    if changes.get("train_epochs"):
        kept.pop("train_steps", None)
    elif "train_steps" in changes:
        kept["train_epochs"] = None
    if changes.keys() & {"train_epochs", "train_steps"}:  # A length that is asked for is exact.
        kept.pop("min_train_steps", None)
    given = _overlay(kept, changes)
    if not isinstance(model, str) and not given.get("model_path"):
        given["model_path"] = _DICT_MODEL_PATH
    is_auto = was_auto and "precision" not in changes
    return ConfigValues(
        given, frozenset(changes), path, config_dir or folder, from_run, checkpoint, is_auto
    )


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    """The checked values of `--set key=value` flags. A key's last value wins."""
    values, source = {}, for_caller("--set", "arguments")
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise InputError(f"{source}: {show(override)} has no value. Write it as key=value.")
        values[key.strip()] = _override_value(text)
    changes = check_keys(values, source)
    if changes.get("train_epochs") and "train_steps" in changes:
        raise InputError(f'{source}: "train_epochs" replaces "train_steps". Give only one.')
    return changes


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
