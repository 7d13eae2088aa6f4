"""How tokens learn where they stand: by what is added to them, or by angles for attention."""

from collections.abc import Callable

from gptmesh.mesh import ops
from gptmesh.mesh.fused import Fused, Output
from gptmesh.mesh.random import Dropout
from gptmesh.mesh.shim import mtf
from gptmesh.model.scope import Scope

Placed = tuple[mtf.Tensor, ops.Angles | None]


def learned(x: mtf.Tensor, positions: mtf.Tensor, scope: Scope) -> Placed:
    return x + ops.lookup(scope.weight("wpe", positions), positions), None


def axial(x: mtf.Tensor, positions: mtf.Tensor, scope: Scope) -> Placed:
    rows, columns = (scope.weight(name, positions) for name in ("wpe_rows", "wpe_columns"))
    width = columns.shape[0].size
    cell = Fused(
        lambda p: (p // width, p % width), [positions], [Output.like(positions)] * 2, name="cell"
    )
    total = ops.lookup(rows, cell.outputs[0]) + ops.lookup(columns, cell.outputs[1])
    return x + ops.drop(total, Dropout(), weight=0.5), None


def rotary(x: mtf.Tensor, positions: mtf.Tensor, scope: Scope) -> Placed:
    return x, ops.angles(positions, scope.config.head_width, scope.config.rotary_base)


POSITIONS: dict[str, Callable[[mtf.Tensor, mtf.Tensor, Scope], Placed]] = {
    "learned": learned,
    "axial": axial,
    "rotary": rotary,
}
