"""What an option adds to the activations that the plan keeps is what the graph keeps for it."""

import pytest

from gptmesh.mesh.dimensions import Rename
from gptmesh.mesh.placement import unplaced_mesh
from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.variables import VariableStore
from gptmesh.plan.cost import Slices
from gptmesh.plan.hardware import this_machine
from gptmesh.plan.layer_costs import blocks_cost, ends_costs
from gptmesh.steps.binding import bind_weights
from tests.helpers import small_config

BASE = {"attention_types": None, "n_embd": 96, "rms_norm": True, "train_batch_size": 1}


def origin(x):
    """Renaming makes no copy."""
    return origin(x.operation.inputs[0]) if isinstance(x.operation, Rename) else x


def kept(**keys):
    """By the graph, and by the plan."""
    config = small_config(**BASE, **keys)
    with tf.Graph().as_default():
        model = bind_weights(config, VariableStore(), unplaced_mesh())
        program, scope = model.begin()
        tokens = model.take_tokens(program, tf.zeros([1, 16], tf.int32))
        graph, weights = tokens.ids.graph, list(scope.weights.values())
        y, forward = graph.capture_operations(lambda: model.decoder(tokens, scope))
        dy = program.take(tf.zeros([1, 16, 96]), y.shape.dims)
        _, backward = graph.capture_operations(lambda: mtf.gradients([y], weights, [dy], forward))
    read = {origin(x) for op in backward for x in op.inputs if x.operation in forward}
    on = Slices(config, this_machine())
    planned = sum(ends_costs(model.decoder, on), blocks_cost(model.decoder, on, False))
    return 4 * sum(x.size for x in read if x.dtype == tf.float32), planned.kept


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize(
    "keys", [{"per_layer_embd": 48}, {"kv_shared_layers": 1}, {"attention_gate": "features"}]
)
def test_an_options_activations_are_planned(keys):
    in_graph, planned = (after - before for after, before in zip(kept(**keys), kept(), strict=True))
    assert planned == pytest.approx(in_graph, rel=0.05) and in_graph
