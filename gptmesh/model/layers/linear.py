"""Products with weight matrices, and their LoRA adapters."""

from __future__ import annotations

import dataclasses
import math

from gptmesh.config import Config
from gptmesh.model.layers.base import Layer, NamedShape, Weight, WeightSpec
from gptmesh.model.lazy import Tensor, ops
from gptmesh.model.scope import Scope


def embd(config: Config) -> NamedShape:
    return (("embd", config.n_embd),)


def fan_in_scale(inputs: NamedShape) -> float:
    return 1 / math.sqrt(math.prod(size for _, size in inputs))


def output_std(config: Config) -> float:
    """The initial deviation of a matrix that writes to the residual stream."""
    std = config.init_std if config.init_std_out is None else config.init_std_out
    if config.scale_by_depth:
        std /= math.sqrt(config.n_layer)
    # With ReZero's gain at zero too, neither would ever get a gradient.
    return std or (config.init_std if config.rezero else 0.0)


def kernel_spec(config: Config, inputs: NamedShape, outputs: NamedShape, std: float) -> WeightSpec:
    std *= fan_in_scale(inputs) if config.scale_by_in else 1
    return WeightSpec(inputs + outputs, std=std, decays=True, output_axes=len(outputs))


@dataclasses.dataclass(frozen=True)
class Matrix(Weight):
    """A weight that every token is multiplied by: [..., inputs] to [..., outputs]."""

    @property
    def inputs(self) -> NamedShape:
        return self.spec.dims[: -(self.spec.output_axes or 1)]

    @property
    def outputs(self) -> NamedShape:
        return self.spec.dims[len(self.inputs) :]

    def __call__(self, x: Tensor, scope: Scope) -> Tensor:
        return ops.dense(x, self.read(scope, x), trainable=self.spec.trainable)


@dataclasses.dataclass(frozen=True)
class Adapter(Layer):
    """LoRA: up(down(dropout(x)) * scale), which starts at zero."""

    down: Matrix
    up: Matrix
    scale: float
    dropout: float

    @staticmethod
    def beside(kernel: Matrix, config: Config) -> Adapter:
        rank, alpha = config.lora_rank, config.lora_alpha or config.lora_rank
        middle = (("lora_rank", rank),)
        down = WeightSpec(kernel.inputs + middle, std=fan_in_scale(kernel.inputs), decays=True)
        up = WeightSpec(middle + kernel.outputs, decays=True)
        return Adapter(
            "", Matrix("lora_a", down), Matrix("lora_b", up), alpha / rank, config.lora_dropout
        )

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        x = ops.drop(x, scope.dropout("lora", self.dropout))
        return self.up(self.down(x, scope) * self.scale, scope)


@dataclasses.dataclass(frozen=True)
class Linear(Layer):
    kernel: Matrix
    bias: Weight | None
    adapter: Adapter | None = None

    @staticmethod
    def of(
        config: Config, name: str, inputs: NamedShape, outputs: NamedShape, std: float, bias: bool
    ) -> Linear:
        spec = dataclasses.replace(kernel_spec(config, inputs, outputs, std), packable=True)
        biased = bias and not config.no_bias
        return Linear(
            name, Matrix("kernel", spec), Weight.constant("bias", outputs) if biased else None
        )

    def forward(self, x: Tensor, scope: Scope) -> tuple[Tensor, list[Tensor]]:
        """The product and any bias, apart: the next element-wise operation adds it in passing."""
        y = self.kernel(x, scope)
        if self.adapter:
            y += self.adapter(x, scope)
        return y, [self.bias.read(scope, x)] if self.bias else []
