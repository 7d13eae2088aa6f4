"""A Hugging Face model's files, in a local folder or fetched one by one from the hub."""

import functools
import os
from pathlib import Path

from gptmesh import storage
from gptmesh.config import read_json_object
from gptmesh.errors import InputError
from gptmesh.hub import HubModel
from gptmesh.interop.safetensors_files import INDEX_FILE, SINGLE_FILE
from gptmesh.tokenizer import Tokenizer
from gptmesh.tokenizer.hf_files import Locate, read_hf_tokenizer
from gptmesh.tokenizer.loading import require_known_to_lack

ADAPTER_CONFIG = "adapter_config.json"


class ModelSource:
    """`folder` holds the config, and every file for which `fetch` has returned a path."""

    def __init__(self, name_or_folder: str) -> None:
        self.name = self.folder = name_or_folder
        self._commit: str | None = None
        self._hub = HubModel(self.name, "no such folder")
        if storage.is_remote(self.name):
            raise InputError(f"{self.name}: is remote. Copy the model to a local folder first.")
        self._is_local = os.path.exists(self.name)
        config_path = self.fetch("config.json") or self.fetch(ADAPTER_CONFIG)
        if config_path is None:
            raise self.missing("config.json", "Give a Hugging Face model's name or folder.")
        self.config_path = config_path
        if not self._is_local:
            self.folder = os.path.dirname(config_path)
            # The cache names a snapshot after its commit. Keep to it, even if the branch moves.
            self._commit = os.path.basename(self.folder)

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

        def locate(file: str) -> str | None:
            if file == "config.json":
                return base.config_path
            own = self.fetch(file)
            if file == "chat_template.jinja" and self.fetch("tokenizer_config.json"):
                return own  # The base's file would override a template in that one.
            return own or base.fetch(file)

        return locate

    def fetch(self, file: str) -> str | None:
        """The local path of one of the model's files; None if it is not to be had."""
        if self._is_local:
            path = os.path.join(self.folder, file)
            return path if os.path.isfile(path) else None
        return self._hub.fetch(file, self._commit)

    def tokenizer(self, n_vocab: int, n_ctx: int, files: Locate | None = None) -> Tokenizer:
        """The tokenizer of a model of that size, with all that an export writes back."""
        fetch = functools.cache(files or self.fetch)
        if not (fetch("tokenizer.json") or (fetch("vocab.json") and fetch("merges.txt"))):
            raise self.missing("tokenizer.json", "Save the model's tokenizer beside its weights.")
        try:
            tokenizer = read_hf_tokenizer(fetch, n_vocab=n_vocab, n_ctx=n_ctx)
        except InputError as error:
            is_named = str(error).startswith((self.name, self.folder))
            raise InputError(str(error) if is_named else f"{self.name}: {error}") from None
        if tokenizer.n_vocab > n_vocab:
            raise InputError(
                f"{self.name}: its tokenizer has {tokenizer.n_vocab} ids, but the model only "
                f"{n_vocab}. Use the tokenizer that the model was trained with."
            )
        if not fetch("tokenizer_config.json") and self._hub.trouble:
            cache = Path(self.folder).parents[2]  # Above the model and its snapshots.
            require_known_to_lack(self.name, "tokenizer_config.json", self._hub.trouble, cache)
        if tokenizer.n_put_before > 1:
            raise InputError(
                f"{self.name}: its tokenizer puts {tokenizer.n_put_before} tokens before each "
                "text, and gptmesh can put only one. Use another model."
            )
        return tokenizer

    def missing(self, files: str, advice: str) -> InputError:
        """The error for needed files that `fetch` did not find."""
        if self._hub.trouble:
            return InputError(
                f"{self.name}: is not a local folder, its {files} is not in the cache, and the "
                f"Hugging Face hub {self._hub.trouble}. Check the name and the network."
            )
        return InputError(f"{self.name}: has no {files}. {advice}")
