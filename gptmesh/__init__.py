"""Train, evaluate, sample and export GPT-style language models on Mesh TensorFlow.

The names here are the whole public API. Each is imported on first use, so importing the package
does not load TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

from gptmesh.version import __version__ as __version__

if TYPE_CHECKING:
    from gptmesh.api import (
        export_model,
        import_model,
        keras_layer,
        load,
        load_config,
        train,
        train_tokenizer,
    )
    from gptmesh.config import Config
    from gptmesh.errors import GptMeshError, InputError, RunError
    from gptmesh.estimator.estimator import Estimator
    from gptmesh.estimator.hooks.base import Every, Hook, PeriodicHook
    from gptmesh.estimator.model_fn import model_fn
    from gptmesh.interop.keras_layer import GPTLayer
    from gptmesh.mesh.session import session_config
    from gptmesh.model.layers.custom import Parameter
    from gptmesh.plugins import (
        register_activation,
        register_attention,
        register_family,
        register_mlp,
        register_norm,
        register_objective,
        register_optimizer,
        register_reward,
    )

__all__ = [
    "Config",
    "Estimator",
    "Every",
    "GPTLayer",
    "GptMeshError",
    "Hook",
    "InputError",
    "Parameter",
    "PeriodicHook",
    "RunError",
    "export_model",
    "import_model",
    "keras_layer",
    "load",
    "load_config",
    "model_fn",
    "register_activation",
    "register_attention",
    "register_family",
    "register_mlp",
    "register_norm",
    "register_objective",
    "register_optimizer",
    "register_reward",
    "session_config",
    "train",
    "train_tokenizer",
]

_HOMES = {
    "api": (
        *("export_model", "import_model", "keras_layer", "load", "load_config"),
        *("train", "train_tokenizer"),
    ),
    "config": ("Config",),
    "errors": ("GptMeshError", "InputError", "RunError"),
    "estimator.estimator": ("Estimator",),
    "estimator.hooks.base": ("Every", "Hook", "PeriodicHook"),
    "estimator.model_fn": ("model_fn",),
    "interop.keras_layer": ("GPTLayer",),
    "mesh.session": ("session_config",),
    "model.layers.custom": ("Parameter",),
    "plugins": tuple(name for name in __all__ if name.startswith("register_")),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"gptmesh.{module}"), name)
    raise AttributeError(f"module 'gptmesh' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
