"""Sums across devices that a lowered graph has left pending, made together."""

import collections
from collections.abc import Mapping
from typing import Any

from gptmesh.mesh.placement import PlacementMesh
from gptmesh.mesh.shim import mtf, tf


def settle(mesh: PlacementMesh, lowered: Mapping[str, Any]) -> dict[str, list[tf.Tensor]]:
    """Each device's slice of each tensor. Sums over the same mesh axes travel together."""
    settled = dict(lowered)
    groups = collections.defaultdict(list)
    for name, x in lowered.items():
        if isinstance(x, mtf.LazyAllreduceSum):
            groups[tuple(x.mesh_axes)].append(name)
    for axes, names in groups.items():
        sums = mesh.allreduce_many([lowered[name].laid_out_input for name in names], list(axes))
        settled.update(zip(names, sums, strict=True))
    return {name: list(x.to_laid_out_tensor().tensor_list) for name, x in settled.items()}
