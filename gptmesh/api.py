"""The functions that `gptmesh` itself offers. MODEL means what it does on the command line."""

import json
import os
import signal
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gptmesh.config import read_config_values
from gptmesh.estimator import importing, trainer
from gptmesh.estimator.job import open_together
from gptmesh.estimator.sources import Step, open_model
from gptmesh.waiting import waiting

if TYPE_CHECKING:
    from gptmesh.estimator.hooks.base import Hook
    from gptmesh.estimator.language_model import LanguageModel
    from gptmesh.export.keras_layer import GPTLayer

Path = str | os.PathLike[str]


def train(
    model: Path,
    data: Path | Sequence[Path] = (),
    *,
    hooks: Sequence["Hook"] = (),
    new: bool = False,
    text_key: str = "text",
    **keys: Any,
) -> trainer.TrainResult:
    """Trains or resumes. `data` is raw text, and `keys` override the config's."""
    files = [data] if isinstance(data, str | os.PathLike) else data
    given = read_config_values(os.fspath(model), _as_overrides(keys))
    result = trainer.train(given, [os.fspath(x) for x in files], hooks, new, text_key=text_key)
    if result.signal:  # The run is saved. Now the signal may do what the program expects of it.
        signal.raise_signal(result.signal)
    return result


def load(model: Path, step: Step = "latest", **keys: Any) -> "LanguageModel":
    """A run or a Hugging Face model, to score and generate with."""
    with waiting("Importing Mesh TensorFlow"):
        from gptmesh.estimator.language_model import LanguageModel

    return LanguageModel.of(open_together(os.fspath(model), _as_overrides(keys), step))


def import_model(
    source: Path, output: Path, *, config: Path | None = None, resume: bool = False, **keys: Any
) -> None:
    """Makes a run folder from a Hugging Face model, or a GPT-Neo checkpoint and its `config`."""
    config_file = None if config is None else os.fspath(config)
    importing.import_model(
        os.fspath(source), os.fspath(output), config_file, resume, _as_overrides(keys)
    )


def export_model(
    model: Path, output: Path, format: str, step: Step = "latest", **keys: Any
) -> None:
    """Writes a `savedmodel` or an `hf` folder, with any adapters merged."""
    open_model(os.fspath(model), _as_overrides(keys), step).export(format, os.fspath(output))


def keras_layer(model: Path, step: Step = "latest", **keys: Any) -> "GPTLayer":
    """A run or a Hugging Face model as a Keras layer."""
    from gptmesh.export.keras_layer import GPTLayer

    stored = open_model(os.fspath(model), _as_overrides(keys), step)
    return GPTLayer(stored.config, stored.snapshot.weights)


def _as_overrides(keys: Mapping[str, Any]) -> list[str]:
    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    return [f"{key}={json.dumps(value, default=plain)}" for key, value in keys.items()]
