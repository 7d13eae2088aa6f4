"""Calling a module from JAX, with the operations that TensorFlow cannot express linked in.

`gptmesh/mesh/linked.py` leaves a named custom call for each. Its one result goes into a barrier,
whose other results stand for the operation's.
"""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.interpreters import mlir

from . import collectives, cudnn
from .collectives import Group
from .module import Module, operations_in

_PREFIX = "gptmesh."
_DTYPES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32", "f64": "float64"} | {
    "i1": "bool",
    "i32": "int32",
    "i64": "int64",
}


def _scatter(x: jax.Array, indices: jax.Array, updates: jax.Array, *, add: bool) -> jax.Array:
    """Told that the indices are distinct, a GPU writes them in parallel even when deterministic."""
    at = x.at[tuple(indices[..., axis] for axis in range(indices.shape[-1]))]
    return (at.add if add else at.set)(updates, unique_indices=True, mode="drop")


def _empty(*, shape: Sequence[int], dtype: str) -> jax.Array:
    return jax.lax.empty(tuple(shape), dtype)


LINKED: dict[str, Callable[..., Any]] = {
    "device_number": collectives.device_number,
    "all_gather": collectives.all_gather,
    "all_reduce": collectives.all_reduce,
    "reduce_scatter": collectives.reduce_scatter,
    "permute": collectives.permute,
    "attention": cudnn.attention,
    "attention_gradient": cudnn.attention_gradient,
    "scatter": _scatter,
    "empty": _empty,
}


def call(module: Module, *arguments: jax.Array) -> list[jax.Array]:
    """Inside `jax.shard_map`, on one device's arguments."""
    return list(_call.bind(*arguments, module=module))


def groups_in(module: Module) -> set[Group]:
    """Those that its collectives run over."""
    with mlir.make_ir_context():
        parsed = module.parsed()
        calls = [_call_of(marker) for marker in filter(_is_marker, operations_in(parsed))]
    return {
        Group(tuple(settings["axes"]), name == "permute")
        for name, settings in calls
        if "axes" in settings and name != "device_number"
    }


def _result_types(*_: Any, module: Module) -> list[Any]:
    return [jax.core.ShapedArray(x.shape, np.dtype(x.dtype)) for x in module.results]


def _lower(context: Any, *arguments: ir.Value, module: Module) -> Sequence[ir.Value]:
    outer, inner = context.module_context, module.parsed()
    types = ir.SymbolTable(inner.operation)["main"].type.results
    name = mlir.merge_mlir_modules(outer.module, "step", inner, dst_symtab=outer.symbol_table)
    for marker in list(filter(_is_marker, operations_in(outer.module))):
        for barrier in [use.owner for use in marker.results[0].uses]:
            _link(context, marker, barrier)
        marker.erase()
    return list(func.CallOp(types, ir.FlatSymbolRefAttr.get(name), list(arguments)).results)


def _is_marker(operation: Any) -> bool:
    is_call = operation.name == "stablehlo.custom_call"
    return is_call and operation.attributes["call_target_name"].value.startswith(_PREFIX)


def _call_of(marker: Any) -> tuple[str, dict[str, Any]]:
    name = marker.attributes["call_target_name"].value.removeprefix(_PREFIX)
    return name, json.loads(marker.attributes["backend_config"].value)


def _link(context: Any, marker: Any, barrier: Any) -> None:
    name, settings = _call_of(marker)
    function, replaced = functools.partial(LINKED[name], **settings), list(barrier.results)[1:]
    own = context.replace(
        primitive=None,
        avals_in=list(map(_type_of, marker.operands)),
        avals_out=list(map(_type_of, replaced)),
        tokens_out=None,
    )
    lower = mlir.lower_fun(lambda *x: jax.tree.leaves(function(*x)), multiple_results=True)
    with ir.InsertionPoint(barrier):
        results = lower(own, *marker.operands)
    for old, new in zip(replaced, results, strict=True):
        old.replace_all_uses_with(new)
    barrier.erase()


def _type_of(value: ir.Value) -> Any:
    dtype = np.dtype(_DTYPES[str(value.type.element_type)])
    return jax.core.ShapedArray(tuple(value.type.shape), dtype)


_call = core.Primitive("gptmesh_module")
_call.multiple_results = True
_call.def_abstract_eval(_result_types)
mlir.register_lowering(_call, _lower)
