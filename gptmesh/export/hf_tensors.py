"""Where transformers' architectures keep each of our weights. Import and export share it."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gptmesh.config import Config
from gptmesh.export.hf_architectures import GPT2, Architecture
from gptmesh.model.weights import Shape, block_name

HEAD = "lm_head.weight"


@dataclasses.dataclass(frozen=True)
class HfTensor:
    """One of their tensors: our `parts`, with heads flattened, side by side on the last axis."""

    parts: tuple[str, ...]
    part_shape: Shape
    transposed: bool = False

    @property
    def shape(self) -> Shape:
        joined = (*self.part_shape[:-1], len(self.parts) * self.part_shape[-1])
        return joined[::-1] if self.transposed else joined

    def join(self, parts: list[np.ndarray]) -> np.ndarray:
        flat = [part.reshape(self.part_shape) for part in parts]
        joined = np.concatenate(flat, axis=-1) if len(flat) > 1 else flat[0]
        return joined.T if self.transposed else joined

    def take(self, part: str, tensor: np.ndarray) -> np.ndarray:
        pieces = np.split(tensor.T if self.transposed else tensor, len(self.parts), axis=-1)
        return pieces[self.parts.index(part)]


_Named = Iterator[tuple[str, HfTensor]]


def body_prefix(architecture: Architecture) -> str:
    """What every name but the head's starts with."""
    return "model." if architecture.is_llama_style else "transformer."


def hf_tensors(
    architecture: Architecture, config: Config, theirs: Mapping[str, Any]
) -> dict[str, HfTensor]:
    """Their tensors by name, the token embedding first.

    Which biases there are follows from their architecture and their config, not from ours.
    """
    assert config.n_vocab is not None
    table = (config.n_vocab, config.n_embd)
    if architecture.is_llama_style:
        biased = {name for name in architecture.bias_switches if theirs.get(name)}
        body = _llama_body(config, table, biased)
    else:
        body = _gpt_body(config, table, architecture is GPT2)
    tensors = {body_prefix(architecture) + name: tensor for name, tensor in body}
    return tensors | ({HEAD: HfTensor(("head",), table)} if config.no_weight_tie else {})


def _norm(theirs: str, ours: str, width: int, bias: bool) -> _Named:
    yield f"{theirs}.weight", HfTensor((f"{ours}/g",), (width,))
    if bias:
        yield f"{theirs}.bias", HfTensor((f"{ours}/b",), (width,))


def _dense(theirs: str, ours: list[str], shape: Shape, bias: bool, linear: bool = True) -> _Named:
    """`nn.Linear` puts the output first, unlike GPT-2's `Conv1D`."""
    yield f"{theirs}.weight", HfTensor(tuple(f"{x}/kernel" for x in ours), shape, linear)
    if bias:
        yield f"{theirs}.bias", HfTensor(tuple(f"{x}/bias" for x in ours), shape[1:])


def _gpt_body(config: Config, table: Shape, is_gpt2: bool) -> _Named:
    width, hidden = config.n_embd, config.mlp_width
    square, linear = (width, width), not is_gpt2
    yield "wte.weight", HfTensor(("wte",), table)
    yield "wpe.weight", HfTensor(("wpe",), (config.n_ctx, width))
    for index in range(config.n_layer):
        theirs, ours = f"h.{index}", block_name(config, index)
        q_k_v = {part: f"{ours}/attn/{part}" for part in "qkv"}
        yield from _norm(f"{theirs}.ln_1", f"{ours}/norm_1", width, bias=True)
        if is_gpt2:
            yield from _dense(f"{theirs}.attn.c_attn", [*q_k_v.values()], square, True, linear)
        else:
            for part, name in q_k_v.items():
                yield from _dense(f"{theirs}.attn.attention.{part}_proj", [name], square, False)
        output = "c_proj" if is_gpt2 else "attention.out_proj"
        yield from _dense(f"{theirs}.attn.{output}", [f"{ours}/attn/o"], square, True, linear)
        yield from _norm(f"{theirs}.ln_2", f"{ours}/norm_2", width, bias=True)
        for part, shape in (("c_fc", (width, hidden)), ("c_proj", (hidden, width))):
            yield from _dense(f"{theirs}.mlp.{part}", [f"{ours}/mlp/{part}"], shape, True, linear)
    yield from _norm("ln_f", "ln_f", width, bias=True)


def _llama_body(config: Config, table: Shape, biased: set[str]) -> _Named:
    width, hidden, shared = config.n_embd, config.mlp_width, config.kv_heads * config.head_width
    layers = {  # Their name: ours, its shape, and their switch for its bias.
        "self_attn.q_proj": ("attn/q", (width, width), "attention_bias"),
        "self_attn.k_proj": ("attn/k", (width, shared), "attention_bias"),
        "self_attn.v_proj": ("attn/v", (width, shared), "attention_bias"),
        "self_attn.o_proj": ("attn/o", (width, width), "attention_bias"),
        "mlp.gate_proj": ("mlp/c_gate", (width, hidden), "mlp_bias"),
        "mlp.up_proj": ("mlp/c_fc", (width, hidden), "mlp_bias"),
        "mlp.down_proj": ("mlp/c_proj", (hidden, width), "mlp_bias"),
    }
    norms = {"input_layernorm": ("norm_1", width), "post_attention_layernorm": ("norm_2", width)}
    if config.qk_norm:
        norms |= {f"self_attn.{x}_norm": (f"attn/{x}_norm", config.head_width) for x in "qk"}
    yield "embed_tokens.weight", HfTensor(("wte",), table)
    for index in range(config.n_layer):
        theirs, ours = f"layers.{index}", block_name(config, index)
        for name, (norm, size) in norms.items():
            yield from _norm(f"{theirs}.{name}", f"{ours}/{norm}", size, bias=False)
        for name, (layer, shape, switch) in layers.items():
            yield from _dense(f"{theirs}.{name}", [f"{ours}/{layer}"], shape, switch in biased)
    yield from _norm("norm", "ln_f", width, bias=False)
