"""What a model's weights are called, and how any store of them is read. Needs no TensorFlow."""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np

from gptmesh.config import Config
from gptmesh.mesh.regions import Region

Shape = tuple[int, ...]
NamedShape = tuple[tuple[str, int], ...]


class Weights(Protocol):
    """Whole, unpadded float32 arrays by name: a checkpoint, a hub model, fresh random values."""

    @property
    def shapes(self) -> Mapping[str, Shape]: ...

    def read(self, name: str, region: Region | None = None) -> np.ndarray:
        """One array, or the part of it under `region`: a slice with both bounds per axis."""


@dataclasses.dataclass(frozen=True)
class WeightSpec:
    """A weight's named dimensions, and the normal distribution that it starts from."""

    dims: NamedShape
    mean: float = 0.0
    std: float = 0.0
    decays: bool = False
    trainable: bool = True
    # Above 0 for a block's matrix: how many of its last axes are outputs. The axes before them are
    # inputs, but for a first one named `experts`, which stacks several matrices.
    output_axes: int = 0

    @property
    def shape(self) -> Shape:
        return tuple(size for _, size in self.dims)


class _Specs:
    """Collects the specs of one model, a part at a time. A kernel has its inputs first."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.found: dict[str, WeightSpec] = {}
        self.embd: NamedShape = (("embd", config.n_embd),)
        self._std_out = config.init_std if config.init_std_out is None else config.init_std_out
        if config.scale_by_depth:
            self._std_out /= math.sqrt(config.n_layer)
        if config.rezero:  # With the gain at zero too, neither would ever get a gradient.
            self._std_out = self._std_out or config.init_std

    def add(self, name: str, dims: NamedShape, mean: float = 0.0, std: float | None = None) -> None:
        is_matrix, trainable = std is not None, not self.config.lora_rank
        self.found[name] = WeightSpec(dims, mean, std or 0.0, is_matrix, trainable)

    def positions(self) -> None:
        config = self.config
        if config.axial_pos_emb:
            for name, size in zip(("wpe_rows", "wpe_columns"), config.axial_pos_emb, strict=True):
                self.add(name, (("axial", size), *self.embd), std=config.init_std)
        elif not config.rotary_emb:
            self.add("wpe", (("embed_sequence", config.n_ctx), *self.embd), std=config.init_std)

    def norm(self, name: str) -> None:
        kind = self.config.norm_kind
        if kind != "rezero":
            self.add(f"{name}/g", () if kind == "scalenorm" else self.embd, mean=1.0)
        if kind == "layer_norm" and not self.config.no_bias:
            self.add(f"{name}/b", self.embd)

    def kernel(
        self, name: str, ins: NamedShape, outs: NamedShape, std: float, stack: NamedShape = ()
    ) -> None:
        std *= _fan_in_scale(ins) if self.config.scale_by_in else 1
        trainable = not self.config.lora_rank
        self.found[name] = WeightSpec(
            stack + ins + outs, 0.0, std, True, trainable, output_axes=len(outs)
        )

    def dense(
        self, name: str, ins: NamedShape, outs: NamedShape, std: float, bias: bool = True
    ) -> None:
        self.kernel(f"{name}/kernel", ins, outs, std)
        if bias and not self.config.no_bias:
            self.add(f"{name}/bias", outs)
        if self.config.lora_rank:
            rank = (("lora_rank", self.config.lora_rank),)
            self.found[f"{name}/lora_a"] = WeightSpec(ins + rank, 0.0, _fan_in_scale(ins), True)
            self.found[f"{name}/lora_b"] = WeightSpec(rank + outs, decays=True)

    def attention(self, name: str, softmax: bool) -> None:
        config, features = self.config, (("features_per_head", self.config.head_width),)
        heads, kv_heads = (("heads", config.n_head),), (("heads", config.kv_heads),)
        # Without the division of scores by sqrt(d), that factor starts out in the queries.
        std_q = config.init_std / (1 if config.scale_attention else math.sqrt(config.head_width))
        self.dense(f"{name}/q", self.embd, heads + features, std_q, config.qkv_bias)
        for part in "kv":
            outs = kv_heads + features
            self.dense(f"{name}/{part}", self.embd, outs, config.init_std, config.qkv_bias)
        self.dense(f"{name}/o", heads + features, self.embd, self._std_out)
        whole_features = (("whole_features", config.head_width),)
        for part in "qk" if config.qk_norm else "":
            self.add(f"{name}/{part}_norm/g", whole_features, mean=1.0)
        for part in "kv" if config.num_mem_kv and softmax else "":
            dims = (*kv_heads, ("memory_keys", config.num_mem_kv), *whole_features)
            self.add(f"{name}/mem_{part}", dims, std=1 / math.sqrt(config.n_embd))

    def mlp(self, name: str) -> None:
        hidden = (("intermediate_expanded", self.config.mlp_width),)
        self.dense(f"{name}/c_fc", self.embd, hidden, self.config.init_std)
        if self.config.mlp_glu:
            self.dense(f"{name}/c_gate", self.embd, hidden, self.config.init_std)
        self.dense(f"{name}/c_proj", hidden, self.embd, self._std_out)

    def experts(self, name: str) -> None:
        settings, std = self.config.moe_params, self.config.init_std
        experts = (("experts", settings.moe_num_experts),)
        hidden = (("expert_hidden", settings.moe_hidden_size),)
        self.add(f"{name}/router", (*self.embd, ("all_experts", settings.moe_num_experts)), std=std)
        self.kernel(f"{name}/w_in", self.embd, hidden, std, experts)
        self.kernel(f"{name}/w_out", hidden, self.embd, self._std_out, experts)

    def block(self, index: int) -> None:
        prefix = block_name(self.config, index)
        for norm, part, kind, _ in sublayers(self.config, index):
            self.norm(f"{prefix}/{norm}")
            if kind in ("plain", "gated"):
                self.mlp(f"{prefix}/{part}")
            elif kind == "experts":
                self.experts(f"{prefix}/{part}")
            else:
                self.attention(f"{prefix}/{part}", softmax=kind != "linear")
            if self.config.rezero:
                self.add(f"{prefix}/{part}/gain", ())


def _fan_in_scale(ins: NamedShape) -> float:
    return 1 / math.sqrt(math.prod(size for _, size in ins))


class Sublayer(NamedTuple):
    """One branch off the residual stream."""

    norm: str
    name: str
    kind: str  # Of attention: global, local, linear. Of MLP: plain, gated, experts.
    weight: float = 1.0


def sublayers(config: Config, index: int) -> list[Sublayer]:
    """A block's branches, in order."""
    attention, found = config.layer_attention[index], []
    mlp, weight = "gated" if config.mlp_glu else "plain", 0.5 if config.macaron else 1.0
    if config.macaron:
        found.append(Sublayer("norm_0", "mlp_macaron", mlp, weight))
    if attention != "none":
        found.append(Sublayer("norm_1", "attn", attention))
    last = ("moe", "experts") if index in config.moe_layers else ("mlp", mlp)
    return [*found, Sublayer("norm_2", *last, weight)]


def block_name(config: Config, index: int) -> str:
    """What the names of a block's weights start with."""
    return "h0" if config.share_parameters else f"h{index}"


def weight_specs(config: Config) -> dict[str, WeightSpec]:
    """Every weight of the model."""
    assert config.n_vocab is not None
    specs = _Specs(config)
    specs.add("wte", (("vocab", config.n_vocab), *specs.embd), std=config.init_std)
    specs.positions()
    for index in range(config.n_layer):
        specs.block(index)
    specs.norm("ln_f")
    if config.no_weight_tie:
        specs.found["head"] = specs.found["wte"]
    return specs.found


def is_packable(name: str) -> bool:
    """Whether `weight_dtype` applies to a weight, when that is not being trained."""
    return name in ("wte", "head") or name.endswith("/kernel")


def weight_shapes(config: Config) -> dict[str, Shape]:
    """The shape of every weight, adapters aside."""
    return {name: spec.shape for name, spec in weight_specs(config).items() if "/lora_" not in name}


def count_parameters(config: Config, trainable_only: bool = False) -> int:
    specs = weight_specs(config).values()
    return sum(math.prod(spec.shape) for spec in specs if spec.trainable or not trainable_only)


def whole(shape: Shape) -> Region:
    return tuple(slice(0, size) for size in shape)
