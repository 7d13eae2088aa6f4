"""Finds a tokenizer by name: built in, in a file or folder, or on the Hugging Face hub."""

import re
from pathlib import Path

from gptmesh import storage
from gptmesh.errors import InputError
from gptmesh.hub import HubModel
from gptmesh.text_files import read_text
from gptmesh.tokenizer.builders import bytes_tokenizer
from gptmesh.tokenizer.hf_files import Locate, read_hf_tokenizer
from gptmesh.tokenizer.settings import SETTINGS_FILE, read_settings
from gptmesh.tokenizer.tokenizer import Tokenizer
from gptmesh.waiting import waiting

BUILT_IN_TOKENIZERS = ("bytes", "chars")  # These names are never paths.
# GPT-Neo's dataset configs use the short name, which the hub's cache keeps apart from the full one.
_HUB_ALIASES = {"gpt2": "openai-community/gpt2"}
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.json)")
_VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "merges.txt")


def load_tokenizer(spec: str, eos_id: int | None = None) -> Tokenizer:
    """`spec` is `bytes`, a `tokenizer.json`, a model's folder or a name on the hub."""
    if spec == "chars":
        raise InputError(
            'the "chars" tokenizer is made from a text. Run `gptmesh prepare --tokenizer chars`, '
            "and name the tokenizer.json that it writes."
        )
    try:
        if spec == "bytes":
            return bytes_tokenizer(eos_id)
        if storage.is_dir(spec):
            if _in_folder(spec, SETTINGS_FILE) and (path := _in_folder(spec, "tokenizer.json")):
                return _from_file(path, eos_id)
            return read_hf_tokenizer(lambda name: _in_folder(spec, name), eos_id)
        if storage.exists(spec):
            return _from_file(spec, eos_id)
        if _HUB_NAME.fullmatch(spec):
            with waiting(f"Fetching the tokenizer of {spec}"):
                return read_hf_tokenizer(_on_hub(spec), eos_id)
    except InputError as error:
        raise InputError(
            str(error) if str(error).startswith(spec) else f"{spec}: {error}"
        ) from None
    raise InputError(
        f"{spec}: no such tokenizer. Give bytes, chars, a tokenizer.json or a Hugging Face name."
    )


def _from_file(path: str, eos_id: int | None) -> Tokenizer:
    return Tokenizer.from_json(read_text(path), eos_id, read_settings(path))


def require_known_to_lack(model: str, file: str, trouble: str, cache: Path | None = None) -> None:
    """While the hub fails, only the cache can say that a model has no such file."""
    import huggingface_hub

    if huggingface_hub.try_to_load_from_cache(model, file, cache) is None:
        raise InputError(
            f"{model}: its {file}, with the special tokens and the chat template, is not in the "
            f"cache, and the Hugging Face hub {trouble}. Check the network, or give a folder."
        )


def _in_folder(folder: str, name: str) -> str | None:
    path = storage.join(folder, name)
    return path if storage.exists(path) else None


def _on_hub(spec: str) -> Locate:
    import huggingface_hub

    model = _HUB_ALIASES.get(spec, spec)
    hub = HubModel(model, "no such file")

    def locate(name: str) -> str | None:
        # The cache also remembers that a file does not exist, with an object that is no path.
        if (cached := huggingface_hub.try_to_load_from_cache(model, name)) is not None:
            return cached if isinstance(cached, str) else None
        try:
            path = hub.fetch(name)
        except InputError:
            if name in _VOCABULARY_FILES:
                raise
            path, hub.trouble = None, "gives no answer"
        if path is None and hub.trouble:
            if name in _VOCABULARY_FILES:
                raise InputError(
                    f"is not a file here, and the Hugging Face hub {hub.trouble}. "
                    "Check the name and the network, or give a tokenizer.json."
                )
            if name == "tokenizer_config.json":
                require_known_to_lack(model, name, hub.trouble)
        return path

    return locate
