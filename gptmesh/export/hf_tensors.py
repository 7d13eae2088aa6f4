"""Where transformers' GPT-2 and GPT-Neo keep each of our weights. Import and export share it."""

import dataclasses
from collections.abc import Iterator
from typing import Literal

import numpy as np

from gptmesh.config import Config
from gptmesh.model.weights import Shape

Architecture = Literal["gpt2", "gpt_neo"]
BODY = "transformer."
EMBEDDING = f"{BODY}wte.weight"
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
        joined = np.concatenate([part.reshape(self.part_shape) for part in parts], axis=-1)
        return joined.T if self.transposed else joined

    def take(self, part: str, tensor: np.ndarray) -> np.ndarray:
        pieces = np.split(tensor.T if self.transposed else tensor, len(self.parts), axis=-1)
        return pieces[self.parts.index(part)]


def hf_tensors(architecture: Architecture, config: Config) -> dict[str, HfTensor]:
    """Their tensors by name. GPT-2 has q, k and v biases and GPT-Neo none, whatever `config` is."""
    assert config.n_vocab is not None
    width = config.n_embd
    tensors = {
        EMBEDDING: HfTensor(("wte",), (config.n_vocab, width)),
        f"{BODY}wpe.weight": HfTensor(("wpe",), (config.n_ctx, width)),
    }
    for index in range(config.n_layer):
        for name, tensor in _block(architecture, f"h{index}", width):
            tensors[f"{BODY}h.{index}.{name}"] = tensor
    tensors.update(_norm(f"{BODY}ln_f", "ln_f", width))
    if config.no_weight_tie:
        tensors[HEAD] = HfTensor(("head",), (config.n_vocab, width))
    return tensors


def _norm(theirs: str, ours: str, width: int) -> Iterator[tuple[str, HfTensor]]:
    yield f"{theirs}.weight", HfTensor((f"{ours}/g",), (width,))
    yield f"{theirs}.bias", HfTensor((f"{ours}/b",), (width,))


def _block(architecture: Architecture, block: str, width: int) -> Iterator[tuple[str, HfTensor]]:
    def dense(
        theirs: str, ours: list[str], shape: Shape = (width, width), bias: bool = True
    ) -> Iterator[tuple[str, HfTensor]]:
        kernels = tuple(f"{block}/{name}/kernel" for name in ours)
        # GPT-Neo's layers are `nn.Linear`, which puts the output first; GPT-2's are `Conv1D`.
        yield f"{theirs}.weight", HfTensor(kernels, shape, transposed=architecture == "gpt_neo")
        if bias:
            biases = tuple(f"{block}/{name}/bias" for name in ours)
            yield f"{theirs}.bias", HfTensor(biases, shape[1:])

    yield from _norm("ln_1", f"{block}/norm_1", width)
    if architecture == "gpt2":
        yield from dense("attn.c_attn", ["attn/q", "attn/k", "attn/v"])
        yield from dense("attn.c_proj", ["attn/o"])
    else:
        for part in "qkv":
            yield from dense(f"attn.attention.{part}_proj", [f"attn/{part}"], bias=False)
        yield from dense("attn.attention.out_proj", ["attn/o"])
    yield from _norm("ln_2", f"{block}/norm_2", width)
    yield from dense("mlp.c_fc", ["mlp/c_fc"], (width, 4 * width))
    yield from dense("mlp.c_proj", ["mlp/c_proj"], (4 * width, width))
