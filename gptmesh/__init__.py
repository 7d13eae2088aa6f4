"""Train, evaluate, sample and export GPT-style language models on Mesh TensorFlow.

The names here are the whole public API. Each is imported on first use, so importing the package
does not load TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from gptmesh.api import export_model, import_model, keras_layer, load, train
    from gptmesh.config import Config, load_config
    from gptmesh.errors import GptMeshError, InputError, RunError
    from gptmesh.estimator.estimator import Estimator
    from gptmesh.estimator.hooks.base import Every, Hook, PeriodicHook
    from gptmesh.estimator.model_fn import model_fn
    from gptmesh.export.keras_layer import GPTLayer
    from gptmesh.mesh.session import session_config

__all__ = [
    "Config",
    "Estimator",
    "Every",
    "GPTLayer",
    "GptMeshError",
    "Hook",
    "InputError",
    "PeriodicHook",
    "RunError",
    "export_model",
    "import_model",
    "keras_layer",
    "load",
    "load_config",
    "model_fn",
    "session_config",
    "train",
]

_HOMES = {
    "api": ("export_model", "import_model", "keras_layer", "load", "train"),
    "config": ("Config", "load_config"),
    "errors": ("GptMeshError", "InputError", "RunError"),
    "estimator.estimator": ("Estimator",),
    "estimator.hooks.base": ("Every", "Hook", "PeriodicHook"),
    "estimator.model_fn": ("model_fn",),
    "export.keras_layer": ("GPTLayer",),
    "mesh.session": ("session_config",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"gptmesh.{module}"), name)
    raise AttributeError(f"module 'gptmesh' has no attribute {name!r}")
