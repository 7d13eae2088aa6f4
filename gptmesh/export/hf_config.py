"""Between our config keys and the `config.json` of transformers' architectures."""

import math
from collections.abc import Mapping
from typing import Any

from gptmesh.config import Config
from gptmesh.config.messages import show
from gptmesh.errors import InputError
from gptmesh.export.hf_architectures import (
    ACTIVATIONS,
    ARCHITECTURES,
    GPT2,
    GPT_NEO,
    QWEN3,
    Architecture,
    Setting,
)

# Our own entry in their file. It holds the keys that were folded into the weights.
_NOTE = "gptmesh"
_NOTED_KEYS = ("qkv_bias", "no_bias", "scale_attention")
# transformers takes these for any architecture, in preference to the architecture's own.
_COMMON_NAMES = {
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_embd": "hidden_size",
    "n_ctx": "max_position_embeddings",
}
_MUST_BE_OFF = (
    *("scale_attn_by_inverse_layer_idx", "add_cross_attention", "pruned_heads"),
    *("quantization_config", "auto_map", "use_sliding_window", "rope_interleaved"),
    *("attention_chunk_size", "per_layer_config"),
)
# Null stands for a value that follows from other settings.
_MAY_BE_NULL = ("n_inner", "num_key_value_heads")
_WANTED = {bool: "true or false", int: "a whole number above 0", float: "a number above 0"}


def query_factor(architecture: Architecture, config: Config, weight: str) -> float:
    """Theirs is our weight times this. Queries make up for scores that they scale differently."""
    scaled = ("/q_norm/g",) if config.qk_norm else ("/q/kernel", "/q/bias")
    if architecture.scales_scores in (None, config.scale_attention) or not weight.endswith(scaled):
        return 1.0
    return config.head_width ** (0.5 if architecture.scales_scores else -0.5)


def to_hf_config(architecture: Architecture, config: Config, eos_id: int) -> dict[str, Any]:
    ours = config.to_dict()
    ours |= {
        "attention_types": ours["attention_types"] or [[["global"], config.n_layer]],
        "activation_function": ACTIVATIONS[config.activation_function][0],
        "n_inner": config.mlp_width,
        "n_kv_head": config.kv_heads,
    }
    names = {key: setting.name for key, setting in architecture.settings.items()}
    return {
        "model_type": architecture.model_type,
        "architectures": [architecture.class_name],
        **{theirs: ours[key] for key, theirs in {**names, **architecture.dropouts}.items()},
        **dict.fromkeys(architecture.bias_switches, not config.no_bias),
        **({"head_dim": config.head_width} if architecture.is_llama_style else {}),
        "tie_word_embeddings": not config.no_weight_tie,
        "bos_token_id": eos_id,
        "eos_token_id": eos_id,
        _NOTE: {key: ours[key] for key in _NOTED_KEYS},
    }


def from_hf_config(theirs: Mapping[str, Any], source: str) -> tuple[Architecture, Config]:
    """The model that their config describes. A setting that we would not honour is refused."""
    model_type = theirs.get("model_type")
    if not isinstance(model_type, str) or model_type not in ARCHITECTURES:
        raise InputError(
            f'{source}: "model_type" is {show(model_type)}, an architecture that gptmesh does '
            f"not have. Choose one of {', '.join(ARCHITECTURES)}."
        )
    architecture = ARCHITECTURES[model_type]
    for key in filter(theirs.get, _MUST_BE_OFF):
        raise _unsupported(source, key, theirs[key], "that setting off")
    if architecture.is_llama_style:
        theirs = {**theirs, **_plain_rotation(theirs, source)}
    values = _folded_keys(architecture, theirs, source) | dict(architecture.fixed)
    for key, setting in architecture.settings.items():
        if _COMMON_NAMES.get(key) in theirs:
            setting = setting._replace(name=_COMMON_NAMES[key])
        values[key] = _read(theirs, setting, source)
    values["activation_function"] = _activation(architecture, values["activation_function"], source)
    tied = Setting("tie_word_embeddings", not architecture.is_llama_style)
    values["no_weight_tie"] = not _read(theirs, tied, source)
    for key, implied in (("n_inner", 4 * values["n_embd"]), ("n_kv_head", values["n_head"])):
        if values.get(key) == implied:
            values[key] = None
    config = Config.from_dict(values, source)
    _refuse_other_attention(architecture, theirs, config)
    return architecture, config.replace(eos_id=_eos_id(theirs, config))


def biases_of(architecture: Architecture, theirs: Mapping[str, Any]) -> dict[str, bool]:
    """Our keys for a model that has every bias that theirs has."""
    if not architecture.is_llama_style:
        return {"qkv_bias": architecture is GPT2, "no_bias": False}
    switched_on = any(map(theirs.get, architecture.bias_switches))
    return {"qkv_bias": bool(theirs.get("attention_bias")), "no_bias": not switched_on}


def _read(theirs: Mapping[str, Any], setting: Setting, source: str) -> Any:
    """Stricter than our own config: to transformers, "false" in quotes would be true."""
    value = theirs.get(setting.name, setting.default)
    if value is None and (setting.default is None or setting.name in _MAY_BE_NULL):
        return None
    kind = int if setting.default is None else type(setting.default)
    right_type = type(value) is kind or (kind is float and type(value) is int)
    if kind in _WANTED and not (right_type and (kind is bool or 0 < value < math.inf)):
        raise InputError(f'{source}: "{setting.name}" is {show(value)}. Make it {_WANTED[kind]}.')
    return value


def _folded_keys(
    architecture: Architecture, theirs: Mapping[str, Any], source: str
) -> dict[str, Any]:
    for name in architecture.bias_switches:
        _read(theirs, Setting(name, False), source)
    note = theirs[_NOTE] if isinstance(theirs.get(_NOTE), dict) else {}
    plain = biases_of(architecture, theirs) | {"scale_attention": bool(architecture.scales_scores)}
    return {key: _read(note, Setting(key, plain[key]), source) for key in _NOTED_KEYS}


def _plain_rotation(theirs: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Their `rope_theta`, which transformers 5 has moved into `rope_parameters`."""
    key = "rope_scaling" if theirs.get("rope_scaling") else "rope_parameters"
    rope = {} if theirs.get(key) is None else theirs[key]
    plain = {"rope_type": "default", "type": "default", "partial_rotary_factor": 1}
    if not isinstance(rope, dict) or any(
        name != "rope_theta" and (name, value) not in plain.items() for name, value in rope.items()
    ):
        raise _unsupported(source, key, rope, "unscaled rotary positions")
    if (share := theirs.get("partial_rotary_factor")) not in (None, 1):
        raise _unsupported(source, "partial_rotary_factor", share, "whole heads rotated")
    return {name: value for name, value in rope.items() if name == "rope_theta"}


def _activation(architecture: Architecture, name: Any, source: str) -> str:
    for ours, names in ACTIVATIONS.items():
        if name in names:
            return ours
    key = architecture.settings["activation_function"].name
    known = ", ".join(names[0] for names in ACTIVATIONS.values())
    raise _unsupported(source, key, name, f"one of {known}")


def _refuse_other_attention(
    architecture: Architecture, theirs: Mapping[str, Any], config: Config
) -> None:
    kinds = list(config.layer_attention)
    if not {"global", "local"}.issuperset(kinds) or (
        architecture is GPT_NEO and config.attention_types is None
    ):
        raise _unsupported(
            config.source, "attention_types", theirs["attention_types"], "global and local layers"
        )
    needed: dict[str, Any] = {}
    if architecture is GPT_NEO:  # If both are stored, transformers goes by this one.
        needed["attention_layers"] = kinds
    else:
        needed["layer_types"] = ["full_attention"] * config.n_layer
    if architecture.is_llama_style:
        needed["head_dim"] = config.head_width
    if architecture is QWEN3:  # Its heads' width does not follow from the other settings.
        theirs = {**theirs, "head_dim": _read(theirs, Setting("head_dim", 128), config.source)}
    elif theirs.get("sliding_window"):  # Qwen3 ignores it without `use_sliding_window`.
        needed["sliding_window"] = None
    if not theirs.get("is_causal", True):
        raise _unsupported(config.source, "is_causal", theirs["is_causal"], "causal attention")
    for key, ours in needed.items():
        if theirs.get(key) not in (None, ours):
            raise _unsupported(config.source, key, theirs[key], show(ours))


def _unsupported(source: str, key: str, value: Any, wanted: str) -> InputError:
    return InputError(
        f'{source}: "{key}" is {show(value)}, which gptmesh would compute differently. '
        f"Choose a model with {wanted}."
    )


def _eos_id(theirs: Mapping[str, Any], config: Config) -> int | None:
    """None leaves it to the tokenizer: a smaller vocabulary often keeps GPT-2's 50,256 here."""
    assert config.n_vocab is not None
    given = theirs.get("eos_token_id")
    ids = given if isinstance(given, list) else [given]
    return next((id_ for id_ in ids if type(id_) is int and 0 <= id_ < config.n_vocab), None)
