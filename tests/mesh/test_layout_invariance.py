"""The layout never changes the answer."""

import functools

import numpy as np
import pytest

from tests.helpers import DROPOUT, assert_all_close, on_mesh, small_config, train_steps

QUICK = [
    ("x:2 batch:x", 2, 0.5),
    ("x:2 heads:x,vocab:x,intermediate_expanded:x", 1, None),
    ("x:2,y:2 batch:x,embd:y,memory_length:y", 4, 0.5),
]
MESHES = [
    "x:1",
    *(f"x:2 {dim}:x" for dim in ("batch", "heads", "vocab", "intermediate_expanded", "embd")),
    *(f"x:2 {dim}:x" for dim in ("memory_length", "sequence", "features_per_head")),
    "x:2 embed_sequence:x",
    "x:4,y:1 batch:x,heads:y",
    "x:1,y:4 batch:x,heads:y",
    "x:4 memory_length:x",
    "x:8 batch:x",
    "x:8 vocab:x,intermediate_expanded:x",
    "x:8 embd:x",
    "x:2,y:2 batch:x,heads:y,vocab:y,intermediate_expanded:y",
    "x:2,y:2 sequence:x,memory_length:y,embd:y",
    "x:2,y:2 heads:x",
    "x:2,y:2,z:2 batch:x,heads:y,vocab:y,embd:z",
    "x:2,y:2,z:2 batch:x,heads:y,memory_length:z,intermediate_expanded:z,vocab:y",
]
THOROUGH = [
    pytest.param(mesh, (2, 4, 1)[number % 3], (0.5, None)[number % 2], marks=mark)
    for number, mesh in enumerate(MESHES)
    for mark in [pytest.mark.slow if "y:2" in mesh or "features" in mesh else pytest.mark.release]
]


def twenty_steps(clipping, **changes):
    # A key's bias has no true gradient, and with a smaller epsilon Adam magnifies its rounding.
    settings = {"z_loss": 1e-3, "weight_decay": 0.1, "epsilon": 1e-6, "train_batch_size": 32}
    config = small_config(**DROPOUT | settings | changes, gradient_clipping=clipping, lr=0.004)
    return train_steps(config, 20)


one_device = functools.cache(twenty_steps)


def assert_same_run(run, expected):
    for name in ("loss", "grad_norm"):
        np.testing.assert_allclose(run.series(name), expected.series(name), rtol=0, atol=1e-4)
    assert_all_close(run.arrays, expected.arrays, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("mesh", "microbatches", "clipping"), QUICK + THOROUGH)
def test_layout_does_not_change_the_loss(mesh, microbatches, clipping):
    expected = one_device(clipping)
    assert expected.series("loss")[0] - expected.series("loss")[-1] > 0.5
    assert expected.series("clipped").any() == bool(clipping)
    replicas = small_config(**on_mesh(mesh)).shards("batch")
    tokens = 32 * 16 // replicas // microbatches
    assert_same_run(
        twenty_steps(clipping, **on_mesh(mesh), tokens_per_mb_per_replica=tokens), expected
    )


def test_recomputing_does_not_change_the_loss():
    run = twenty_steps(
        0.5, **on_mesh("x:2 heads:x"), recompute_grad=True, tokens_per_mb_per_replica=256
    )
    assert_same_run(run, one_device(0.5))
