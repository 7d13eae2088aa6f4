import math

import pytest

from gptmesh import ops
from gptmesh.errors import InputError
from gptmesh.mesh.program import Program
from gptmesh.model.weights import count_parameters
from gptmesh.runtime import tf
from tests.helpers import cpu_mesh, on_mesh, small_config, training_graph


def test_each_device_holds_only_its_slice_and_there_is_no_master():
    mesh = on_mesh("x:2,y:2 heads:x,vocab:x,intermediate_expanded:x,embd:y")
    config = small_config(**mesh, n_vocab=38)
    graph, store, _ = training_graph(config)
    expected = {"wte": [19, 16], "h0/attn/q/kernel": [16, 2, 8], "h1/mlp/c_proj/kernel": [64, 16]}
    for name, shape in expected.items():
        for slot in ("", "/adam_m", "/adam_v"):
            held = {
                p.variable.device: p.variable.shape for p in store.variables[name + slot].slices
            }
            assert held == {f"/device:CPU:{number}": shape for number in range(4)}
    handles = [op for op in graph.get_operations() if op.type == "VarHandleOp"]
    sizes = [math.prod(dim.size for dim in op.get_attr("shape").dim) for op in handles]
    assert sum(size for size in sizes if size > 1) == 3 * count_parameters(config)


def test_dimensions_that_meet_inside_an_operation_cannot_share_an_axis():
    with tf.Graph().as_default():
        program = Program(cpu_mesh({"x": 2}, {"batch": "x", "vocab": "x"}))
        rows = [("batch", 2), ("sequence", 3)]
        ops.training_loss(
            program.take(tf.zeros([2, 3, 4]), [*rows, ("embd", 4)]),
            program.take(tf.zeros([6, 4]), [("vocab", 6), ("embd", 4)]),
            program.take(tf.zeros([2, 3], tf.int32), rows),
            program.take(tf.ones([])),
            ops.CrossEntropy(ops.Head(6, None), 0.0),
        )
        with pytest.raises(InputError, match='"batch" and "vocab" over "x"'):
            program.lower()


def test_the_graph_grows_no_faster_than_the_layers():
    def size(n_layer):
        config = small_config(n_layer=n_layer, attention_types=None, **on_mesh("x:2 heads:x"))
        return len(training_graph(config)[0].get_operations())

    one, two, four = size(1), size(2), size(4)
    assert four - two == 2 * (two - one)


def test_using_gptmesh_leaves_eager_mode_on():
    training_graph(small_config())
    assert tf.executing_eagerly()
