import numpy as np
import pytest

from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.simd import SimdMesh
from tests.xla_replicas import Replicas

VALUES = np.random.default_rng(0).standard_normal((2, 3, 6, 6)).astype(np.float32)


def everywhere(values):
    return np.broadcast_to(values, (2, 3, *values.shape[2:]))


def own_part(values, mesh_axis, axis):
    """Each core's own part of a tensor's axis."""
    count = (2, 3)[mesh_axis]
    cores = [
        [np.split(everywhere(values)[x, y], count, axis)[(x, y)[mesh_axis]] for y in range(3)]
        for x in range(2)
    ]
    return np.array(cores)


SHAPE = mtf.Shape([mtf.Dimension("batch", 12), mtf.Dimension("sequence", 6)])
OPERATIONS = {
    "sum over x": (lambda m, x: m.allreduce(x, [0], "SUM"), VALUES.sum(0, keepdims=True)),
    "maximum over y": (lambda m, x: m.allreduce(x, [1], "MAX"), VALUES.max(1, keepdims=True)),
    "allconcat": (
        lambda m, x: m.allconcat(x, 1, 1),
        np.concatenate(np.split(VALUES, 3, 1), -1),
    ),
    "allsplit": (lambda m, x: m.allsplit(x, 1, 0), own_part(VALUES, 1, 0)),
    "reduce_scatter": (
        lambda m, x: m.reduce_scatter(x, 0, 1),
        own_part(VALUES.sum(0, keepdims=True), 0, 1),
    ),
    "coordinate": (lambda m, _: m.laid_out_pcoord(1), np.arange(3)[None]),
    "sum_over_processes": (
        lambda m, x: m.sum_over_processes(x.one_slice),
        VALUES.sum((0, 1), keepdims=True),
    ),
    "sum_over_rows": (lambda m, x: m.sum_over_rows(x.one_slice), VALUES.sum(0, keepdims=True)),
    "slice_own_rows": (
        lambda m, x: m.slice_own_rows(x.one_slice, SHAPE)[0],
        own_part(VALUES, 1, 1),
    ),
}


@pytest.fixture(scope="module")
def results():
    mesh = SimdMesh({"x": 2, "y": 3}, {"batch": "x", "sequence": "y"})

    def program(x):
        found = (operation(mesh, mesh.LaidOutTensor([x])) for operation, _ in OPERATIONS.values())
        return [getattr(result, "one_slice", result) for result in found]

    replicas = Replicas(program, [tf.TensorSpec([6, 6])], 6)
    return dict(zip(OPERATIONS, replicas(VALUES.reshape(6, 6, 6)), strict=True))


@pytest.mark.parametrize("name", OPERATIONS)
def test_xla_replicas_agree_with_numpy(name, results):
    expected = everywhere(OPERATIONS[name][1])
    np.testing.assert_allclose(results[name].reshape(expected.shape), expected, atol=1e-6)
