"""The `config.json` that makes a folder a run folder."""

import os
from collections.abc import Mapping
from typing import Any

from gptmesh import storage
from gptmesh.config.messages import show
from gptmesh.config.schema import Config
from gptmesh.config.syntax import read_json_object
from gptmesh.errors import InputError, require_known_version

FORMAT_VERSION = 1


def run_config_path(folder: str) -> str:
    return storage.join(folder, "config.json")


def is_run_folder(path: str) -> bool:
    """False for a Hugging Face folder too. A damaged `config.json` raises `InputError`."""
    file = run_config_path(path)
    return storage.exists(file) and "format_version" in read_json_object(file)


def write_run_config(folder: str, config: Config) -> None:
    stored: dict[str, Any] = {"format_version": FORMAT_VERSION, **config.to_dict()}
    # Data sets given by name must still be found when the run resumes from its folder.
    home = config.config_dir
    if home is not None and storage.is_dir(storage.join(home, "dataset_configs")):
        if not storage.is_remote(home):
            home = os.path.abspath(home)
        if home not in (folder, os.path.abspath(folder)):
            stored["config_dir"] = home
    storage.make_dirs(folder)
    storage.write_json(run_config_path(folder), stored)


def unpack_run_config(stored: Mapping[str, Any], path: str) -> tuple[dict[str, Any], str | None]:
    """The keys in a run's `config.json`, and where its dataset configs lie, if elsewhere."""
    values = dict(stored)
    version, config_dir = values.pop("format_version"), values.pop("config_dir", None)
    if type(version) is not int or version < 1:
        raise InputError(f'{path}: "format_version" is {show(version)}. Restore the file.')
    require_known_version(path, version, FORMAT_VERSION)
    if not isinstance(config_dir, str | None):
        raise InputError(f'{path}: "config_dir" is {show(config_dir)}. Set it to a folder.')
    return values, config_dir
