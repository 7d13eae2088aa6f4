"""Plain TensorFlow functions as operations, for a layer or objective that has its own arithmetic.

A function is given one device's slices, so it must treat each row and each head by itself. Its
settings go by keyword, and must be hashable.
"""

from collections.abc import Callable, Sequence
from typing import Any

from gptmesh.mesh.derived import derived
from gptmesh.mesh.dimensions import gathered, scattered
from gptmesh.mesh.fused import Fused, Output
from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.xla import compiled
from gptmesh.ops.sequences import split_sequences, whole_sequences

Function = Callable[..., Any]


def compute(
    function: Function, inputs: Sequence[mtf.Tensor], like: Sequence[mtf.Tensor], **settings: Any
) -> list[mtf.Tensor]:
    """`function(*inputs)`, with no gradient. Its results have the shapes and types of `like`."""
    return list(Fused(compiled(function), inputs, list(map(Output.like, like)), **settings).outputs)


def _one_document(x: tf.Tensor) -> tf.Tensor:
    return tf.zeros_like(x[(slice(None), slice(None), *[0] * (x.shape.rank - 2))], tf.int32)


def over_sequences(
    function: Function,
    inputs: Sequence[mtf.Tensor],
    documents: mtf.Tensor | None,
    like: mtf.Tensor,
    **settings: Any,
) -> mtf.Tensor:
    """`function(*inputs, documents)` on whole sequences, with a gradient for each of `inputs`.

    An input may be a weight, whose gradient is summed over the devices. `like` is
    [batch, sequence, ...]. Without `documents`, the function is given zeros for them.
    """
    if documents is None:
        [documents] = Fused(_one_document, [like], [Output(like.shape[:2], tf.int32)]).outputs
    result = Output(like.shape.rename_dimension("sequence", "whole_sequence").dims, like.dtype)
    *whole, documents = map(whole_sequences, (*inputs, documents))
    return split_sequences(derived(compiled(function), whole, [documents], result, **settings))


def sums_and_factors(
    function: Function, columns: Sequence[mtf.Tensor], n_sums: int
) -> list[mtf.Tensor]:
    """`function(*columns)` on whole sequences, where each column is [batch, sequence].

    It gives `n_sums` float32 sums over its rows, and then a float32 factor for each token. The sums
    must leave out the tokens that have no label.
    """
    columns = [gathered(x, "sequence") for x in columns]
    dims = columns[0].shape.dims
    results = [*[Output([], tf.float32, dims[:1])] * n_sums, Output(dims, tf.float32)]
    *sums, factors = Fused(function, columns, results).outputs
    return [*sums, scattered(factors, "sequence")]
