"""What a GGUF file says of any model: its sizes, its RoPE and its sampling defaults."""

import json
import logging
import math
from collections.abc import Mapping
from typing import Any

import gguf
import numpy as np

from gptmesh.config import Config
from gptmesh.config.value_types import RotaryScaling
from gptmesh.families.llama_cpp import Gguf, Limit
from gptmesh.model.layers.positions import Rotary
from gptmesh.sampling.options import other_settings, valid_defaults

logger = logging.getLogger(__name__)

_CONTEXT_UNIT = 256  # llama.cpp rounds its context up to a multiple of this.
# Our sampling options, and llama.cpp's names for them.
_RENAMED = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "repetition_penalty": "penalty_repeat",
}
# Settings that llama.cpp's converter copies by name, with their types.
_COPIED: dict[str, type] = {
    **dict.fromkeys(("min_p", "xtc_probability", "xtc_threshold", "penalty_repeat"), float),
    **{"mirostat": int, "mirostat_tau": float, "mirostat_eta": float},
    **{"penalty_last_n": int, "sequence": str},
}


def sizes(config: Config) -> dict[str, Any]:
    found: dict[str, Any] = {
        "context_length": config.n_ctx,
        "block_count": config.n_layer,
        "embedding_length": config.n_embd,
        "feed_forward_length": config.mlp_width,
        "attention.head_count": config.n_head,
        "attention.head_count_kv": config.kv_heads,
        "attention.key_length": config.global_head_width,
        "attention.value_length": config.global_head_width,
        f"attention.layer_norm{'_rms' * config.rms_norm}_epsilon": config.norm_epsilon,
    }
    if config.logit_soft_cap:
        found["final_logit_softcapping"] = config.logit_soft_cap
    if config.moe_layers:
        found["expert_count"] = config.moe_params.moe_num_experts
        found["expert_used_count"] = config.moe_params.moe_top_k
        found["expert_feed_forward_length"] = config.moe_params.moe_hidden_size
    return found


def rope_limits(support: Gguf) -> tuple[Limit, ...]:
    def is_known(config: Config) -> bool:
        return not config.rotary_scaling or config.rotary_scaling.rope_type in support.scalings

    def is_usual(config: Config) -> bool:
        if not (scaling := config.rotary_scaling) or scaling.rope_type != "yarn":
            return True
        blend = scaling.beta_fast, scaling.beta_slow, scaling.truncate
        return blend == (32, 1, True) and scaling.factor >= 1

    def has_short_context(config: Config) -> bool:
        scaling = config.rotary_scaling
        return not scaling or scaling.rope_type != "longrope" or _longest_short_context(scaling) > 0

    short = f"takes LongRoPE's short factors only if they are for {_CONTEXT_UNIT} tokens or more"
    yarn = 'has YaRN only with a "factor" from 1 up, and the default betas and "truncate"'
    return (
        Limit("rotary_scaling", is_known, f"scales RoPE only by {', '.join(support.scalings)}"),
        Limit("rotary_scaling", is_usual, yarn),
        Limit("rotary_scaling", has_short_context, short),
    )


def rope(support: Gguf, config: Config) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The metadata of RoPE, and the tensors that its scaling needs."""
    if not config.rotary_emb:
        return {}, {}
    width, scaling = int(config.global_head_width * config.rotary_fraction), config.rotary_scaling
    found: dict[str, Any] = {"rope.dimension_count": width, "rope.freq_base": config.rotary_base}
    plain, scaled = (Rotary("", width, config.rotary_base, x) for x in (None, scaling))
    # An architecture with proportional RoPE needs this tensor even if nothing is scaled.
    if "proportional" in support.scalings or (scaling and scaling.rope_type == "llama3"):
        divisors = plain.frequencies() / np.maximum(scaled.frequencies(), 1e-30)
        return found, {"rope_freqs.weight": divisors}
    if scaling is None:
        return found, {}
    if original := scaling.original_max_position_embeddings:
        found["rope.scaling.original_context_length"] = original
    if scaling.rope_type == "longrope":
        found["rope.scaling.attn_factor"] = scaled.magnitude()
        factors = {"long": scaling.long_factor, "short": scaling.short_factor}
        return found, {f"rope_factors_{name}.weight": np.array(x) for name, x in factors.items()}
    if scaling.rope_type == "yarn":  # llama.cpp multiplies YaRN's usual magnitude by this.
        usual = 1 + 0.1 * math.log(scaling.factor)
        found["rope.scaling.attn_factor"] = scaled.magnitude() / usual
    found["rope.scaling.type"] = scaling.rope_type
    found["rope.scaling.factor"] = scaling.factor
    return found, {}


def _longest_short_context(scaling: RotaryScaling) -> int:
    return (scaling.original_max_position_embeddings or 0) // _CONTEXT_UNIT * _CONTEXT_UNIT


def note_long_rope(config: Config) -> None:
    """llama.cpp chooses the factors by its context, as we do by `n_ctx`."""
    if (scaling := config.rotary_scaling) and scaling.rope_type == "longrope":
        logger.warning(
            "For the LongRoPE factors that this model has used, run llama.cpp with a context "
            "(-c) of %s %d tokens.",
            "more than" if config.uses_long_rope else "at most",
            _longest_short_context(scaling),
        )


def add_sampling(writer: gguf.GGUFWriter, generation: Mapping[str, Any], context: int) -> None:
    """The sampling defaults in generation_config.json."""
    defaults, left_out = valid_defaults(generation)
    values = {theirs: defaults[ours] for ours, theirs in _RENAMED.items() if ours in defaults}
    if values.get("penalty_repeat", 1) != 1:
        values["penalty_last_n"] = context  # Or it would look at the last 64 tokens alone.
    for name, kind in _COPIED.items():
        if _is_of_kind(generation.get(name), kind):
            values[name] = generation[name]
        elif generation.get(name) is not None:
            left_out.append(name)
    for name, value in values.items():
        getattr(writer, f"add_sampling_{name}")(value)
    left_out += [name for name in other_settings(generation) if name not in _COPIED]
    if names := ", ".join(map(json.dumps, left_out)):
        logger.warning("The file cannot hold the %s of generation_config.json.", names)


def _is_of_kind(value: Any, kind: type) -> bool:
    if kind is str:
        return isinstance(value, str) and bool(value)
    return type(value) in (int, kind) and abs(value) < 2**31
