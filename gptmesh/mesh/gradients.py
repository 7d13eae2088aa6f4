"""Summing the replicas' gradients: all-reduced or reduce-scattered, during the backward pass."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from gptmesh.mesh.buckets import in_buckets
from gptmesh.mesh.pending import Key, finish_sums, partial_sum, pending_parts
from gptmesh.mesh.placement import PlacementMesh, cut, mesh_axis_of, pad_to_cut
from gptmesh.mesh.shim import mtf, tf

# The last bucket's all-reduce overlaps no computation, so buckets are small. Each costs a round
# trip, so they are not tiny.
_BUCKETS = 12
_SMALLEST_BUCKET = 2**18


def scatter_over_replicas(
    mesh: PlacementMesh, gradients: Mapping[Key, Any], axes: Mapping[Key, int | None]
) -> dict[Key, Any]:
    """Leaves each replica the sum of its own part of each lowered gradient that has an axis.

    Other sums stay pending.
    """
    results, whole, other_sums = dict(gradients), {}, {}
    for key, gradient in gradients.items():
        if (axis := axes[key]) is None:
            continue
        slices, summed = pending_parts(gradient)
        if (replicas := mesh_axis_of(mesh, "batch")) in summed:
            whole[key] = mesh.LaidOutTensor(pad_to_cut(mesh, slices, axis, "batch")), axis
            other_sums[key] = [other for other in summed if other != replicas]
        else:
            results[key] = partial_sum(mesh, cut(mesh, slices, axis, "batch"), summed)
    if whole:
        parts = mesh.reduce_scatter_many(list(whole.values()), mesh_axis_of(mesh, "batch"))
        for key, part in zip(whole, parts, strict=True):
            results[key] = partial_sum(mesh, list(part.tensor_list), other_sums[key])
    return results


def sum_gradients(
    mesh: PlacementMesh, gradients: Mapping[str, Any], axes: Mapping[str, int | None]
) -> dict[str, list[tf.Tensor]]:
    """Each device's slice of each sum. One that has an axis is sharded along it (ZeRO-1)."""
    return finish_sums(mesh, scatter_over_replicas(mesh, gradients, axes), gradients=True)


class OverlappedSums:
    """`sum_gradients`, bucket by bucket, each as soon as the backward pass has made it.

    A gradient is given as its terms, which are added first. Collectives run in the order in which
    they are lowered, so each bucket is put among the graph's operations, just after its last term.

    Attributes:
        slices: The results, once the graph is lowered.
    """

    def __init__(
        self,
        mesh: PlacementMesh,
        terms: Mapping[str, Sequence[mtf.Tensor]],
        axes: Mapping[str, int | None],
    ) -> None:
        self.slices: dict[str, list[tf.Tensor]] = {}
        operations = next(iter(terms.values()))[0].graph.operations
        place = {operation: index for index, operation in enumerate(operations)}
        made_at = {name: max(place[x.operation] for x in terms[name]) for name in terms}
        sizes = {name: math.prod(mesh.slice_shape(terms[name][0].shape)) for name in terms}
        limit = max(_SMALLEST_BUCKET, sum(sizes.values()) // _BUCKETS)
        for names in in_buckets(sorted(terms, key=made_at.__getitem__), sizes.__getitem__, limit):
            bucket = _Bucket({name: terms[name] for name in names}, axes, self.slices)
            place[bucket] = made_at[names[-1]]
        operations.sort(key=place.__getitem__)


class _Bucket(mtf.Operation):
    def __init__(
        self,
        terms: Mapping[str, Sequence[mtf.Tensor]],
        axes: Mapping[str, int | None],
        results: dict[str, list[tf.Tensor]],
    ) -> None:
        super().__init__([x for own in terms.values() for x in own], name="bucket")
        self._outputs: list[mtf.Tensor] = []
        self._terms, self._axes, self._results = terms, axes, results

    def lower(self, lowering: mtf.Lowering) -> None:
        mesh, gradients = lowering.mesh_impl(self), {}
        add = functools.partial(mesh.slicewise_delay_allreduce, tf.add)
        for name, terms in self._terms.items():
            gradients[name] = functools.reduce(add, (lowering.tensors[x] for x in terms))
        self._results.update(sum_gradients(mesh, gradients, self._axes))
