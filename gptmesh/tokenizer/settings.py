"""What a tokenizer needs beyond its `tokenizer.json`. It is stored with data sets and runs."""

import contextlib
import dataclasses
from typing import Any

from gptmesh import ownership, storage
from gptmesh.errors import InputError, require_known_version

FORMAT_VERSION = 1
SETTINGS_FILE = "tokenizer.settings.json"
SENTENCEPIECE_FILE = "tokenizer.model"


@dataclasses.dataclass(frozen=True)
class Settings:
    """The defaults are those of a tokenizer that gptmesh 0.1.0 stored."""

    bos_id: int | None = None  # Goes before each text.
    eos_ids: tuple[int, ...] = ()  # Any of them ends a sample. The first closes a document.
    # From tokenizer_config.json: the special tokens' names, the chat template, the padding side.
    tokenizer_config: dict[str, Any] = dataclasses.field(default_factory=dict)

    # The rest describes the model that the weights came from, so only checkpoints hold it.
    token_ids: dict[str, Any] | None = None  # From config.json; None without a Hugging Face source.
    generation_config: dict[str, Any] | None = None
    context: int = 0  # The longest that the weights were trained at.
    model_config: dict[str, Any] | None = None  # All of config.json.
    source: str | None = None  # A multimodal model's name or folder, where its other towers are.
    # The bytes of tokenizer.model. We never read it, but other programs need it.
    sentencepiece: bytes | None = dataclasses.field(default=None, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """What JSON can hold."""
        return {key: x for key, x in dataclasses.asdict(self).items() if key != "sentencepiece"}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Settings":
        return cls(**{**fields, "eos_ids": tuple(fields.get("eos_ids", ()))})

    def without_model(self) -> "Settings":
        return Settings(self.bos_id, self.eos_ids, self.tokenizer_config)


def settings_path(tokenizer_path: str) -> str:
    return tokenizer_path.removesuffix(".json") + ".settings.json"


def write_settings(tokenizer_path: str, settings: Settings) -> None:
    fields = {key: getattr(settings, key) for key in ("bos_id", "eos_ids", "tokenizer_config")}
    content = storage.json_bytes({"format_version": FORMAT_VERSION, **fields})
    ownership.replace(settings_path(tokenizer_path), content, ownership.VERSIONED)


def read_settings(tokenizer_path: str) -> Settings | None:
    """The settings that lie beside a `tokenizer.json`, if any do."""
    path = settings_path(tokenizer_path)
    if not storage.exists(path):
        return None
    with contextlib.suppress(KeyError, TypeError, ValueError):
        fields = dict(storage.read_json(path))
        require_known_version(path, fields.pop("format_version"), FORMAT_VERSION)
        settings = Settings.from_dict(fields)
        ids = [settings.bos_id or 0, *settings.eos_ids]
        if all(type(i) is int for i in ids) and isinstance(settings.tokenizer_config, dict):
            return settings
    raise InputError(f"{path}: is not as gptmesh wrote it. Restore it from a copy.")
