"""The `config.json` that makes a folder a run folder."""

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
_WRITER = "gptmesh_version"
_IN_A_RUN = re.compile(
    r"((?P<folder>.*[^/])/+)?"
    r"((?P<config>config\.json)|best/*|(best|checkpoints)/+step-(?P<step>\d{1,18})/*)",
    re.DOTALL,
)


def run_config_path(folder: str) -> str:
    return storage.join(folder, "config.json")


def is_run_folder(path: str) -> bool:
    """False for a Hugging Face folder too. A damaged `config.json` raises `InputError`."""
    file = run_config_path(path)
    return storage.exists(file) and "format_version" in read_json_object(file)


def find_run(model: str) -> tuple[str, int | str | None] | None:
    """The run folder that MODEL names, and the checkpoint in it, if it names one.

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
        has_begun = {"checkpoints", "best", "events"} & set(storage.list_dir(folder))
        return (folder, None) if has_begun else None
    return folder, int(match["step"]) if match["step"] else "best"


def is_claimed(folder: str) -> bool:
    """Whether a run's names in the folder are gptmesh's: it holds a run, or one is starting."""
    if ownership.is_own(storage.join(folder, ownership.CLAIM), ownership.EMPTY):
        return True
    # Other programs' configs have a "format_version" too.
    return is_run_folder(folder) and "model_path" in read_json_object(run_config_path(folder))


def write_run_config(folder: str, config: Config) -> None:
    stored: dict[str, Any] = {"format_version": FORMAT_VERSION, _WRITER: __version__}
    stored |= config.to_dict()
    # Data sets given by name must still be found when the run resumes from its folder.
    home = config.config_dir
    if home is not None and storage.is_dir(storage.join(home, "dataset_configs")):
        if not storage.is_remote(home):
            home = os.path.abspath(home)
        if home not in (folder, os.path.abspath(folder)):
            stored["config_dir"] = home
    storage.make_dirs(folder)
    ownership.replace(run_config_path(folder), storage.json_bytes(stored), ownership.FILE)
    ownership.remove(storage.join(folder, ownership.CLAIM), ownership.EMPTY)


def unpack_run_config(stored: Mapping[str, Any], path: str) -> tuple[dict[str, Any], str | None]:
    """The keys in a run's `config.json`, and where its dataset configs lie, if elsewhere."""
    values = {key: value for key, value in stored.items() if key != _WRITER}
    version, config_dir = values.pop("format_version"), values.pop("config_dir", None)
    if type(version) is not int or version < 1:
        raise InputError(f'{path}: "format_version" is {show(version)}. Restore the file.')
    require_known_version(path, version, FORMAT_VERSION)
    if not isinstance(config_dir, str | None):
        raise InputError(f'{path}: "config_dir" is {show(config_dir)}. Set it to a folder.')
    return values, config_dir
