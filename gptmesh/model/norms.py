"""The norms: float32 [batch, sequence, embd] to the same in the activations' type."""

from collections.abc import Callable

from gptmesh.mesh import ops
from gptmesh.mesh.shim import mtf
from gptmesh.model.scope import Scope


def _normalize(x: mtf.Tensor, scope: Scope, centred: bool) -> mtf.Tensor:
    gain, bias, epsilon = scope.weight("g", x), scope.bias("b", x), scope.config.norm_epsilon
    return ops.norm(x, gain, bias, centred=centred, epsilon=epsilon, dtype=scope.dtype)


def layer_norm(x: mtf.Tensor, scope: Scope) -> mtf.Tensor:
    return _normalize(x, scope, centred=True)


def rms_norm(x: mtf.Tensor, scope: Scope) -> mtf.Tensor:
    return _normalize(x, scope, centred=False)


def no_norm(x: mtf.Tensor, scope: Scope) -> mtf.Tensor:
    return ops.cast(x, scope.dtype)


NORMS: dict[str, Callable[[mtf.Tensor, Scope], mtf.Tensor]] = {
    "layer_norm": layer_norm,
    "scalenorm": layer_norm,  # Its gain is one number, and it has no bias.
    "rms_norm": rms_norm,
    "rezero": no_norm,
}
