"""Between our config keys and the `config.json` of transformers' GPT-2 and GPT-Neo."""

import math
from collections.abc import Mapping
from typing import Any

from gptmesh.config import Config
from gptmesh.config.messages import show
from gptmesh.errors import InputError
from gptmesh.export.hf_tensors import Architecture

_NORM_EPSILON = 1e-5
# Our own entry in their file. It holds the keys that their architecture has no name for.
_NOTE = "gptmesh"

# Our key: their key, and its value where a file leaves it out.
_KEYS: dict[Architecture, dict[str, tuple[str, Any]]] = {
    "gpt2": {
        "n_layer": ("n_layer", 12),
        "n_head": ("n_head", 12),
        "n_embd": ("n_embd", 768),
        "n_ctx": ("n_positions", 1024),
        "n_vocab": ("vocab_size", 50257),
        "scale_attention": ("scale_attn_weights", True),
    },
    "gpt_neo": {
        "n_layer": ("num_layers", 24),
        "n_head": ("num_heads", 16),
        "n_embd": ("hidden_size", 2048),
        "n_ctx": ("max_position_embeddings", 2048),
        "n_vocab": ("vocab_size", 50257),
        "attention_types": ("attention_types", [[["global", "local"], 12]]),
        "local_attention_radius": ("window_size", 256),
    },
}
# transformers takes these for any architecture, in preference to the architecture's own.
_COMMON_NAMES = {
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_embd": "hidden_size",
    "n_ctx": "max_position_embeddings",
}
_DROPOUTS = {
    "gpt2": {
        "embed_dropout": "embd_pdrop",
        "attn_dropout": "attn_pdrop",
        "res_dropout": "resid_pdrop",
    },
    "gpt_neo": {
        "embed_dropout": "embed_dropout",
        "attn_dropout": "attention_dropout",
        "res_dropout": "resid_dropout",
    },
}
_CLASSES = {"gpt2": "GPT2LMHeadModel", "gpt_neo": "GPTNeoForCausalLM"}
# Each of ours, with their names for it. The first is the one that we write.
_ACTIVATIONS = {
    "gelu": ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"),
    "gelu_exact": ("gelu", "gelu_python"),
    "relu": ("relu",),
    "silu": ("silu", "swish"),
}
_MUST_BE_OFF = (
    "scale_attn_by_inverse_layer_idx",
    "add_cross_attention",
    "pruned_heads",
    "quantization_config",
    "auto_map",
)


def query_divisor(architecture: Architecture, config: Config) -> float:
    """Their q kernel is ours over this: their GPT-Neo does not scale its scores."""
    folded = architecture == "gpt_neo" and config.scale_attention
    return math.sqrt(config.n_embd // config.n_head) if folded else 1.0


def to_hf_config(architecture: Architecture, config: Config, eos_id: int) -> dict[str, Any]:
    ours = config.to_dict()
    ours["attention_types"] = ours["attention_types"] or [[["global"], config.n_layer]]
    names = {key: theirs for key, (theirs, _) in _KEYS[architecture].items()}
    noted = "qkv_bias" if architecture == "gpt2" else "scale_attention"
    return {
        "model_type": architecture,
        "architectures": [_CLASSES[architecture]],
        **{theirs: ours[key] for key, theirs in (names | _DROPOUTS[architecture]).items()},
        "activation_function": _ACTIVATIONS[config.activation_function][0],
        "layer_norm_epsilon": _NORM_EPSILON,
        "tie_word_embeddings": not config.no_weight_tie,
        "bos_token_id": eos_id,
        "eos_token_id": eos_id,
        _NOTE: {noted: ours[noted]},
    }


def from_hf_config(theirs: Mapping[str, Any], source: str) -> tuple[Architecture, Config]:
    """The model that their config describes. A setting that we would not honour is refused."""
    architecture = theirs.get("model_type")
    if architecture not in ("gpt2", "gpt_neo"):
        raise InputError(
            f'{source}: "model_type" is {show(architecture)}, an architecture that gptmesh does '
            'not have. Choose a "gpt2" or "gpt_neo" model.'
        )
    note = theirs[_NOTE] if isinstance(theirs.get(_NOTE), dict) else {}
    values = {
        "activation_function": _activation(theirs, source),
        "no_weight_tie": not theirs.get("tie_word_embeddings", True),
        "qkv_bias": architecture == "gpt2" and note.get("qkv_bias", True),
        "scale_attention": note.get("scale_attention", False),
    }
    for key, (name, default) in _KEYS[architecture].items():
        value = theirs.get(_COMMON_NAMES.get(key, name), theirs.get(name))
        values[key] = default if value is None else value
    config = Config.from_dict(values, source)
    _refuse_other_arithmetic(theirs, config)
    return architecture, config.replace(eos_id=_eos_id(theirs, config))


def _activation(theirs: Mapping[str, Any], source: str) -> str:
    name = theirs.get("activation_function", "gelu_new")
    for ours, names in _ACTIVATIONS.items():
        if name in names:
            return ours
    raise _unsupported(source, "activation_function", name, "GELU, ReLU or SiLU")


def _refuse_other_arithmetic(theirs: Mapping[str, Any], config: Config) -> None:
    hidden = 4 * config.n_embd
    fixed = {"layer_norm_epsilon": _NORM_EPSILON, "n_inner": hidden, "intermediate_size": hidden}
    for key, ours in fixed.items():
        if theirs.get(key) not in (None, ours):
            raise _unsupported(config.source, key, theirs[key], show(ours))
    for key in _MUST_BE_OFF:
        if theirs.get(key):
            raise _unsupported(config.source, key, theirs[key], "that setting off")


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
