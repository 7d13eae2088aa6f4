"""The MLPs: [batch, sequence, embd] to the same, in float32."""

from __future__ import annotations

import dataclasses

from gptmesh.config import Config
from gptmesh.model.layers.base import Layer, NamedShape, Weight, WeightSpec
from gptmesh.model.layers.custom import CustomLayer
from gptmesh.model.layers.linear import Linear, Matrix, embd, kernel_spec, output_std
from gptmesh.model.lazy import Tensor, ops
from gptmesh.model.scope import Scope


def mlp_of(config: Config, name: str, layer: int) -> Layer:
    if config.mlp_type:
        return CustomLayer.of(config, name, "MLP", config.mlp_type)
    width = config.kv_shared_mlp_width if layer in config.kv_sources else config.mlp_width
    stream, hidden = embd(config), (("intermediate_expanded", width),)
    std, bias = config.init_std, config.mlp_bias
    return Mlp(
        name,
        up=Linear.of(config, "c_fc", stream, hidden, std, bias),
        gate=Linear.of(config, "c_gate", stream, hidden, std, bias) if config.mlp_glu else None,
        down=Linear.of(config, "c_proj", hidden, stream, output_std(config), bias),
        activation=config.meaning("activation_function"),
    )


@dataclasses.dataclass(frozen=True)
class Mlp(Layer):
    """down(activation(up(x))), or with a gate, as in SwiGLU, down(activation(gate(x)) * up(x))."""

    up: Linear
    gate: Linear | None
    down: Linear
    activation: str

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        (y, bias), activation = self.up(x, scope), ops.activation(self.activation)
        if self.gate:
            gates, gate_bias = self.gate(x, scope)
            hidden = ops.gate(y, gates, bias + gate_bias, activation)
        else:
            hidden = ops.activate(y, bias, activation)
        return ops.add_bias(*self.down(hidden, scope))


@dataclasses.dataclass(frozen=True)
class Experts(Layer):
    """A mixture of experts: each token goes to the `top_k` MLPs that the router likes best."""

    router: Matrix
    matrices: tuple[Weight, ...]  # Up, any gate, and down: each stacked over the experts.
    top_k: int
    normalize: bool
    activation: str

    @staticmethod
    def of(config: Config) -> Experts:
        settings, stream, std = config.moe_params, embd(config), config.init_std
        count, hidden = settings.moe_num_experts, (("expert_hidden", settings.moe_hidden_size),)

        def stack(name: str, inputs: NamedShape, outputs: NamedShape, std: float) -> Weight:
            spec = kernel_spec(config, inputs, outputs, std)
            dims = (("experts", count), *spec.dims)
            return Weight(name, dataclasses.replace(spec, dims=dims, packable=True))

        router = WeightSpec((*stream, ("all_experts", count)), std=std, decays=True)
        ups = [
            stack(name, stream, hidden, std) for name in ("w_in", "w_gate")[: 1 + settings.moe_glu]
        ]
        return Experts(
            "moe",
            Matrix("router", router),
            (*ups, stack("w_out", hidden, stream, output_std(config))),
            settings.moe_top_k,
            settings.moe_normalize,
            config.meaning("activation_function"),
        )

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        logits = self.router(ops.cast(x), scope)
        gates = ops.route(logits, scope.balance, self.top_k, self.normalize)
        matrices = [matrix.read(scope, x) for matrix in self.matrices]
        activation, trainable = ops.activation(self.activation), self.matrices[0].spec.trainable
        return ops.cast(ops.experts(x, gates, matrices, activation, trainable))
