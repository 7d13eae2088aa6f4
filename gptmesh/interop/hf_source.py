"""A Hugging Face model or its adapters, in a local folder or on the hub."""

import functools
import logging
import os

from gptmesh import storage
from gptmesh.config import read_json_object
from gptmesh.errors import InputError
from gptmesh.interop.safetensors_files import INDEX_FILE, SINGLE_FILE
from gptmesh.tokenizer.hf_files import Locate
from gptmesh.tokenizer.loading import ModelFiles

logger = logging.getLogger(__name__)

ADAPTER_CONFIG = "adapter_config.json"


class ModelSource(ModelFiles):
    def __init__(self, name: str) -> None:
        if storage.is_remote(name):
            raise InputError(f"{name}: is remote. Copy the model to a local folder first.")
        super().__init__(name)
        if not (path := self.fetch("config.json") or self.fetch(ADAPTER_CONFIG)):
            raise self.missing("config.json", "Give a Hugging Face model's name or folder.")
        self.config_path = path
        # The cache names a snapshot after its commit. Keep to it, even if the branch moves.
        self._commit = os.path.basename(os.path.dirname(path))

    @functools.cached_property
    def adapter_config_path(self) -> str | None:
        """None unless these are PEFT's adapters. Some trainers put a config.json beside them."""
        if self.config_path.endswith(ADAPTER_CONFIG):
            return self.config_path
        path = self.fetch(ADAPTER_CONFIG)
        if path and (self.fetch(SINGLE_FILE) or self.fetch(INDEX_FILE)):
            raise InputError(
                f"{self.name}: holds both a whole model and adapters, which may or may not be "
                f"merged into it. Give a folder without {ADAPTER_CONFIG}, or one with the adapters "
                "alone."
            )
        return path

    def base(self) -> "ModelSource":
        """The model that its adapters were trained on, or else itself."""
        if (path := self.adapter_config_path) is None:
            return self
        name = read_json_object(path).get("base_model_name_or_path")
        advice = f'Correct "base_model_name_or_path" in {path}.'
        if not name or not isinstance(name, str):
            raise InputError(f"{self.name}: names no base model. {advice}")
        try:
            base = ModelSource(name)
        except InputError as error:
            raise InputError(f"{error} It is the base of {self.name}. {advice}") from None
        if base.adapter_config_path:
            raise InputError(f"{self.name}: its base, {name}, is only adapters too. {advice}")
        return base

    def tokenizer_files(self, base: "ModelSource") -> Locate:
        """Adapters may bring a tokenizer, or only a template, in place of their base's."""
        # Their own tokenizer.json needs their settings. Without it, a file that is not cached may
        # simply not exist: a download of a whole model does not record which files it lacks.
        fetch = self.locate if self.fetch("tokenizer.json") else self.fetch
        files = "tokenizer.json", "tokenizer_config.json"
        if unknown := [file for file in files if not fetch(file) and file in self.unknown]:
            logger.warning(
                "%s: has no %s in the cache, and the hub %s. It is taken to have none, and "
                "the tokenizer files that it lacks are looked for in %s.",
                *(self.name, " or ".join(unknown), self._hub.trouble, base.name),
            )

        def locate(file: str) -> str | None:
            if file == "config.json":
                return base.config_path
            own = fetch(file)
            if file == "chat_template.jinja" and fetch("tokenizer_config.json"):
                return own  # The base's file would override a template in that one.
            return own or base.locate(file)

        return locate
