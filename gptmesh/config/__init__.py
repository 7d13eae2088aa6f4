"""A run's settings: typed, validated, and read without loading TensorFlow."""

from gptmesh.config.layout import DIMENSIONS
from gptmesh.config.loading import (
    ConfigValues,
    load_config,
    parse_overrides,
    read_config_values,
    resolve,
    shipped_configs,
)
from gptmesh.config.run_folder import FORMAT_VERSION, is_run_folder, write_run_config
from gptmesh.config.schema import ADAPTER_KEYS, KEYS, SHAPE_KEYS, TUNABLE_KEYS, Config
from gptmesh.config.syntax import read_json_object
from gptmesh.config.value_types import DatasetRef

__all__ = [
    "ADAPTER_KEYS",
    "DIMENSIONS",
    "FORMAT_VERSION",
    "KEYS",
    "SHAPE_KEYS",
    "TUNABLE_KEYS",
    "Config",
    "ConfigValues",
    "DatasetRef",
    "is_run_folder",
    "load_config",
    "parse_overrides",
    "read_config_values",
    "read_json_object",
    "resolve",
    "shipped_configs",
    "write_run_config",
]
