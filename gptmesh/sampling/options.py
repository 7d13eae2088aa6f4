"""How text is sampled."""

import dataclasses
import json
import logging
import math
import numbers
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from gptmesh.errors import InputError

if TYPE_CHECKING:
    from gptmesh.config import Config
    from gptmesh.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class SamplingOptions:
    max_tokens: int = 100
    temperature: float = 1.0  # 0 is greedy.
    top_k: int = 0  # 0 is off.
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        for name, dtype in OPTION_TYPES.items():
            value, is_whole = getattr(self, name), dtype.startswith("int")
            if not isinstance(value, numbers.Real) or (is_whole and value % 1):
                raise InputError(f"{name} is {value!r}. Give a {'whole ' * is_whole}number.")
        rules = {
            "max_tokens": (0 <= self.max_tokens <= 2**24, "from 0 to 16,777,216"),
            "temperature": (0 <= self.temperature < math.inf, "of 0 (greedy) or more"),
            "top_k": (0 <= self.top_k < 2**31, "of 0 (off) or more"),
            "top_p": (0 < self.top_p <= 1, "above 0, and at most 1 (off)"),
            "repetition_penalty": (0 < self.repetition_penalty < math.inf, "above 0; 1 is off"),
            "seed": (0 <= self.seed < 2**63, "from 0 to 2^63 - 1"),
        }
        for name, (holds, wanted) in rules.items():
            if not holds:
                raise InputError(f"{name} is {getattr(self, name)}. Give a number {wanted}.")


@dataclasses.dataclass(frozen=True)
class SampledIds:
    """Which of a model's ids may be sampled and how, and which start and end a sample."""

    count: int  # A model may have more ids than its tokenizer, and those stand for no text.
    entmax: bool
    start: int  # An empty prompt is this token.
    eos: tuple[int, ...]
    bos: int | None = None  # What the tokenizer puts before each text.

    @classmethod
    def of(cls, config: "Config", tokenizer: "Tokenizer | None") -> "SampledIds":
        assert config.n_vocab is not None
        start, eos = config.eos_id or 0, () if config.eos_id is None else (config.eos_id,)
        if tokenizer is None:
            return cls(config.n_vocab, config.entmax_sampling, start, eos)
        return cls(
            min(tokenizer.n_vocab, config.n_vocab),
            config.entmax_sampling,
            start if tokenizer.bos_id is None else tokenizer.bos_id,
            tokenizer.eos_ids if config.eos_id in tokenizer.eos_ids else eos,
            tokenizer.bos_id,
        )


# The default of `chat` and `model.chat`, whose answers should end by themselves.
MAX_ANSWER_TOKENS = 1024

OPTION_TYPES = {
    "max_tokens": "int32",
    "temperature": "float32",
    "top_k": "int32",
    "top_p": "float32",
    "repetition_penalty": "float32",
    "seed": "int64",
}

# The settings of generation_config.json that we apply, and our options for them. The later wins.
_MODELS_OPTIONS = {
    **{name: name for name in ("temperature", "top_k", "top_p", "repetition_penalty")},
    "max_new_tokens": "max_tokens",
    "do_sample": "temperature",
}
# The others that change an answer, in transformers, vLLM or llama.cpp, by their idle values.
_OFF_AT_ZERO = (
    *("min_p", "top_h", "epsilon_cutoff", "eta_cutoff", "xtc_probability", "mirostat"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "presence_penalty"),
    *("frequency_penalty", "min_length", "min_new_tokens", "exponential_decay_length_penalty"),
    *("stop_strings", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias"),
    *("force_words_ids", "forced_bos_token_id", "forced_eos_token_id", "token_healing"),
    *("penalty_alpha", "dola_layers", "watermarking_config"),
)
_OFF_AT_ONE = (
    *("typical_p", "num_beams", "guidance_scale", "encoder_repetition_penalty", "penalty_repeat"),
)
_warned_of: "weakref.WeakSet[Tokenizer]" = weakref.WeakSet()


def checked_options(given: Mapping[str, Any]) -> SamplingOptions:
    for name in given.keys() - OPTION_TYPES:
        raise InputError(f"`{name}` is not a sampling option. Use {', '.join(OPTION_TYPES)}.")
    return SamplingOptions(**given)


def answer_options(tokenizer: "Tokenizer", given: Mapping[str, Any]) -> SamplingOptions:
    """For a chat's answer: the `given` options, and else the model's own defaults."""
    generation = tokenizer.settings.generation_config or {}
    defaults, invalid = valid_defaults(generation)
    for name in invalid:
        if (option := _MODELS_OPTIONS[name]) not in given:
            value, flag = json.dumps(generation[name]), "--" + option.replace("_", "-")
            raise InputError(
                f'the model\'s generation_config.json has "{name}": {value}, which is not valid. '
                f"Correct it, or give {flag}."
            )
    options = checked_options({"max_tokens": MAX_ANSWER_TOKENS, **defaults, **given})
    if (others := other_settings(generation)) and tokenizer not in _warned_of:
        _warned_of.add(tokenizer)
        logger.warning(
            "The model's generation_config.json sets %s, which gptmesh does not apply.",
            ", ".join(map(json.dumps, others)),
        )
    return options


def valid_defaults(generation: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Our options from a generation_config.json, and the names of its settings that are invalid."""
    defaults: dict[str, Any] = {}
    invalid = []
    for name, option in _MODELS_OPTIONS.items():
        if (value := generation.get(name)) is None:
            continue
        if name == "do_sample" and isinstance(value, bool):
            defaults |= {} if value else {option: 0.0}
        elif name != "do_sample" and _is_valid(option, value):
            defaults[option] = int(value) if OPTION_TYPES[option] == "int32" else value
        else:
            invalid.append(name)
    return defaults, invalid


def other_settings(generation: Mapping[str, Any]) -> list[str]:
    """The settings of a generation_config.json that change an answer, and are no option of ours."""
    return [
        name
        for name, value in generation.items()
        if (name in _OFF_AT_ZERO and value) or (name in _OFF_AT_ONE and value not in (None, 1))
    ]


def _is_valid(option: str, value: Any) -> bool:
    try:
        SamplingOptions(**{option: value})
    except InputError:
        return False
    return not isinstance(value, bool) and value < 2**31
