"""The `config.json` that makes a folder a run folder."""

import math
import os
import re
from collections.abc import Mapping
from typing import Any

from gptmesh import ownership, storage
from gptmesh.config.messages import show
from gptmesh.config.schema import Config
from gptmesh.config.syntax import read_json_object
from gptmesh.errors import InputError, require_known_version
from gptmesh.version import __version__

FORMAT_VERSION = 1
_WRITER, _REAL_PATH = "gptmesh_version", "real_path"
AUTO_PRECISION = "auto_precision"  # What "auto" chose. It counts while `precision` is the same.
_IN_A_RUN = re.compile(
    r"((?P<folder>.*[^/])/+)?"
    r"((?P<config>config\.json)|best/*|(?P<kind>best|checkpoints)/+step-(?P<step>\d{1,18})/*)",
    re.DOTALL,
)


def run_config_path(folder: str) -> str:
    return storage.join(folder, "config.json")


def is_run_folder(path: str) -> bool:
    """False for a Hugging Face folder too. A damaged `config.json` raises `InputError`."""
    file = run_config_path(path)
    return storage.exists(file) and "format_version" in read_json_object(file)


def find_run(model: str) -> tuple[str, str | None] | None:
    """The run folder that MODEL names, and any checkpoint in it: `best`, or such as `best/step-8`.

    A run's own config.json stands for the folder that it lies in, wherever that was copied to.
    """
    if is_run_folder(model):
        return model, None
    if not (match := _IN_A_RUN.fullmatch(model)):
        return None
    folder = match["folder"] or "."
    if not is_run_folder(folder):
        return None
    if match["config"]:  # Copied out of a run, it is a config like any other.
        return (folder, None) if is_claimed(folder) else None
    return folder, f"{match['kind']}/step-{match['step']}" if match["step"] else "best"


def is_starting(folder: str) -> bool:
    return ownership.is_own(storage.join(folder, ownership.CLAIM), ownership.EMPTY)


def has_begun(folder: str) -> bool:
    """Whether a run has logged or saved here. Its config alone may be a copy of another's."""
    events = storage.list_dir(storage.join(folder, "events"))
    saves = (
        storage.join(folder, name, step, "arrays-0.bin")
        for name in ("checkpoints", "best", "frozen-base")
        for step in storage.list_dir(storage.join(folder, name))
    )
    return (
        any(name.endswith(".gptmesh") for name in events)
        or any(map(storage.exists, saves))
        or ownership.is_own(storage.join(folder, "latest.json"), ownership.STEP_NOTE)
    )


def is_claimed(folder: str) -> bool:
    """Whether a run has started here, so that the files with a run's names are gptmesh's."""
    return is_run_folder(folder) and (has_begun(folder) or is_starting(folder))


def last_trained_in(folder: str) -> str:
    """The folder's path when it was last trained. For a copied run, that is the original's."""
    stored = read_json_object(run_config_path(folder))
    return str(stored.get(_REAL_PATH) or stored.get("model_path") or folder)


def best_steps(folder: str) -> list[int]:
    """The finished steps in `best`, in the order of saving. The last is the current best."""
    best, saved_at = storage.join(folder, "best"), {}
    for name in filter(re.compile(r"step-\d+").fullmatch, storage.list_dir(best)):
        try:
            when = float(storage.read_json(storage.join(best, name, "manifest.json"))["saved_at"])
        except (FileNotFoundError, NotADirectoryError):
            continue
        except (InputError, KeyError, TypeError, ValueError):
            when = math.inf  # Sort it last, so that it is opened and its damage is reported.
        saved_at[int(name.removeprefix("step-"))] = when
    return sorted(saved_at, key=saved_at.__getitem__)


def write_run_config(folder: str, config: Config) -> None:
    stored: dict[str, Any] = {"format_version": FORMAT_VERSION, _WRITER: __version__}
    stored |= config.to_dict()
    if config.auto_precision:
        stored[AUTO_PRECISION] = config.precision
    if local := storage.on_disk(config.model_path):
        stored[_REAL_PATH] = os.path.realpath(local)
    # Data sets given by name must still be found when the run resumes from its folder.
    home = config.config_dir
    if home is not None and storage.is_dir(storage.join(home, "dataset_configs")):
        if not storage.is_remote(home):
            home = os.path.abspath(home)
        if home not in (folder, os.path.abspath(folder)):
            stored["config_dir"] = home
    storage.make_dirs(folder)
    ownership.replace(run_config_path(folder), storage.json_bytes(stored), ownership.FILE)


def unpack_run_config(stored: Mapping[str, Any], path: str) -> tuple[dict[str, Any], str | None]:
    """The keys in a run's `config.json`, and where its dataset configs lie, if elsewhere."""
    notes = _WRITER, _REAL_PATH, AUTO_PRECISION
    values = {key: value for key, value in stored.items() if key not in notes}
    version, config_dir = values.pop("format_version"), values.pop("config_dir", None)
    if type(version) is not int or version < 1:
        raise InputError(f'{path}: "format_version" is {show(version)}. Restore the file.')
    require_known_version(path, version, FORMAT_VERSION)
    if not isinstance(config_dir, str | None):
        raise InputError(f'{path}: "config_dir" is {show(config_dir)}. Set it to a folder.')
    return with_later_keys(values), config_dir


def with_later_keys(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A run's stored keys, and those that it predates if their defaults would change its model."""
    rounds = stored.get("weight_dtype") in ("bfloat16", "int8")
    may_have_experts = stored.get("moe_layers") or stored.get("teacher")
    if rounds and may_have_experts and "round_experts" not in stored:
        return {**stored, "round_experts": False}
    return dict(stored)
