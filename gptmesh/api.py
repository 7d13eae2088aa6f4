"""The functions that `gptmesh` itself offers. MODEL means what it does on the command line."""

import json
import logging
import numbers
import os
import signal
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gptmesh import arguments
from gptmesh.arguments import Data, Path
from gptmesh.cluster.job import ONE_PROCESS
from gptmesh.config import Config, loading, read_config_values
from gptmesh.config.schema import columns_given
from gptmesh.data import Reading
from gptmesh.data.tokenizer_training import write_new_tokenizer
from gptmesh.errors import require_type, wrong_type
from gptmesh.runs import sources
from gptmesh.runs.job import join_and_open, join_to_train
from gptmesh.runs.sources import Step, open_model
from gptmesh.tokenizer import Tokenizer
from gptmesh.training import trainer
from gptmesh.training.notebook import in_notebook, showing_messages
from gptmesh.waiting import waiting

if TYPE_CHECKING:
    from gptmesh.estimator.hooks.base import Hook
    from gptmesh.evaluator.loaded_model import LoadedModel
    from gptmesh.interop.keras_layer import GPTLayer

logger = logging.getLogger(__name__)


@showing_messages()
def train(
    model: Path | Mapping[str, Any],
    data: Data = (),
    *,
    hooks: Sequence["Hook"] = (),
    new: bool = False,
    text_key: str = "text",
    eval_data: Data = (),
    **keys: Any,
) -> trainer.TrainResult:
    """Trains or resumes. `data` and `eval_data` are files or rows. `keys` override the config's."""
    files, hooks, new = arguments.sources("data", data), _hooks(hooks), arguments.switch("new", new)
    if columns := _columns(keys.get("columns"), text_key):
        keys["columns"] = columns
    given = read_config_values(_config(model), _as_overrides(keys))
    held_out = arguments.sources("eval_data", eval_data)
    job, given = join_to_train(given, None, new)
    result = trainer.train(job, given, files, hooks, new, eval_data=held_out)
    if in_notebook() and job.is_chief:
        logger.info("%s", result.summary().rstrip())
    if result.signal:  # The run is saved, so pass the signal on to the program's own handler.
        signal.raise_signal(result.signal)
    return result


@showing_messages()
def train_tokenizer(
    data: Data,
    vocab_size: int,
    output: Path,
    *,
    columns: str | Mapping[str, str] | None = None,
    text_key: str = "text",
) -> Tokenizer:
    """Trains byte-level BPE, and writes it to `output`, a new tokenizer.json."""
    files, path = arguments.sources("data", data), arguments.path("output", output)
    require_type("vocab_size", vocab_size, numbers.Integral, "a whole number")
    return write_new_tokenizer(files, int(vocab_size), path, Reading(_columns(columns, text_key)))


def load(model: Path, step: Step = "latest", **keys: Any) -> "LoadedModel":
    """A run or a Hugging Face model, to evaluate and generate with."""
    name, overrides, step = arguments.path("model", model), _as_overrides(keys), _step(step)
    with waiting("Importing Mesh TensorFlow"):
        from gptmesh.evaluator.loaded_model import LoadedModel

    job, stored = join_and_open(name, overrides, step)
    loaded = LoadedModel.of(stored, job)
    loading.warn_of_unused_keys("load", overrides)
    return loaded


def load_config(model: Path | Mapping[str, Any], overrides: Sequence[str] = ()) -> Config:
    """A validated config, after overrides such as "lr=0.001"."""
    texts = arguments.items("overrides", overrides, 'a list such as ["lr=0.001"]')
    for number, text in enumerate(texts):
        require_type(f"overrides[{number}]", text, str, 'a string such as "lr=0.001"')
    return loading.load_config(_config(model), texts)


def import_model(
    source: Path, output: Path, *, config: Path | None = None, resume: bool = False, **keys: Any
) -> None:
    """Makes a run folder from a Hugging Face model, or a GPT-Neo checkpoint and its `config`."""
    paths, overrides = (
        (arguments.path("source", source), arguments.path("output", output)),
        _as_overrides(keys),
    )
    keep = None if resume is None else arguments.switch("resume", resume)
    if config is None:
        sources.import_model(*paths, bool(keep), overrides)
    else:
        from gptmesh.neo.checkpoint import import_checkpoint

        import_checkpoint(*paths, arguments.path("config", config), keep, overrides)


def export_model(
    model: Path,
    output: Path,
    format: str,
    step: Step = "latest",
    *,
    dtype: str = "float32",
    **keys: Any,
) -> None:
    """Writes a `savedmodel`, `hf` or `peft` folder, or a `gguf` file."""
    folder, overrides = arguments.path("output", output), _as_overrides(keys)
    require_type("format", format, str, "a format's name")
    require_type("dtype", dtype, str, 'a name such as "bfloat16"')
    stored = open_model(arguments.path("model", model), overrides, _step(step), job=ONE_PROCESS)
    stored.export(format, folder, dtype)
    loading.warn_of_unused_keys("export", overrides)


def keras_layer(model: Path, step: Step = "latest", **keys: Any) -> "GPTLayer":
    """A run or a Hugging Face model as a Keras layer."""
    overrides = _as_overrides(keys)
    stored = open_model(arguments.path("model", model), overrides, _step(step), job=ONE_PROCESS)
    from gptmesh.interop.keras_layer import GPTLayer

    loading.warn_of_unused_keys("keras_layer", overrides)
    return GPTLayer(stored.config, stored.snapshot.weights)


def _config(model: Path | Mapping[str, Any]) -> str | dict[str, Any]:
    if isinstance(model, Mapping):
        return {str(key): json.loads(_as_json(str(key), value)) for key, value in model.items()}
    require_type("model", model, str | os.PathLike, "a string, a path or a dict of config keys")
    return arguments.path("model", model)


def _columns(columns: Any, text_key: str) -> dict[str, str]:
    require_type("text_key", text_key, str, "a field's name")
    return columns_given(columns, text_key, "`columns`")


def _hooks(value: Sequence["Hook"]) -> list["Hook"]:
    hooks = arguments.items("hooks", value, "a list of hooks")
    for number, hook in enumerate(hooks):
        # Accept any of TensorFlow's session hooks, without importing TensorFlow to check.
        if isinstance(hook, type) or not hasattr(hook, "after_run"):
            raise wrong_type(f"hooks[{number}]", hook, "an instance of a gptmesh.Hook")
    return hooks


def _step(value: Step) -> Step:
    if isinstance(value, bool) or not isinstance(value, str | int | np.integer):
        raise wrong_type("step", value, 'a whole number, "latest" or "best"')
    return value if isinstance(value, str) else int(value)


def _as_overrides(keys: Mapping[str, Any]) -> list[str]:
    return [f"{key}={_as_json(key, value)}" for key, value in keys.items()]


def _as_json(key: str, value: Any) -> str:
    def plain(value: Any) -> Any:
        if hasattr(value, "tolist"):
            return value.tolist()
        if isinstance(value, os.PathLike | numbers.Number):
            return str(value)
        raise TypeError

    try:
        return json.dumps(value, default=plain)
    except (TypeError, ValueError):
        raise wrong_type(key, value, "a path, or a value that JSON can hold") from None
