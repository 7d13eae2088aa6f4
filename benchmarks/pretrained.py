"""The files of a Hugging Face model, in a folder, or fetched once and then read from the cache."""

from pathlib import Path

import huggingface_hub

_FILES = ["config.json", "generation_config.json", "model.safetensors", "tokenizer*.json"]


def download(model: str) -> None:
    if not Path(model).is_dir():
        huggingface_hub.snapshot_download(model, allow_patterns=_FILES)


def path(model: str, file: str) -> Path:
    if Path(model).is_dir():
        return Path(model, file)
    return Path(huggingface_hub.hf_hub_download(model, file, local_files_only=True))
