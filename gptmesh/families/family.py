"""What a family says: how its `config.json` maps to our keys, and its tensors to our weights."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

from gptmesh.config import Config
from gptmesh.config.messages import show
from gptmesh.errors import InputError
from gptmesh.families.llama_cpp import Gguf

Values = dict[str, Any]

# Our keys, and the names that transformers takes in any family, in preference to the family's own.
COMMON_KEYS = {
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_embd": "hidden_size",
    "n_ctx": "max_position_embeddings",
    "n_vocab": "vocab_size",
}
_WANTED = {bool: "true or false", int: "a whole number above 0", float: "a number above 0"}


class HfConfig:
    """A `config.json` that is being read. It remembers which settings were asked for."""

    def __init__(self, values: Mapping[str, Any], defaults: Mapping[str, Any], source: str) -> None:
        self.values, self.source, self._defaults = values, source, defaults
        self.asked: set[str] = set()

    def raw(self, name: str) -> Any:
        self.asked.add(name)
        return self.values.get(name, self._defaults.get(name))

    def get(self, name: str, kind: type | None = None, nullable: bool = False) -> Any:
        """A setting of its default's type. One with no default is a whole number or null."""
        value, default = self.raw(name), self._defaults.get(name)
        if value is None and (nullable or default is None):
            return None
        return self.checked(name, value, kind or (int if default is None else type(default)))

    def checked(self, name: str, value: Any, kind: type) -> Any:
        """Stricter than our own config: to transformers, "false" in quotes would be true."""
        right_type = type(value) is kind or (kind is float and type(value) is int)
        if kind in _WANTED and not (right_type and (kind is bool or 0 < value < 2**63)):
            wanted = "smaller" if right_type and value > 0 else _WANTED[kind]
            raise InputError(f'{self.source}: "{name}" is {show(value)}. Make it {wanted}.')
        return value

    def refuse(self, name: str, wanted: str) -> NoReturn:
        raise InputError(
            f'{self.source}: "{name}" is {show(self.raw(name))}, which gptmesh would compute '
            f"differently. Choose a model with {wanted}."
        )


class Conversion(NamedTuple):
    """Settings that differ from our keys by more than their names."""

    read: Callable[[HfConfig, Values], Values]  # It is also given our keys so far.
    write: Callable[[Config], Values]


class Parameter(str):
    """In a family's `names`: a tensor's own name, which has no ".weight" after it."""


class TokenizerClass(NamedTuple):
    """The class with which transformers loads a family's tokenizer."""

    name: str = "PreTrainedTokenizer"  # This one takes tokenizer.json as it is.
    is_forced: bool = False  # Even if the folder names another.
    byte_level_name: str | None = None  # An export of a byte-level tokenizer names this class.
    is_forced_if_multimodal: bool = False


GENERIC_TOKENIZER = TokenizerClass()


@dataclasses.dataclass(frozen=True)
class Family:
    """A model can be exported to a family if writing its config and reading it back loses nothing.

    So `write` need not refuse anything: it writes the nearest that the family has.
    """

    model_type: str
    class_name: str
    defaults: Mapping[str, Any]  # Of their settings, where a file leaves one out.
    keys: Mapping[str, str]  # Our key, and their setting of the same meaning.
    fixed: Mapping[str, Any]  # Our keys that have one value here, if that is not our default.
    conversions: tuple[Conversion, ...]
    # Our layer (within a block, if it is in one) and their module. Layers that share a module lie
    # side by side in its tensors, in this order. "{expert}" stands for an expert's number.
    names: Mapping[str, str]
    prefix: str = "model."  # Of every tensor's name but the head's.
    block: str = "layers"
    head: str = "lm_head"
    inputs_first: bool = False  # Matrices are stored as GPT-2's Conv1D has them, not as nn.Linear.
    joins_by_head: bool = False  # q, k and v lie side by side within each head.
    gain_offset: float = 0.0  # A norm's gain is this plus what is stored.
    folds_qkv_bias: bool = False  # It has none, but can hold ours if that of the queries is zero.
    context_names: tuple[str, ...] = ()  # Further settings for `n_ctx`, which other readers need.
    # Modules that transformers calls otherwise than the files do. PEFT goes by transformers.
    module_names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    unused: tuple[str, ...] = ()  # How the names of tensors begin that transformers passes over.
    last_resort: bool = False  # A model with no `family` gets this one only if no other holds it.
    # Other programs choose these two by `model_type`, so a derived family does not inherit them.
    tokenizer: TokenizerClass = GENERIC_TOKENIZER
    gguf: Gguf | None = None

    def derive(self, model_type: str, class_name: str, **changes: Any) -> "Family":
        """A relative. A table in `changes` is laid over this one's, and None removes an entry."""
        changes = {"tokenizer": GENERIC_TOKENIZER, "gguf": None, **changes}
        for name in ("keys", "fixed", "names"):
            merged = {**getattr(self, name), **changes.get(name, {})}
            changes[name] = {key: value for key, value in merged.items() if value is not None}
        changes["defaults"] = {**self.defaults, **changes.get("defaults", {})}
        return dataclasses.replace(self, model_type=model_type, class_name=class_name, **changes)
