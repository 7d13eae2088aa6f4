"""A run's settings: typed, validated, and read without loading TensorFlow."""

# ruff: noqa: F401  (These are for other folders to import.)

from gptmesh.config.layout import DIMENSIONS
from gptmesh.config.loading import (
    ConfigValues,
    load_config,
    parse_overrides,
    read_config_values,
    resolve,
    shipped_configs,
)
from gptmesh.config.run_folder import is_run_folder, write_run_config
from gptmesh.config.schema import ADAPTER_KEYS, KEYS, SHAPE_KEYS, TUNABLE_KEYS, Config
from gptmesh.config.syntax import read_json_object
from gptmesh.config.value_types import DatasetRef
