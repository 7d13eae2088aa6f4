"""Operations along whole sequences, for layers with state that have native kernels.

Each is a TensorFlow function whose tensors go by name. The kernel of the function's own name takes
the same inputs and settings, and NAME_gradient takes `dy` as well. An input may be left out.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gptmesh.kernels.operation import Kernels, like
from gptmesh.mesh.dimensions import gathered, scattered
from gptmesh.mesh.fused import Fused, Native, Output, recomputed_if_cheap
from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.xla import compiled

Function = Callable[..., Any]
Named = Mapping[str, mtf.Tensor | None]
Names = tuple[str, ...]


def whole_sequences(x: mtf.Tensor) -> mtf.Tensor:
    """Gathers the sequence where a layout splits it."""
    return gathered(x, "sequence") if "sequence" in x.shape.dimension_names else x


def split_sequences(x: mtf.Tensor) -> mtf.Tensor:
    """Undoes `whole_sequences`."""
    return scattered(x, "sequence")


@compiled
def _forward(*slices: tf.Tensor, of: Function, names: Names, results: Names, **fixed: Any) -> Any:
    return of(**dict(zip(names, slices, strict=True)), **fixed)


@compiled
def _backward(*slices: tf.Tensor, of: Function, names: Names, results: Names, **fixed: Any) -> Any:
    # Differentiate by copies, since one input may have been computed from another.
    inputs = {name: tf.identity(x) for name, x in zip(names, slices, strict=True)}
    dy = inputs.pop("dy")
    found = tf.gradients(of(**inputs, **fixed), [inputs[name] for name in results], dy)
    return list(map(tf.convert_to_tensor, found))


def _native(
    kernels: Kernels, *slices: tf.Tensor, of: Function, names: Names, results: Names, **fixed: Any
) -> list[tf.Tensor]:
    inputs = dict(zip(names, slices, strict=True))
    kernel = of.__name__.strip("_") + "_gradient" * ("dy" in inputs)
    return kernels.run(kernel, inputs, [like(inputs[name]) for name in results], **fixed)


def _given(inputs: Named) -> dict[str, mtf.Tensor]:
    return {name: whole_sequences(x) for name, x in inputs.items() if x is not None}


def _run(
    function: Function, inputs: Mapping[str, mtf.Tensor], results: Mapping[str, Output], **rest: Any
) -> Sequence[mtf.Tensor]:
    is_backward = "dy" in inputs
    return Fused(
        _backward if is_backward else _forward,
        list(inputs.values()),
        list(results.values()),
        name=function.__name__ + "_gradient" * is_backward,
        native=Native(_native),
        of=function,
        names=tuple(inputs),
        results=tuple(results),
        **rest,
    ).outputs


def over_examples(
    function: Function,
    activations: Named,
    weights: Named,
    documents: mtf.Tensor | None,
    *,
    like: str,
    trainable: bool,
    cheap: bool = False,
    **settings: float,
) -> mtf.Tensor:
    """The function on packed rows. Its result has the shape and type of the input named `like`.

    Its gradient's results are those of the activations, and then of `trainable` weights.
    """
    trained = _given(activations) | (_given(weights) if trainable else {})
    inputs = trained | _given(weights) | _given({"documents": documents})

    def gradient(_: Fused, grads: list[mtf.Tensor]) -> Sequence[mtf.Tensor]:
        [dy], results = grads, {}
        for name, x in trained.items():
            summed = [dim for dim in dy.shape if dim.name not in x.shape.dimension_names]
            results[name] = Output.like(x, summed)
        kept = {name: recomputed_if_cheap(x, dy) for name, x in inputs.items()}
        return _run(function, {"dy": dy} | kept, results, **settings)

    result = {like: Output.like(inputs[like])}
    return _run(function, inputs, result, gradient=gradient, cheap=cheap, **settings)[0]


def from_state(
    function: Function, inputs: Named, *, like: str, **settings: float
) -> Sequence[mtf.Tensor]:
    """The function in decoding: its result, and what replaces the input named `state`."""
    given = _given(inputs)
    results = {name: Output.like(given[name]) for name in (like, "state")}
    return _run(function, given, results, **settings)


def unless_first(state: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
    """Zeros for the rows whose token, at `positions` [batch, 1], is their first."""
    return tf.where(tf.reshape(positions > 0, [-1, *[1] * (state.shape.rank - 1)]), state, 0.0)
