"""Adding to gptmesh from a file of one's own. docs/extending.md describes each function."""

import importlib
import os
import runpy
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gptmesh.config import KEYS, SHAPE_KEYS, Config, plugins
from gptmesh.config.messages import show, suggest
from gptmesh.errors import GptMeshError, InputError, require_type
from gptmesh.eval.built_in_rewards import BUILT_IN_REWARDS
from gptmesh.families import built_in_families, families
from gptmesh.model.decoder import decoder_of
from gptmesh.model.layers.custom import Parameter, TokenFunction
from gptmesh.optim.slots import CustomRule

Function = Callable[..., Any]
Declaration = Callable[[Config], Mapping[str, Parameter]]


def register_activation(name: str, function: Function) -> None:
    """`function(x)`, element by element, for `activation_function`."""
    _register("activation", name, _function(function))


def register_attention(name: str, function: Function) -> None:
    """`function(q, k, v, context)` on [batch, heads, tokens, features], for `attention_types`."""
    _register("attention", name, _function(function))


def register_mlp(name: str, function: Function, weights: Declaration = lambda _: {}) -> None:
    """`function(x, **weights)` on [batch, tokens, n_embd], token by token, for `mlp_type`."""
    _register("MLP", name, TokenFunction(_function(function), _function(weights, "weights")))


def register_norm(name: str, function: Function, weights: Declaration = lambda _: {}) -> None:
    """The same, for `norm_type`."""
    _register("norm", name, TokenFunction(_function(function), _function(weights, "weights")))


def register_objective(name: str, function: Function) -> None:
    """`function(logits, labels)` gives each token's loss, for `objective`."""
    _register("objective", name, _function(function))


def register_optimizer(name: str, function: Function, slots: Sequence[str] = ()) -> None:
    """`function(weight, gradient, *slots, lr, step, weight_decay)`, for `opt_name`.

    It works element by element, and gives the new weight and then each new slot.
    """
    require_type("slots", slots, list | tuple, 'a list of names, such as ["momentum"]')
    if not all(isinstance(x, str) and x.isidentifier() and slots.count(x) == 1 for x in slots):
        raise InputError(f'`slots` is {show(slots)}. Give different names, such as ["momentum"].')
    _register("optimizer", name, CustomRule(_function(function), tuple(slots)))


def register_reward(name: str, function: Function) -> None:
    """`function(prompts, completions, **columns)` gives each answer's score, for `rewards`."""
    if isinstance(name, str) and name in BUILT_IN_REWARDS:
        raise InputError(f'"{name}" is a built-in reward. Register yours under another name.')
    plugins.register("reward", name, _function(function))


def register_family(
    model_type: str,
    class_name: str,
    *,
    like: str = "llama",
    defaults: Mapping[str, Any] = {},
    keys: Mapping[str, str | None] = {},
    fixed: Mapping[str, Any] = {},
    names: Mapping[str, str | None] = {},
) -> None:
    """A Hugging Face family, by how its tables differ from those of the family `like`."""
    tables = {"defaults": defaults, "keys": keys, "fixed": fixed, "names": names}
    texts = {"model_type": model_type, "class_name": class_name, "like": like}
    for argument, text in texts.items():
        require_type(argument, text, str, "a string")
    for argument, table in tables.items():
        require_type(argument, table, Mapping, "a dict")
    if like not in (known := families()):
        raise InputError(f"`like` is {show(like)}. Choose one of {', '.join(known)}.")
    if model_type in built_in_families():
        raise InputError(f'"{model_type}" is a built-in family. Register yours under another name.')
    for key in (*keys, *fixed):
        if key not in SHAPE_KEYS:
            advice = suggest(str(key), KEYS, "docs/config.md lists the keys.")
            raise InputError(f"{model_type}: {show(key)} is no key of a model's shape. {advice}")
    _register("family", model_type, known[like].derive(model_type, class_name, **tables))


def load_plugin(name: str) -> None:
    """Runs a Python file, or imports a module. Only the user's own flag leads here."""
    is_file = name.endswith(".py") or os.sep in name
    if is_file and not os.path.isfile(name):
        raise InputError(f"--plugin {name}: no such file. Check the name.")
    # As `python FILE` and `python -m MODULE` would, so that it finds the files beside it.
    sys.path.append(os.path.dirname(os.path.abspath(name)) if is_file else os.getcwd())
    # A plug-in imports TensorFlow, which reads our settings only the first time.
    importlib.import_module("gptmesh.runtime")
    try:
        if is_file:
            runpy.run_path(name, run_name="gptmesh_plugin")
        else:
            importlib.import_module(name)
    except Exception as error:
        raise InputError(f"--plugin {name}: {_describe(error)}") from error


def _describe(error: Exception) -> str:
    """The error, and the last line of the user's own code that led to it."""
    what = str(error) if isinstance(error, GptMeshError) else f"{type(error).__name__}: {error}."
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.name == "<module>"]
    return f"line {own[0].lineno}: {what}" if own else what


def _function(function: Function, argument: str = "function") -> Function:
    require_type(argument, function, Callable, "a function")
    return function


def _register(kind: str, name: str, part: Any) -> None:
    plugins.register(kind, name, part)
    decoder_of.cache_clear()  # It may hold an earlier part of this name.
