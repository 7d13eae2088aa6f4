"""The keys that say what the model is."""

# ruff: noqa: RUF009  (`key` returns a `dataclasses.field`, not a shared default.)

import dataclasses
import itertools
import math
from typing import Annotated, Literal

from gptmesh.config.experts import Experts, ExpertSettings
from gptmesh.config.keys.group import KeyGroup, key
from gptmesh.config.value_types import (
    AttentionTypes,
    Count,
    Counts,
    Depth,
    Fraction,
    Name,
    NonNegative,
    Positive,
    Size,
    Switch,
    off_means,
)

Activation = Literal[
    "gelu", "gelu_exact", "relu", "squared_relu", "leaky_relu", "silu", "swish", "mish", "selu",
    "elu", "celu", "sigmoid", "log_sigmoid", "hard_sigmoid", "hard_swish", "hard_tanh", "relu6",
    "quick_gelu", "tanh", "tanh_shrink", "lisht", "softplus", "softsign", "sin", "cos", "snake",
    "arcsinh", "abs", "identity", "id", "tanhshrink", "lrelu020", "lrelu001",
]  # fmt: skip

_NORMS = ("rms_norm", "scalenorm", "rezero")
_EXCLUSIVE = (
    *itertools.combinations(_NORMS, 2),
    ("rotary_emb", "axial_pos_emb"),
    ("entmax_loss", "z_loss"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelKeys(KeyGroup):
    n_layer: Depth = key(4, "Number of transformer blocks.", "Shape")
    n_head: Size = key(4, "Attention heads per block; divides `n_embd`.")
    n_kv_head: Size | None = key(
        None, "Heads of keys and values, each shared by a group of queries; `n_head` if null."
    )
    n_embd: Size = key(128, "Width of the residual stream.")
    n_inner: Size | None = key(None, "Width of the MLP; 4 × `n_embd` if null.")
    n_ctx: Size = key(128, "Most tokens that the model sees at once.")
    n_vocab: Size | None = key(None, "Vocabulary size: the data's if null; it may be larger.")

    attention_types: AttentionTypes | None = key(
        None,
        'Patterns with repeat counts: `[[["global", "local"], 6]]` is 12 alternating layers. '
        "The kinds are `global`, `local`, `linear` and `none`. All global if null.",
        "Attention and positions",
    )
    local_attention_radius: Size = key(256, "Tokens that a local layer sees, its own included.")
    scale_attention: bool = key(True, "Divide attention scores by √(head width), as GPT-2 does.")
    qkv_bias: bool = key(True, "Give queries, keys and values a bias, as GPT-2 does.")
    qk_norm: Switch = key(False, "RMS-normalize each head's queries and keys, with a gain.")
    num_mem_kv: Annotated[Count, off_means(0)] = key(
        0, "Learned keys and values that every position of a global or local layer sees."
    )
    mask_documents: Switch = key(False, "Attention does not reach back past an end-of-text token.")
    rotary_emb: Switch = key(False, "Rotary positions, in place of a learned table.")
    rotary_base: Positive = key(10000.0, "The base of rotary positions' wavelengths.")
    axial_pos_emb: Annotated[tuple[Size, Size] | None, off_means(None)] = key(
        None, "`[a, b]` with a × b = `n_ctx`: positions are the mean of a row and a column table."
    )

    activation_function: Activation = key(
        "gelu", "The MLP's activation; `gelu` is the tanh form.", "Layers"
    )
    mlp_glu: Switch = key(False, "Gate the MLP. With `silu`, this is SwiGLU.")
    rms_norm: Switch = key(False, "RMSNorm in place of layer norm.")
    scalenorm: Switch = key(False, "A norm with one learned scale, in place of layer norm.")
    rezero: Switch = key(False, "No norms, and a learned gain from zero on each branch.")
    norm_epsilon: Positive = key(1e-5, "Added to the variance in every norm.")
    no_bias: Switch = key(False, "No biases anywhere, whatever `qkv_bias` says.")
    macaron: Switch = key(False, "An MLP of half weight before attention, and one after.")
    share_parameters: Switch = key(False, "All blocks share one set of weights.")
    reversible: Switch = key(False, "Blocks on two streams, which keep no activations per layer.")
    moe_layers: Counts = key((), "The layers, from 0, whose MLP is a top-2 mixture of experts.")
    moe_params: Experts = key(
        ExpertSettings(), "How many experts, how wide, and the weight of the balancing loss."
    )
    embed_dropout: Fraction = key(0.0, "Dropout on the embeddings.")
    attn_dropout: Fraction = key(0.0, "Dropout on the attention weights.")
    res_dropout: Fraction = key(0.0, "Dropout on what attention and the MLP add to the stream.")

    no_weight_tie: bool = key(
        False, "Give the output its own matrix, not the token embedding.", "Output"
    )
    logit_soft_cap: Annotated[Positive | None, off_means(None)] = key(
        None, "Bound the logits smoothly: cap × tanh(logits / cap)."
    )
    z_loss: NonNegative = key(0.0, "Weight of the squared log-normalizer in the training loss.")
    entmax_loss: Switch = key(False, "Train with the entmax loss (alpha 1.3), not cross-entropy.")
    entmax_sampling: Switch = key(False, "Sample from entmax (alpha 1.3) in place of softmax.")

    init_std: Positive = key(0.02, "Deviation of the initial weights.", "Initial weights")
    init_std_out: NonNegative | None = key(
        None, "The same for output projections; `init_std` if null."
    )
    scale_by_depth: bool = key(False, "Start output projections at 1/√`n_layer` of their scale.")
    scale_by_in: bool = key(False, "Start projections at 1/√fan-in of their scale.")
    init_from: Name | None = key(
        None, "Fine-tune from a run folder, or a Hugging Face name or folder."
    )
    lora_rank: Count = key(0, "Above 0: train only low-rank adapters of this rank.")
    lora_alpha: Positive | None = key(
        None, "Adapters are scaled by this over `lora_rank`; the rank if null."
    )

    @property
    def layer_attention(self) -> tuple[str, ...]:
        """Each layer's kind of attention."""
        if self.attention_types is None:
            return ("global",) * self.n_layer
        return tuple(kind for kinds, repeats in self.attention_types for kind in kinds * repeats)

    @property
    def head_width(self) -> int:
        return self.n_embd // self.n_head

    @property
    def kv_heads(self) -> int:
        return self.n_kv_head or self.n_head

    @property
    def mlp_width(self) -> int:
        return self.n_inner or 4 * self.n_embd

    @property
    def norm_kind(self) -> str:
        chosen = [name for name in _NORMS if getattr(self, name)]
        return chosen[0] if chosen else "layer_norm"

    @property
    def position_kind(self) -> str:
        return "rotary" if self.rotary_emb else "axial" if self.axial_pos_emb else "learned"

    def _check_model(self) -> None:
        self._check_heads()
        self._check_layers()
        for first, second in _EXCLUSIVE:
            if getattr(self, first) and getattr(self, second):
                self._refuse(f'"{first}" and "{second}" exclude each other. Turn one off.')
        if self.axial_pos_emb and math.prod(self.axial_pos_emb) < self.n_ctx:
            self._refuse(
                f'"axial_pos_emb" has {math.prod(self.axial_pos_emb)} positions, but "n_ctx" is '
                f"{self.n_ctx}. Give two sizes whose product is {self.n_ctx}."
            )

    def _check_heads(self) -> None:
        if self.n_embd % self.n_head:
            self._refuse(
                f'"n_head" ({self.n_head}) does not divide "n_embd" ({self.n_embd}). '
                "Make the width a multiple of the number of heads."
            )
        if self.n_head % self.kv_heads:
            self._refuse(
                f'"n_kv_head" ({self.kv_heads}) does not divide "n_head" ({self.n_head}). '
                "Use a number that does."
            )
        if self.rotary_emb and self.head_width % 2:
            self._refuse(
                f'"rotary_emb" turns features in pairs, but a head has {self.head_width}. '
                'Make "n_embd" / "n_head" even.'
            )

    def _check_layers(self) -> None:
        if self.attention_types is not None:
            layers = sum(len(kinds) * repeats for kinds, repeats in self.attention_types)
            if layers != self.n_layer:
                self._refuse(
                    f'"attention_types" describes {layers} layers, but "n_layer" is '
                    f'{self.n_layer}. Change the repeat counts, or set "attention_types" to null '
                    "for global attention throughout."
                )
        if beyond := [index for index in self.moe_layers if index >= self.n_layer]:
            self._refuse(
                f'"moe_layers" names layer {beyond[0]}, but the layers are 0 to '
                f'{self.n_layer - 1}. Drop it, or raise "n_layer".'
            )
