"""The planner's costs of layers with state, held against their graphs."""

import pytest

from gptmesh.mesh.placement import unplaced_mesh
from gptmesh.mesh.program import Program
from gptmesh.mesh.shim import mtf, tf
from gptmesh.model.decoder import decoder_of
from gptmesh.model.layers.base import Weight
from gptmesh.model.scope import Scope
from gptmesh.plan.cost import Slices
from gptmesh.plan.hardware import this_machine
from gptmesh.plan.layer_costs import cost, flops_per_token
from tests.helpers import small_config
from tests.model.mixers.test_deltanet import SIZES
from tests.plan import test_estimate
from tests.plan.test_estimate import MODEL_SPLIT, OTHER_SPLIT
from tests.plan.test_kept import origin
from tests.sizes import sized

KEYS = {"conv": {}, "deltanet": SIZES}


def one_layer(kind):
    return {"n_layer": 1, "attention_types": [[[kind], 1]], **KEYS[kind]}


@pytest.mark.parametrize("mesh", sized([OTHER_SPLIT], slow=[MODEL_SPLIT]))
@pytest.mark.parametrize("kind", KEYS)
def test_traffic_and_arithmetic_are_those_of_the_graph(kind, mesh, uncompiled):
    check = test_estimate.test_state_traffic_and_arithmetic_are_those_of_the_graph
    check(mesh, one_layer(kind) | {"n_ctx": 100}, uncompiled)


@pytest.mark.parametrize("kind", KEYS)
def test_what_is_kept_is_what_the_backward_pass_reads(kind):
    config = small_config(**one_layer(kind))
    layer = decoder_of(config).blocks[0].branches[0].body

    with tf.Graph().as_default():
        program = Program(unplaced_mesh())

        def zeros(dims):
            return program.take(tf.zeros([size for _, size in dims]), dims)

        x, dy = (zeros([("batch", 8), ("sequence", 16), ("embd", 32)]) for _ in range(2))
        weights = {path: zeros(weight.spec.dims) for path, weight in layer.find(Weight)}
        y, forward = x.graph.capture_operations(lambda: layer(x, Scope(weights, "float32")))
        _, backward = x.graph.capture_operations(lambda: mtf.gradients([y], [x], [dy], forward))
    kept = {origin(z) for op in backward for z in op.inputs if z.operation in forward}
    assert cost(layer, Slices(config, this_machine())).kept == 4 * sum(z.size for z in kept)


def test_useful_arithmetic_does_not_grow_with_the_context():
    matrices = 32 * (2 * 2 * 5 + 3 * 4 * 7 + 2 * 4) + 8 * 32**2 + 37 * 32
    for n_ctx in (16, 4096):
        config = small_config(**one_layer("deltanet"), n_ctx=n_ctx)
        assert flops_per_token(config) == 6 * matrices + 18 * 4 * 5 * 7
