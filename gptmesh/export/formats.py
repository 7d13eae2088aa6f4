"""Exporting in a format given by name."""

from gptmesh.config import Config
from gptmesh.data import Tokenizer
from gptmesh.errors import InputError
from gptmesh.export.hf_export import check_hf_export, export_hf
from gptmesh.model.weights import Weights

FORMATS = ("savedmodel", "hf")


def export(
    kind: str, config: Config, weights: Weights, tokenizer: Tokenizer | None, output: str
) -> None:
    """Adapters must be merged into `weights`."""
    if kind not in FORMATS:
        raise InputError(f'"{kind}" is not a format. Use one of {", ".join(FORMATS)}.')
    if kind == "hf":
        export_hf(config, weights, _required(tokenizer, config), output)
        return
    from gptmesh.export.savedmodel import export_savedmodel

    export_savedmodel(config, weights, tokenizer, output)


def check_exportable(kind: str, config: Config, tokenizer: Tokenizer | None) -> None:
    """Refuses, before any training, a model that the format will not be able to hold."""
    if kind == "hf":
        check_hf_export(config, _required(tokenizer, config))


def _required(tokenizer: Tokenizer | None, config: Config) -> Tokenizer:
    if tokenizer is None:
        raise InputError(
            f"{config.model_path}: has no tokenizer, which a Hugging Face folder needs. "
            'Set "tokenizer_path" in its dataset config, or export a savedmodel.'
        )
    return tokenizer
