"""Putting a text model back beside the towers of the multimodal model that it came from."""

import contextlib
from collections.abc import Mapping
from typing import Any

from gptmesh import storage
from gptmesh.config import Config, read_json_object
from gptmesh.errors import InputError, setting
from gptmesh.families.family import Family, Values
from gptmesh.families.multimodal import MULTIMODAL, TEXT_CONFIG
from gptmesh.interop.hf_config import from_hf_config, is_kept, to_hf_config
from gptmesh.interop.hf_folder import open_folder
from gptmesh.interop.hf_source import ModelSource
from gptmesh.interop.safetensors_files import OutputTensor
from gptmesh.tokenizer import Tokenizer

_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)


class Towers:
    """All of a source but its text model. No checkpoint holds that, so it is read from there."""

    def __init__(self, source: ModelSource, settings: Values) -> None:
        self._source, self._settings = source, settings
        self._folder = open_folder(source, *from_hf_config(settings, source.config_path))

    @staticmethod
    def of(config: Config, tokenizer: Tokenizer, family: Family) -> "Towers | None":
        """None if the export is of a text model alone."""
        if config.family not in MULTIMODAL:
            return None
        settings, name = tokenizer.settings.model_config or {}, tokenizer.settings.source
        alone = f"{setting('family', family.model_type)} to export the text model alone"
        if not name or settings.get("model_type") != config.family:
            raise InputError(
                f"{config.source}: was not read from a {config.family} model, so it lacks the "
                f"other towers of one. Add {alone}."
            )
        for ignored in filter(to_hf_config(family, config).get, MULTIMODAL[config.family].ignores):
            raise InputError(
                f'{config.source}: transformers would ignore "{ignored}" in a {config.family} '
                f"model. Add {alone}."
            )
        for candidate in filter(None, (name, config.init_from)):
            with contextlib.suppress(InputError):
                source = ModelSource(candidate).base()
                if read_json_object(source.config_path) == settings:
                    return Towers(source, settings)
        raise InputError(
            f"{config.source}: its other towers are in {name}, which is out of reach or has "
            f"changed. Name that model with {setting('init_from', 'NAME')}, or add {alone}."
        )

    def beside(self, text: Mapping[str, OutputTensor]) -> dict[str, OutputTensor]:
        """Every tensor, under the source's name for it."""
        files, names, others = self._folder
        renamed = {names[name]: tensor for name, tensor in text.items()}
        return renamed | {name: files.unchanged(name) for name in others}

    def around(self, text: Values, token_ids: Mapping[str, Any]) -> Values:
        """The whole config.json, from that of the text model."""
        outer = {name: value for name, value in self._settings.items() if is_kept(name)}
        shared = {name: text[name] for name in ("torch_dtype", "tie_word_embeddings")}
        inner = {name: value for name, value in text.items() if name != "architectures"}
        return outer | shared | {TEXT_CONFIG: inner | dict(token_ids)}

    def write_processor(self, output: str) -> None:
        for file in _PROCESSOR_FILES:
            if path := self._source.fetch(file):
                settings = read_json_object(path)
                settings.pop("chat_template", None)  # The tokenizer's files have today's.
                storage.write_json(storage.join(output, file), settings)
