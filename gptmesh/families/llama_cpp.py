"""What a family says about its GGUF files, and about how llama.cpp computes them."""

from collections.abc import Callable
from typing import NamedTuple

from gptmesh.config import Config


class Gguf(NamedTuple):
    """How llama.cpp computes a family. A model that it would compute differently is refused."""

    architecture: str  # A member of `gguf.MODEL_ARCH`.
    activation: str = "silu"
    has_biases: bool = True
    has_local_layers: bool = False
    scalings: tuple[str, ...] = ("linear", "yarn")  # Of RoPE.
    interleaves_rope: bool = False  # It rotates neighbouring features; we pair a head's halves.
    score_scale: Callable[[Config], float] = lambda config: config.head_width**-0.5
