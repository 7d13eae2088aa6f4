"""What a family says about its GGUF files, and about how llama.cpp computes them."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gptmesh.config import Config

# Our layers, and llama.cpp's usual names for them. The order is that of `Family.names`.
NAMES = {
    "wte": "token_embd",
    "wpe": "position_embd",
    "norm_1": "attn_norm",
    "attn/q": "attn_q",
    "attn/k": "attn_k",
    "attn/v": "attn_v",
    "attn/o": "attn_output",
    "attn/q_norm": "attn_q_norm",
    "attn/k_norm": "attn_k_norm",
    "norm_1_out": "post_attention_norm",
    "norm_2": "ffn_norm",
    "mlp/c_gate": "ffn_gate",
    "mlp/c_fc": "ffn_up",
    "mlp/c_proj": "ffn_down",
    "moe/router": "ffn_gate_inp",
    "moe/w_gate": "ffn_gate_exps.{expert}",
    "moe/w_in": "ffn_up_exps.{expert}",
    "moe/w_out": "ffn_down_exps.{expert}",
    "norm_2_out": "post_ffw_norm",
    "ln_f": "output_norm",
}
JOINED_QKV = dict.fromkeys(("attn/q", "attn/k", "attn/v"), "attn_qkv")
WINDOW = "attention.sliding_window"


class Limit(NamedTuple):
    """Something that llama.cpp takes for granted. A model for which it fails is refused."""

    key: str
    holds: Callable[[Config], object]
    fact: str  # It ends the sentence "llama.cpp ...".


@dataclasses.dataclass(frozen=True)
class Gguf:
    """Each function is given the model as transformers sees it."""

    architecture: str
    limits: tuple[Limit, ...]
    names: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Laid over `NAMES`.
    # Laid over the usual sizes, by their keys without the architecture. A value's type is the
    # file's. If `WINDOW` is not among them, llama.cpp is taken to have no local layers.
    metadata: Callable[[Config], Mapping[str, Any]] = lambda _: {}
    # Our keys as llama.cpp has them, where the weights can make up for it: a scale, or a bias.
    folded: Callable[[Config], Mapping[str, Any]] = lambda _: {}
    # Given a tensor's name in the file, less "blk.N.", it changes the values but not the shape.
    # A table comes in bands of rows.
    change: Callable[[Config, str, np.ndarray], np.ndarray] = lambda _, __, values: values
    scalings: tuple[str, ...] = ("linear", "yarn")  # Of RoPE.
    needs_head: bool = False  # Even if it is tied to the token embedding.
    joins_by_head: bool = False  # As in `Family`.
    # Special tokens that llama.cpp must print, for its server to find thoughts and tool calls.
    printed_tokens: tuple[str, ...] = ()


def activation(*names: str) -> Limit:
    return Limit(
        "activation_function",
        lambda config: config.meaning("activation_function") in names,
        f"always uses {names[0]}",
    )


def needs_layers(*kinds: str) -> Limit:
    return Limit(
        "attention_types",
        lambda config: set(kinds).issubset(config.layer_attention),
        f"needs a layer of each kind: {', '.join(kinds)}",
    )


SILU = activation("silu")
# Its GELU is a table of float16, whose rounding is as large as the gap between the two forms.
GELU = activation("gelu", "gelu_exact")
NO_BIASES = Limit("no_bias", lambda config: config.no_bias, "has no biases")
WHOLE_HEADS = Limit(
    "head_dim",
    lambda config: config.n_head * config.head_width == config.n_embd,
    'shares "n_embd" out among the heads',
)


def period(config: Config) -> int:
    """The layers up to the first global one, which is how llama.cpp is told a pattern."""
    return (*config.layer_attention, "global").index("global") + 1


def _is_periodic(config: Config) -> bool:
    found = [i for i, kind in enumerate(config.layer_attention, 1) if kind == "global"]
    return found == list(range(period(config), config.n_layer + 1, period(config)))


PERIODIC = Limit("attention_types", _is_periodic, "makes every n-th layer global, and no other")


def _windows(config: Config, pattern: int | Sequence[bool]) -> dict[str, Any]:
    """`pattern` is a period or says which layers are local, whichever the architecture reads."""
    return {
        WINDOW: config.local_attention_radius,
        f"{WINDOW}_pattern": pattern,
        "rope.freq_base_swa": config.rotary_base_local or config.rotary_base,
    }


def periodic_windows(config: Config) -> dict[str, Any]:
    return _windows(config, period(config)) if "local" in config.layer_attention else {}


def listed_windows(config: Config) -> dict[str, Any]:
    return _windows(config, [kind == "local" for kind in config.layer_attention])


def interleave_rope(config: Config, name: str, values: np.ndarray) -> np.ndarray:
    """For architectures that rotate neighbouring features, where we pair a head's halves."""
    if not name.startswith(("attn_q.", "attn_k.")):
        return values
    halves = values.reshape(-1, 2, config.head_width // 2, *values.shape[1:])
    return halves.swapaxes(1, 2).reshape(values.shape)
