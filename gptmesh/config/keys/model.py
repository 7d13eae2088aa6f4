"""The keys that say what the model is."""

import dataclasses
import functools
import itertools
import math
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, Field

from gptmesh.config.keys.group import KeyGroup, Need, key, model_key, other_key
from gptmesh.config.keys.objective import GIVEN_ANSWERS
from gptmesh.config.plugins import Choice
from gptmesh.config.value_types import (
    AttentionTypes,
    Count,
    Counts,
    Depth,
    Experts,
    ExpertSettings,
    Fraction,
    LoraTargets,
    Name,
    NonNegative,
    Positive,
    Scaling,
    Size,
    Switch,
    off_means,
)

_ACTIVATIONS = (
    "gelu", "gelu_exact", "relu", "squared_relu", "leaky_relu", "silu", "swish", "mish", "selu",
    "elu", "celu", "sigmoid", "log_sigmoid", "hard_sigmoid", "hard_swish", "hard_tanh", "relu6",
    "quick_gelu", "tanh", "tanh_shrink", "lisht", "softplus", "softsign", "sin", "cos", "snake",
    "arcsinh", "abs", "identity", "id", "tanhshrink", "lrelu020", "lrelu001",
)  # fmt: skip
_SPELLINGS = {
    "swish": "silu",
    "id": "identity",
    "tanhshrink": "tanh_shrink",
    "lrelu020": "leaky_relu",
}
# Keys whose null stands for a value that follows from others, and the property that has it.
_RESOLVED = {
    "attention_types": "layer_attention",
    "n_inner": "mlp_width",
    "n_kv_head": "kv_heads",
    "head_dim": "head_width",
    "head_dim_global": "global_head_width",
    "n_inner_kv_shared": "kv_shared_mlp_width",
}
_DELTANET_KEYS = ("deltanet_heads", "deltanet_key_heads", "deltanet_head_dim", "deltanet_key_dim")

_NORMS = ("rms_norm", "scalenorm", "rezero", "norm_type")
_EXCLUSIVE = (
    *itertools.combinations(_NORMS, 2),
    ("rotary_emb", "axial_pos_emb"),
    ("mlp_type", "mlp_glu"),
    ("parallel_block", "macaron"),
    *itertools.product(
        ("kv_shared_layers", "per_layer_embd", "block_scales"), ("reversible", "share_parameters")
    ),
    ("head_dim_global", "share_parameters"),
    ("kv_shared_layers", "num_mem_kv"),
    ("attention_soft_cap", "num_mem_kv"),
)
_SoftCap = Annotated[Annotated[Positive, Field(le=1e30)] | None, off_means(None)]
_IdSet = Annotated[Counts, AfterValidator(lambda ids: tuple(sorted(set(ids))))]

_ROPE = other_key("rotary_emb", refuses=True)
_ADAPTERS = other_key("lora_rank")
_LOCAL = Need('a local layer in "attention_types"', lambda c: "local" in c.layer_attention)
_SOFTMAX = Need(
    'a global or local layer in "attention_types"',
    lambda c: {"global", "local"} & set(c.layer_attention),
)
_DELTANET = Need('a deltanet layer in "attention_types"', lambda c: "deltanet" in c.layer_attention)
_CONV = Need('a conv layer in "attention_types"', lambda c: "conv" in c.layer_attention)
_CONVOLVES = Need(
    'a conv or deltanet layer in "attention_types"',
    lambda c: {"conv", "deltanet"} & set(c.layer_attention),
)
_RANDOM_START = Need('random initial weights, so no "init_from"', lambda c: not c.init_from)
TEXT_DOCUMENTS = Need("documents of text, since examples never see one another")

_dropout_key = functools.partial(key, needs=GIVEN_ANSWERS, used_by="keras_layer export plan")
_initial_key = functools.partial(key, needs=_RANDOM_START, used_by="eval keras_layer")
_adapter_key = functools.partial(key, inherited_on="resume")


class DeltaNetSizes(NamedTuple):
    heads: int
    key_heads: int
    width: int
    key_width: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelKeys(KeyGroup):
    n_layer: Depth = model_key(4, "Number of transformer blocks.", "Shape")
    n_head: Size = model_key(4, "Attention heads per block.")
    head_dim: Size | None = model_key(None, "Features of each head; `n_embd` / `n_head` if null.")
    n_kv_head: Size | None = model_key(
        None, "Heads of keys and values, for grouped-query attention; `n_head` if null."
    )
    n_embd: Size = model_key(128, "Width of the residual stream.")
    n_inner: Size | None = model_key(None, "Width of the MLP; 4 × `n_embd` if null.")
    n_ctx: Size = model_key(128, "Most tokens that the model sees at once.")
    n_vocab: Size | None = model_key(None, "Vocabulary size: the data's if null; it may be larger.")

    attention_types: AttentionTypes | None = model_key(
        None,
        'Patterns with repeat counts: `[[["global", "local"], 6]]` is 12 alternating layers. '
        "The kinds are `global`, `local`, `deltanet`, `conv`, `linear`, `none` and any plug-in's. "
        "All global if null.",
        "Attention and positions",
    )
    local_attention_radius: Size = model_key(
        256,
        "The sliding window: tokens that a local layer sees, its own included.",
        tunable=True,
        needs=_LOCAL,
    )
    scale_attention: bool = model_key(
        True, "Divide attention scores by √(head width), as GPT-2 does."
    )
    attention_scale: Positive | None = model_key(
        None,
        "Multiply attention scores by this, in place of 1/√(head width).",
        needs=other_key("scale_attention", refuses=True),
    )
    attention_soft_cap: _SoftCap = model_key(
        None,
        "Bound attention scores smoothly, as Gemma 2 does: cap × tanh(scores / cap).",
        tunable=True,
        needs=_SOFTMAX,
    )
    attention_gate: Annotated[Literal["heads", "features"] | None, off_means(None)] = model_key(
        None,
        "A sigmoid gate on attention's output: one for each of its `heads` (LFM3), or for each of "
        "their `features` (Qwen3.5).",
    )
    head_dim_global: Size | None = model_key(
        None, "Features of each head in global layers; as in the others if null."
    )
    kv_shared_layers: Count = model_key(
        0,
        "This many last layers have no keys and values of their own, and use those of the last "
        "earlier layer of their kind, as in Gemma 4.",
    )
    qkv_bias: bool = model_key(True, "Give queries, keys and values a bias, as GPT-2 does.")
    attn_out_bias: bool = model_key(True, "Give attention's output projection a bias.")
    qk_norm: Switch = model_key(False, "RMS-normalize each head's queries and keys, with a gain.")
    qk_norm_across_heads: Switch = model_key(
        False,
        "With `qk_norm`, normalize all heads together, as OLMo 2 does.",
        needs=other_key("qk_norm", refuses=True),
    )
    v_norm: Switch = model_key(False, "RMS-normalize each head's values, with no gain.")
    num_mem_kv: Annotated[Count, off_means(0)] = model_key(
        0,
        "Learned keys and values that every position of a global or local layer sees.",
        needs=_SOFTMAX,
    )
    mask_documents: Switch = key(
        False,
        "In text, attention does not reach back past an end-of-text token.",
        needs=TEXT_DOCUMENTS,
    )
    rotary_emb: Switch = model_key(False, "Rotary positions (RoPE), in place of a learned table.")
    rotary_base: Positive = model_key(
        10000.0, "The base of RoPE's wavelengths.", tunable=True, needs=other_key("rotary_emb")
    )
    rotary_scaling: Annotated[Scaling | None, off_means(None)] = model_key(
        None,
        "Stretch RoPE for a longer context: an object whose `rope_type` is `llama3`, `yarn`, "
        "`longrope`, `proportional` or `linear`, with [its settings](models.md#rope-scaling).",
        tunable=True,
        needs=_ROPE,
    )
    rotary_fraction: Annotated[Positive, Field(le=1)] = model_key(
        1.0, "The share of each head's features that RoPE turns.", needs=_ROPE
    )
    rotary_base_local: Positive | None = model_key(
        None,
        "Local layers use this base, and no `rotary_scaling`, as in Gemma 3.",
        tunable=True,
        needs=(_ROPE, _LOCAL),
    )
    no_rotary_layers: Counts = model_key(
        (), "The layers, from 0, that RoPE leaves out (NoPE).", needs=_ROPE
    )
    axial_pos_emb: Annotated[tuple[Size, Size] | None, off_means(None)] = model_key(
        None, "`[a, b]` with a × b = `n_ctx`: positions are the mean of a row and a column table."
    )

    conv_kernel: Annotated[Size, Field(le=64)] = model_key(
        4,
        "Tokens that the convolution of a `conv` or `deltanet` layer sees, its own included.",
        "Layers with state",
        needs=_CONVOLVES,
    )
    conv_bias: Switch = model_key(False, "Give `conv` layers biases.", needs=_CONV)
    deltanet_heads: Size | None = model_key(
        None, "Heads of values in a `deltanet` layer; `n_head` if null.", needs=_DELTANET
    )
    deltanet_key_heads: Size | None = model_key(
        None, "Its heads of queries and keys; `deltanet_heads` if null.", needs=_DELTANET
    )
    deltanet_head_dim: Size | None = model_key(
        None, "Features of each of its values; as in attention's heads if null.", needs=_DELTANET
    )
    deltanet_key_dim: Size | None = model_key(
        None, "Features of its queries and keys; `deltanet_head_dim` if null.", needs=_DELTANET
    )

    activation_function: Annotated[str, Choice("activation", _ACTIVATIONS)] = model_key(
        "gelu", "The MLP's activation; `gelu` is the tanh form.", "Layers"
    )
    mlp_glu: Switch = model_key(False, "Gate the MLP. With `silu`, this is SwiGLU.")
    mlp_bias: bool = model_key(True, "Give the MLP biases.")
    n_inner_kv_shared: Size | None = model_key(
        None,
        "Width of the MLP in the `kv_shared_layers`; as in the others if null.",
        needs=other_key("kv_shared_layers", refuses=True),
    )
    mlp_type: Annotated[str, Choice("MLP", ())] | None = model_key(None, "A plug-in's MLP.")
    rms_norm: Switch = model_key(False, "RMSNorm in place of layer norm.")
    scalenorm: Switch = model_key(False, "A norm with one learned scale, in place of layer norm.")
    rezero: Switch = model_key(False, "No norms, and a learned gain from zero on each branch.")
    norm_type: Annotated[str, Choice("norm", ())] | None = model_key(None, "A plug-in's norm.")
    norm_epsilon: Positive = model_key(1e-5, "Added to the variance in every norm.", tunable=True)
    norm_placement: Literal["input", "output", "both"] = model_key(
        "input",
        "Where attention and the MLP have their norm: on their `input`, on their `output` "
        "(OLMo 2), or on `both` (Gemma 3).",
    )
    no_bias: Switch = model_key(False, "No biases anywhere, whatever the other keys say.")
    scale_embedding: Switch = model_key(False, "Multiply token embeddings by √`n_embd`.")
    embedding_multiplier: Positive = model_key(1.0, "Multiply token embeddings by this too.")
    residual_multiplier: Positive = model_key(
        1.0, "Multiply what attention and the MLP add to the stream by this."
    )
    per_layer_embd: Count = model_key(
        0,
        "Above 0: each token has an embedding of this width for each block, which gates a third "
        "branch there, as in Gemma 4.",
    )
    block_scales: Switch = model_key(
        False, "After each block, multiply the stream by a stored number that is never trained."
    )
    parallel_block: Switch = model_key(
        False, "Attention and the MLP read the same input, as in Pythia."
    )
    macaron: Switch = model_key(False, "An MLP of half weight before attention, and one after.")
    share_parameters: Switch = model_key(False, "All blocks share one set of weights.")
    reversible: Switch = model_key(
        False, "Blocks on two streams, which keep no activations per layer."
    )
    moe_layers: Counts = model_key((), "The layers, from 0, whose MLP is a mixture of experts.")
    moe_params: Experts = model_key(
        ExpertSettings(),
        "[The experts' settings](models.md#mixtures-of-experts).",
        needs=other_key("moe_layers"),
    )
    embed_dropout: Fraction = _dropout_key(0.0, "Dropout on the embeddings.")
    attn_dropout: Fraction = _dropout_key(
        0.0, "Dropout on the attention weights.", needs=(_SOFTMAX, GIVEN_ANSWERS)
    )
    res_dropout: Fraction = _dropout_key(
        0.0, "Dropout on what attention and the MLP add to the stream."
    )

    no_weight_tie: bool = model_key(
        False, "Give the output its own matrix, not the token embedding.", "Output"
    )
    logit_soft_cap: _SoftCap = model_key(
        None, "Bound the logits smoothly: cap × tanh(logits / cap).", tunable=True
    )
    logit_divisor: Positive = model_key(1.0, "Divide the logits by this, before any cap.")

    init_std: Positive = _initial_key(0.02, "Deviation of the initial weights.", "Initial weights")
    init_std_out: NonNegative | None = _initial_key(
        None, "The same for output projections; `init_std` if null."
    )
    scale_by_depth: bool = _initial_key(
        False, "Start output projections at 1/√`n_layer` of their scale."
    )
    scale_by_in: bool = _initial_key(False, "Start projections at 1/√fan-in of their scale.")
    init_from: Name | None = key(
        None,
        "Fine-tune from a run folder, or a Hugging Face name or folder.",
        used_by="eval keras_layer export plan",
    )
    family: Name | None = key(
        None,
        "The Hugging Face `model_type` to export as: that of the source, or else the first that "
        "holds the model. For a multimodal source, its text model's type exports that alone.",
        inherited_on="fine-tune",
    )
    lora_rank: Count = _adapter_key(0, "Above 0: train only low-rank adapters of this rank.")
    lora_alpha: Positive | None = _adapter_key(
        None, "Adapters are scaled by this over `lora_rank`; the rank if null.", needs=_ADAPTERS
    )
    lora_targets: LoraTargets = _adapter_key(
        None,
        "Which matrices get adapters: `q`, `k`, `v`, `o`, `c_fc`, `c_gate`, `c_proj` and "
        "[those of other layers](models.md#matrices-that-take-adapters), or by transformers' names "
        "such as `q_proj`; all if null.",
    )
    lora_dropout: Fraction = key(0.0, "Dropout on each adapter's input.", needs=GIVEN_ANSWERS)
    lora_token_ids: _IdSet = _adapter_key(
        (),
        "Ids whose rows of the token tables are trained beside the adapters. A run adds those of "
        "[new and untrained tokens](fine-tuning.md#from-a-base-model-to-a-chat-model).",
        needs=_ADAPTERS,
    )
    train_embeddings: Switch = _adapter_key(
        False, "With adapters, train the whole of both token tables too.", needs=_ADAPTERS
    )

    @property
    def layer_attention(self) -> tuple[str, ...]:
        """Each layer's kind of attention."""
        if self.attention_types is None:
            return ("global",) * self.n_layer
        return tuple(kind for kinds, repeats in self.attention_types for kind in kinds * repeats)

    @property
    def head_width(self) -> int:
        return self.head_dim or self.n_embd // self.n_head

    @property
    def global_head_width(self) -> int:
        return self.head_dim_global or self.head_width

    def head_width_in(self, kind: str) -> int:
        return self.global_head_width if kind == "global" else self.head_width

    @property
    def rotary_width(self) -> int:
        return int(self.head_width * self.rotary_fraction)

    @property
    def uses_long_rope(self) -> bool:
        """LongRoPE's factors go by `n_ctx`, so that no token's result depends on its batch."""
        if not (scaling := self.rotary_scaling) or scaling.rope_type != "longrope":
            return False
        return self.n_ctx > (scaling.original_max_position_embeddings or 0)

    @property
    def score_scale(self) -> float:
        """In heads of the usual width."""
        return self.score_scale_in("local")

    def score_scale_in(self, kind: str) -> float:
        usual = self.head_width_in(kind) ** -0.5 if self.scale_attention else 1.0
        return self.attention_scale or usual

    @property
    def deltanet_sizes(self) -> DeltaNetSizes:
        heads, width = self.deltanet_heads or self.n_head, self.deltanet_head_dim or self.head_width
        key_heads, key_width = self.deltanet_key_heads or heads, self.deltanet_key_dim or width
        return DeltaNetSizes(heads, key_heads, width, key_width)

    @property
    def kv_sources(self) -> dict[int, int]:
        """For each of the `kv_shared_layers`, the layer whose keys and values it uses."""
        if not self.kv_shared_layers:  # Every layer asks, so the search would be quadratic.
            return {}
        kinds, first = self.layer_attention, self.n_layer - self.kv_shared_layers
        last_of = {kind: index for index, kind in enumerate(kinds[:first])}
        return {index: last_of[kinds[index]] for index in range(first, self.n_layer)}

    @property
    def head_groups(self) -> int:
        """What an axis must divide to split the heads. A conv layer's channels count as heads."""
        kinds = set(self.layer_attention)
        counts = {"deltanet": self.deltanet_sizes.key_heads, "conv": self.n_embd}
        return math.gcd(*(counts.get(kind, self.kv_heads) for kind in kinds))

    @property
    def kv_heads(self) -> int:
        return self.n_kv_head or self.n_head

    @property
    def mlp_width(self) -> int:
        return self.n_inner or 4 * self.n_embd

    @property
    def kv_shared_mlp_width(self) -> int:
        return self.n_inner_kv_shared or self.mlp_width

    def meaning(self, key: str) -> Any:
        """A key's value in a canonical form, for comparing models."""
        if key == "activation_function":
            return _SPELLINGS.get(self.activation_function, self.activation_function)
        if key == "moe_params":  # Its loss is a setting of training, like the learning rate.
            return dataclasses.replace(self.moe_params, moe_loss_coef=0.0)
        if key in _DELTANET_KEYS:
            has_layers = "deltanet" in self.layer_attention
            return self.deltanet_sizes[_DELTANET_KEYS.index(key)] if has_layers else None
        return getattr(self, _RESOLVED.get(key, key))

    def _check_model(self) -> None:
        self._check_heads()
        self._check_layers()
        self._check_shared_layers()
        for first, second in _EXCLUSIVE:
            if getattr(self, first) and getattr(self, second):
                self._refuse(f'"{first}" and "{second}" exclude each other. Turn one off.')
        if self.axial_pos_emb and math.prod(self.axial_pos_emb) < self.n_ctx:
            self._refuse(
                f'"axial_pos_emb" has {math.prod(self.axial_pos_emb)} positions, but "n_ctx" is '
                f"{self.n_ctx}. Give two sizes whose product is {self.n_ctx}."
            )

    def _check_heads(self) -> None:
        if self.head_dim is None and self.n_embd % self.n_head:
            self._refuse(
                f'"n_head" ({self.n_head}) does not divide "n_embd" ({self.n_embd}). '
                'Make the width a multiple of the number of heads, or set "head_dim".'
            )
        if self.n_head % self.kv_heads:
            self._refuse(
                f'"n_kv_head" ({self.kv_heads}) does not divide "n_head" ({self.n_head}). '
                "Use a number that does."
            )
        if (sizes := self.deltanet_sizes).heads % sizes.key_heads:
            self._refuse(
                f'"deltanet_key_heads" ({sizes.key_heads}) does not divide "deltanet_heads" '
                f"({sizes.heads}). Use a number that does."
            )
        widths = {
            '"head_dim" (or "n_embd" / "n_head")': self.head_width,
            '"head_dim_global"': self.global_head_width,
        }
        scaling = self.rotary_scaling
        for name, width in widths.items() if self.rotary_emb else ():
            if (turned := int(width * self.rotary_fraction)) % 2 or not turned:
                self._refuse(
                    f'"rotary_emb" turns features in pairs, but a head has {turned} to turn. '
                    f'Make {name} times "rotary_fraction" even.'
                )
            if scaling and len(scaling.short_factor) not in (0, turned // 2):
                self._refuse(
                    f'"rotary_scaling" has {len(scaling.short_factor)} factors in each list, but a '
                    f"head turns {turned // 2} pairs of features. Give one for each pair."
                )
        if scaling and scaling.llama_4_scaling_beta and self.rotary_fraction < 1:
            self._refuse('"llama_4_scaling_beta" needs whole heads turned. Drop "rotary_fraction".')
        if scaling and self.rotary_base == 1:
            self._refuse('"rotary_scaling" cannot stretch a "rotary_base" of 1. Raise that.')

    def _check_shared_layers(self) -> None:
        first = max(self.n_layer - self.kv_shared_layers, 0)
        earlier = {"global", "local"}.intersection(self.layer_attention[:first])
        if lacking := sorted(set(self.layer_attention[first:]) - earlier):
            self._refuse(
                f'"kv_shared_layers" ({self.kv_shared_layers}) takes in a {lacking[0]} layer, but '
                "no earlier one has keys and values for it. Lower it."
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
        for name in ("moe_layers", "no_rotary_layers"):
            if beyond := [index for index in getattr(self, name) if index >= self.n_layer]:
                self._refuse(
                    f'"{name}" names layer {beyond[0]}, but the layers are 0 to '
                    f'{self.n_layer - 1}. Drop it, or raise "n_layer".'
                )
        if (experts := self.moe_params).moe_top_k > experts.moe_num_experts:
            self._refuse(
                f'"moe_top_k" ({experts.moe_top_k}) is above "moe_num_experts" '
                f"({experts.moe_num_experts}). Lower it."
            )
