"""Finds a tokenizer by name: built in, in a file or folder, or on the Hugging Face hub."""

import json
import re
from collections.abc import Callable

from tokenizers import models

from gptmesh import storage
from gptmesh.data.text_files import read_text
from gptmesh.data.tokenizer import END_OF_TEXT, Tokenizer, require_ids_in_range
from gptmesh.data.tokenizer_builders import byte_level, bytes_tokenizer
from gptmesh.errors import InputError
from gptmesh.waiting import waiting

# GPT-Neo's dataset configs use the short name, which the hub's cache keeps apart from the full one.
_HUB_ALIASES = {"gpt2": "openai-community/gpt2"}
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.json)")

_Locate = Callable[[str], str | None]  # A file's name to its path, if the source has it.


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
            return _from_model_files(lambda name: _in_folder(spec, name), eos_id)
        if storage.exists(spec):
            return Tokenizer.from_json(read_text(spec), eos_id)
        if _HUB_NAME.fullmatch(spec):
            with waiting(f"Fetching the tokenizer of {spec}"):
                return _from_model_files(lambda name: _on_hub(spec, name), eos_id)
    except InputError as error:
        raise InputError(
            str(error) if str(error).startswith(spec) else f"{spec}: {error}"
        ) from None
    raise InputError(
        f"{spec}: no such tokenizer. Give bytes, chars, a tokenizer.json or a Hugging Face name."
    )


def _from_model_files(locate: _Locate, eos_id: int | None) -> Tokenizer:
    if path := locate("tokenizer.json"):
        text = read_text(path)
    elif (vocab := locate("vocab.json")) and (merges := locate("merges.txt")):
        text = _gpt2_style_json(vocab, merges)
    else:
        raise InputError(
            "has neither tokenizer.json nor vocab.json with merges.txt. Check the name."
        )
    if eos_id is None and (settings := locate("tokenizer_config.json")):
        eos_id = _declared_eos_id(settings, text)
    return Tokenizer.from_json(text, eos_id)


def _gpt2_style_json(vocab_path: str, merges_path: str) -> str:
    vocab, lines = storage.read_json(vocab_path), read_text(merges_path).split("\n")
    pairs = [line.partition(" ")[::2] for line in lines if line and not line.startswith("#version")]
    try:
        inner = byte_level(models.BPE(vocab, pairs))
    except Exception as error:  # The library raises no narrower class.
        raise InputError(
            f"vocab.json and merges.txt are no tokenizer ({error}). Restore them from a copy."
        ) from None
    require_ids_in_range(vocab)
    if END_OF_TEXT in vocab:
        inner.add_special_tokens([END_OF_TEXT])
    return str(inner.to_str())


def _declared_eos_id(settings_path: str, tokenizer_json: str) -> int | None:
    settings = storage.read_json(settings_path)
    try:
        marker = settings["eos_token"]
        marker = marker["content"] if isinstance(marker, dict) else marker
        added = json.loads(tokenizer_json)["added_tokens"]
        return {token["content"]: int(token["id"]) for token in added}[marker]
    except (LookupError, TypeError, ValueError):
        return None  # The usual spellings are tried next, and a broken tokenizer is named there.


def _in_folder(folder: str, name: str) -> str | None:
    path = storage.join(folder, name)
    return path if storage.exists(path) else None


def _on_hub(model: str, name: str) -> str | None:
    import huggingface_hub
    from huggingface_hub import errors

    model = _HUB_ALIASES.get(model, model)
    try:
        cached = huggingface_hub.try_to_load_from_cache(model, name)
        return cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(model, name)
    except errors.GatedRepoError:  # A kind of `RepositoryNotFoundError`, so it comes first.
        raise InputError(
            "is a gated model. Accept its terms on its Hugging Face page, then run `hf auth login`."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            "is neither a file here nor a public model on the Hugging Face hub. Check the name."
        ) from None
    except Exception as error:  # Which classes come depends on the hub library's HTTP client.
        # The library reports a mirror's bare 404 as a lost connection.
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        unreachable = isinstance(error, errors.LocalEntryNotFoundError) and status != 404
        absent = isinstance(error, errors.EntryNotFoundError) and not unreachable
        if absent or name == "tokenizer_config.json":
            return None
        raise InputError(
            "is not a file here, and the Hugging Face hub cannot be reached. "
            "Check the name and the network, or give a tokenizer.json."
        ) from None
