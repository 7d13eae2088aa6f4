"""Attention is right for wide heads, and for a few queries in the middle of a long cache."""

import numpy as np
import pytest
import torch

from gptmesh import ops
from gptmesh.mesh.placement import unplaced_mesh
from gptmesh.mesh.program import Program, slices_of
from gptmesh.mesh.shim import tf
from tests.kernels.harness import BUILDS, TOLERANCES, assert_close, load, run
from tests.kernels.test_soft_cap import attend, check_attention, check_cached_attention


@pytest.mark.parametrize(("width", "shared"), [(256, 2), (512, 1)])
def test_wide_heads(width, shared):
    check_attention(None, batch=1, sequence=101, heads=8, shared=shared, f=width)
    check_cached_attention(None, heads=8, shared=shared, f=width)


@pytest.mark.parametrize(
    ("first", "window", "cap", "width"), [(0, None, None, 512), (150, 40, 2, 256), (263, 1, 2, 8)]
)
def test_a_prompts_part_sees_its_share_of_the_cache(first, window, cap, width):
    random = np.random.default_rng(0)
    q, k, v = (
        random.standard_normal((1, *shape, width), np.float32)
        for shape in [(37, 8), (300, 1), (300, 1)]
    )
    queries, keys = np.arange(first, first + 37, dtype=np.int32), np.arange(300, dtype=np.int32)
    distance = torch.tensor(queries[:, None] - keys)
    visible = (distance >= 0) & (distance < (window or 300))
    expected = attend(*(torch.tensor(x).double() for x in (q, k, v)), visible, cap)

    def lowered(kernels):
        mesh = unplaced_mesh()
        mesh.kernels, program = kernels, Program(mesh)

        def take(x, *names):
            """As in decoding, only run time knows the length, and the context is long."""
            axes = dict(zip(names, x.shape, strict=True))
            shape = list((axes | {"sequence": None}).values())
            fed = tf.compat.v1.placeholder_with_default(x, shape)
            return program.take_slices([fed], list((axes | {"sequence": 4096}).items()))

        attended = ops.attention(
            *(take(x, "batch", "sequence", "heads", "f") for x in (q, k, v)),
            take(queries, "sequence"),
            key_indices=take(keys, "sequence"),
            documents=None,
            window=window,
            causal=True,
            scale=width**-0.5,
            dropout=ops.Dropout(),
            soft_cap=cap,
        )
        lowering = program.lower()
        return [slices_of(lowering, x)[0] for x in attended]

    for results in run(lambda: [lowered(kernels) for kernels in (None, *map(load, BUILDS))]):
        for x, y in zip(results, expected, strict=True):
            assert_close(x, y, TOLERANCES["float32"], "attention")
