"""Finds a tokenizer by name: built in, in a file or folder, or on the Hugging Face hub."""

import contextlib
import re
from collections.abc import Iterator

from gptmesh import storage
from gptmesh.errors import InputError
from gptmesh.hub import HubModel, hub_errors
from gptmesh.text_files import read_text
from gptmesh.tokenizer.builders import bytes_tokenizer
from gptmesh.tokenizer.hf_files import read_hf_tokenizer
from gptmesh.tokenizer.settings import SETTINGS_FILE, read_settings
from gptmesh.tokenizer.tokenizer import Tokenizer
from gptmesh.waiting import waiting

BUILT_IN_TOKENIZERS = ("bytes", "chars")  # These names are never paths.
# GPT-Neo's dataset configs use the short name, which the hub's cache keeps apart from the full one.
_HUB_ALIASES = {"gpt2": "openai-community/gpt2"}
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.json)")
_NOT_LOCAL = "no such file or folder"
# A tokenizer would differ if one of these were wrongly taken as absent.
_NEEDED_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.json", "merges.txt")


class ModelFiles:
    """A Hugging Face model's files, in a folder or fetched one by one from the hub."""

    def __init__(self, name: str, prefers_cache: bool = False) -> None:
        self.name, self.is_local, self._prefers_cache = name, storage.exists(name), prefers_cache
        self._hub_name = _HUB_ALIASES.get(name, name) if prefers_cache else name
        self._hub = HubModel(self._hub_name, _NOT_LOCAL)
        self._commit: str | None = None
        self.unknown: set[str] = set()  # Neither the hub nor the cache could say if these exist.

    def fetch(self, file: str) -> str | None:
        """The path of one of the files; None if it is not to be had."""
        if self.is_local:
            own = storage.join(self.name, file)
            return own if storage.exists(own) and not storage.is_dir(own) else None
        from huggingface_hub import try_to_load_from_cache

        # The cache also remembers that a file does not exist, with an object that is no path.
        with hub_errors(self.name, "model", _NOT_LOCAL):
            cached = try_to_load_from_cache(self._hub_name, file, revision=self._commit)
        if self._prefers_cache and cached is not None:
            return cached if isinstance(cached, str) else None
        try:
            path = self._hub.fetch(file, self._commit)
        except InputError:  # The cache may have a gated tokenizer, but not its optional files.
            if not self._prefers_cache or file in _NEEDED_FILES:
                raise
            path = None
        if not path and cached is None and self._hub.trouble:
            self.unknown.add(file)
        return path

    def locate(self, file: str) -> str | None:
        """`fetch` for a tokenizer: refuses if it cannot tell whether a needed file exists."""
        path = self.fetch(file)
        if file in _NEEDED_FILES and file in self.unknown:
            raise self.missing(file)
        return path

    def require(self, file: str, advice: str) -> str:
        if path := self.fetch(file):
            return path
        raise self.missing(file, advice)

    def missing(self, file: str, advice: str = "") -> InputError:
        if self._hub.trouble:
            return InputError(
                f"{self.name}: is not a local folder, its {file} is not in the cache, and the "
                f"Hugging Face hub {self._hub.trouble}. Check the name and the network, or give "
                "the model's folder."
            )
        return InputError(f"{self.name}: has no {file}. {advice}")


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Begins each error's message with `name`, if it does not already."""
    try:
        yield
    except InputError as error:
        message = str(error)
        raise InputError(message if message.startswith(name) else f"{name}: {message}") from None


def load_tokenizer(spec: str, eos_id: int | None = None) -> Tokenizer:
    """`spec` is `bytes`, a `tokenizer.json`, a model's folder or a name on the hub."""
    if spec == "chars":
        raise InputError(
            'the "chars" tokenizer is made from a text. Run `gptmesh prepare --tokenizer chars`, '
            "and name the tokenizer.json that it writes."
        )
    with naming(spec):
        if spec == "bytes":
            return bytes_tokenizer(eos_id)
        files = ModelFiles(spec, prefers_cache=True)
        if storage.is_dir(spec):
            if files.fetch(SETTINGS_FILE) and (path := files.fetch("tokenizer.json")):
                return _from_file(path, eos_id)
            return read_hf_tokenizer(files.fetch, eos_id)
        if files.is_local:
            return _from_file(spec, eos_id)
        if _HUB_NAME.fullmatch(spec):
            with waiting(f"Fetching the tokenizer of {spec}"):
                return read_hf_tokenizer(files.locate, eos_id)
    raise InputError(
        f"{spec}: no such tokenizer. Give bytes, chars, a tokenizer.json or a Hugging Face name."
    )


def _from_file(path: str, eos_id: int | None) -> Tokenizer:
    return Tokenizer.from_json(read_text(path), eos_id, read_settings(path))
