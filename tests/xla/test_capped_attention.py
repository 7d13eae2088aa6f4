"""Attention with a soft cap compiles, and is never given to cuDNN, which has none."""

import numpy as np

from gptmesh import ops
from gptmesh.doctor.cases import build_case
from gptmesh.doctor.rigs import own_rig, plain_rig
from gptmesh.mesh.dimensions import indices
from gptmesh.mesh.shim import tf


def capped(make):
    q, k, v = make.heads()
    settings = {"documents": None, "window": None, "causal": True, "dropout": ops.Dropout()}
    return ops.attention(q, k, v, indices(make.mesh, q.shape[1]), scale=0.5, soft_cap=2, **settings)


def test_it_agrees_with_plain_tensorflow_on_a_mesh_that_has_cudnn():
    with plain_rig() as rig:
        [expected] = rig.evaluate(lambda: build_case(capped, rig, "bfloat16", tf.float32))
    with own_rig("bfloat16") as rig:
        rig.mesh.tiling = rig.mesh.tiling._replace(cudnn=True)
        [found] = rig.evaluate(lambda: build_case(capped, rig, "bfloat16", tf.bfloat16))
    for name, x in expected.items():
        np.testing.assert_allclose(np.float32(found[name]), x, 0, 3e-2 * abs(x).max(), err_msg=name)
