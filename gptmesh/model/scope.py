"""Where in the model a part stands: its weights, its dropout, and the pass that it belongs to."""

import dataclasses
from collections.abc import Callable, Mapping

from gptmesh.config import Config
from gptmesh.mesh import ops
from gptmesh.mesh.random import Dropout, Noise
from gptmesh.mesh.shim import mtf, tf
from gptmesh.model.adapters import adapter_scale

# (name, the weight as it is stored, an activation to wait for) gives the weight to compute with.
Fetch = Callable[[str, mtf.Tensor, mtf.Tensor], mtf.Tensor]


@dataclasses.dataclass(frozen=True)
class Scope:
    """`scope / "attn"` is the part whose weights' names go on with "attn/"."""

    config: Config
    weights: Mapping[str, mtf.Tensor]
    noise: Noise | None = None  # Without it, there is no dropout.
    balance: mtf.Tensor | None = None  # In training, the weight of a sequence's balancing loss.
    fetch: Fetch | None = None
    layer: int = 0
    prefix: str = ""

    def __truediv__(self, name: str) -> "Scope":
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}/")

    @property
    def dtype(self) -> tf.DType:
        return tf.as_dtype(self.config.precision)

    @property
    def stored_weights(self) -> list[mtf.Tensor]:
        return [x for name, x in self.weights.items() if name.startswith(self.prefix)]

    def weight(self, name: str, after: mtf.Tensor) -> mtf.Tensor:
        """A weight that is not needed until `after` exists."""
        stored = self.weights[self.prefix + name]
        return self.fetch(self.prefix + name, stored, after) if self.fetch else stored

    def bias(self, name: str, after: mtf.Tensor) -> list[mtf.Tensor]:
        """The weight, if the model has it."""
        return [self.weight(name, after)] if self.prefix + name in self.weights else []

    def product(self, x: mtf.Tensor, name: str) -> tuple[mtf.Tensor, list[mtf.Tensor]]:
        """x times a kernel, and the bias that the element-wise operation after it is to add."""
        part, adapted = self / name, self.config.lora_rank > 0
        y = ops.dense(x, part.weight("kernel", x), trainable=not adapted)
        if adapted:
            down = ops.dense(x, part.weight("lora_a", x)) * adapter_scale(self.config)
            y += ops.dense(down, part.weight("lora_b", x))
        return y, part.bias("bias", x)

    def dropout(self, name: str, rate: float) -> Dropout:
        # With the layer, since layers that share weights share their names too.
        return Dropout(self.noise, f"{self.layer}/{self.prefix}{name}", rate)
