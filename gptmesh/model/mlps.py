"""The MLPs: [batch, sequence, embd] to the same, in float32."""

from collections.abc import Callable

from gptmesh.mesh import ops
from gptmesh.mesh.shim import mtf, tf
from gptmesh.model.activations import ACTIVATIONS
from gptmesh.model.scope import Scope


def plain(x: mtf.Tensor, scope: Scope) -> mtf.Tensor:
    hidden = ops.activate(*scope.product(x, "c_fc"), ACTIVATIONS[scope.config.activation_function])
    return ops.add_bias(*scope.product(hidden, "c_proj"))


def gated(x: mtf.Tensor, scope: Scope) -> mtf.Tensor:
    (y, bias), (gates, gate_bias) = scope.product(x, "c_fc"), scope.product(x, "c_gate")
    hidden = ops.gate(y, gates, bias + gate_bias, ACTIVATIONS[scope.config.activation_function])
    return ops.add_bias(*scope.product(hidden, "c_proj"))


def experts(x: mtf.Tensor, scope: Scope) -> mtf.Tensor:
    router, w_in, w_out = (scope.weight(name, x) for name in ("router", "w_in", "w_out"))
    gates = ops.route(ops.dense(ops.cast(x, tf.float32), router), scope.balance)
    mixed = ops.experts(x, gates, w_in, w_out, ACTIVATIONS[scope.config.activation_function])
    return ops.cast(mixed, tf.float32)


MLPS: dict[str, Callable[[mtf.Tensor, Scope], mtf.Tensor]] = {
    "plain": plain,
    "gated": gated,
    "experts": experts,
}
