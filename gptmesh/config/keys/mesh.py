"""The keys that say how a run is laid out on devices."""

import dataclasses
import functools
import math
from typing import Literal

from gptmesh.config.keys import group
from gptmesh.config.keys.group import KeyGroup, Need
from gptmesh.config.layout import parse_layout, parse_mesh_shape
from gptmesh.config.value_types import Size

key = functools.partial(group.key, used_by="eval predict chat load keras_layer plan")

OWN_MESH = Need("no --auto_layout_and_mesh_shape", overrides_only=True)
OWN_LAYOUT = Need("no --auto_layout or --auto_layout_and_mesh_shape", overrides_only=True)
_STAGES = Need('a "layout" that splits "layers"', lambda config: config.shards("layers") > 1)
_ROUNDED_EXPERTS = Need(
    'a "weight_dtype" that rounds, and "moe_layers" or a "teacher"',
    lambda config: config.rounds_weights and (config.moe_layers or config.teacher),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MeshKeys(KeyGroup):
    mesh_shape: str | None = key(
        None,
        'Axes and sizes, such as `"x:2,y:2"`; chosen for the machine if null.',
        "Mesh",
        needs=OWN_MESH,
    )
    layout: str | None = key(
        None, 'Dimensions and their axes, such as `"batch:x,heads:y"`.', needs=OWN_LAYOUT
    )
    pipeline_interleave: Size = key(
        1,
        "How many separate runs of layers each stage of a pipeline holds. More leave it less idle, "
        "and send more.",
        needs=_STAGES,
    )
    precision: Literal["float32", "bfloat16", "float16", "int16", "auto"] = key(
        "float32",
        "Type of the activations. `int16` rounds only the operands of matmuls, and `auto` is the "
        "fastest for training on this machine. Weights that are trained stay float32.",
    )
    tf32: bool = key(
        False,
        "Let GPUs multiply float32 matrices in TF32, which is faster and keeps 10 bits.",
        used_by="eval predict chat load",
    )
    weight_dtype: Literal["auto", "float32", "bfloat16", "int8", "int4"] = key(
        "auto",
        "How matrices that are not trained are held: `auto` is the narrowest type that loses "
        "nothing, and `int8` and `int4` round them in blocks.",
    )
    round_experts: bool = key(
        True,
        "Whether `weight_dtype` rounds experts too. If not, they are held as under `auto`.",
        needs=_ROUNDED_EXPERTS,
        inherited_on="resume",
    )
    recompute_grad: bool = key(False, "Save memory by recomputing each block's activations.")
    compare_replicas_every: Size = key(100, "Steps between comparisons of replicas' weights.")
    iterations: Size = key(100, "No effect: each step is one call.")
    num_cores: Size | None = key(None, "No effect: `mesh_shape` gives the number of devices.")

    @property
    def activation_dtype(self) -> str:
        return self.precision if self.precision in ("bfloat16", "float16") else "float32"

    @functools.cached_property
    def mesh_axes(self) -> dict[str, int]:
        return parse_mesh_shape(self.mesh_shape, self.source)

    @functools.cached_property
    def layout_rules(self) -> dict[str, str]:
        """The mesh axis of each dimension that the layout names."""
        return parse_layout(self.layout, self.source)

    @property
    def rounds_weights(self) -> bool:
        return self.weight_dtype in ("bfloat16", "int8", "int4")

    @property
    def n_devices(self) -> int:
        return math.prod(self.mesh_axes.values())

    def shards(self, dimension: str) -> int:
        """Into how many slices the layout cuts a dimension."""
        axis = self.layout_rules.get(dimension)
        return 1 if axis is None else self.mesh_axes[axis]
