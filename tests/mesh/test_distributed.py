"""What one process of a job lowers. Nothing here runs, so it needs no peers."""

import pytest

from benchmarks.graph_size import count_nodes, training_graph
from gptmesh.mesh import buckets
from tests.helpers import ancestors, on_mesh, small_config

pytestmark = pytest.mark.usefixtures("uncompiled")

ONE_LAYER = {"n_layer": 1, "attention_types": [[["global"], 1]]}


def collectives(graph):
    return [op for op in graph.get_operations() if op.type.startswith("Collective")]


def elements(op):
    return op.inputs[0].shape.num_elements()


def test_the_graph_does_not_grow_with_the_mesh():
    def nodes(side):
        mesh = on_mesh(f"x:{side},y:{side} batch:x,embd:y,memory_length:y")
        keys = {"train_batch_size": 32, "tokens_per_mb_per_replica": 16}
        return count_nodes(training_graph(small_config(**ONE_LAYER | mesh | keys), side**2))

    assert nodes(16) <= nodes(2)


def test_gradients_travel_in_a_few_flat_buffers(monkeypatch):
    monkeypatch.setattr(buckets, "LARGEST_BUCKET", 8000)
    graph = training_graph(small_config(**ONE_LAYER, **on_mesh("x:2 batch:x")), 2)
    large = [elements(op) for op in collectives(graph) if elements(op) > 100]
    assert len(collectives(graph)) <= 7 and max(large) <= 8000 and sum(large) > 14000


def products_before(op):
    """TensorFlow's own, and those in programs of kernels."""
    programs = [x.get_attr("text") for x in ancestors(op) if "Gptmesh" in x.type]
    own = sum(x.type == "MatMul" for x in ancestors(op))
    return own + sum(text.split().count(b"matmul") for text in programs)


@pytest.mark.parametrize("keys", [{}, {"split_slots": True}, {"tokens_per_mb_per_replica": 16}])
def test_gradients_leave_while_the_backward_pass_goes_on(monkeypatch, keys):
    monkeypatch.setattr(buckets, "LARGEST_BUCKET", 8000)
    graph = training_graph(small_config(**on_mesh("x:2 batch:x"), **keys), 2)
    waited_for = [products_before(op) for op in collectives(graph) if elements(op) > 100]
    assert len(set(waited_for)) >= 4 and waited_for[0] < 0.7 * waited_for[-1]


@pytest.mark.parametrize("keys", [{}, {"split_slots": True}])
@pytest.mark.parametrize("kernels", ["native_kernels", "tensorflow_kernels"])
def test_microbatches_send_no_more_than_a_whole_batch(keys, kernels, request):
    def sent(**more):
        config = small_config(**ONE_LAYER, **on_mesh("x:2 batch:x"), **keys, **more)
        return [elements(op) for op in collectives(training_graph(config, 2)) if elements(op) > 9]

    request.getfixturevalue(kernels)
    assert sent(tokens_per_mb_per_replica=16) == sent()


def test_fsdp_gathers_a_blocks_weights_while_the_one_before_it_computes():
    three_blocks = {"n_layer": 3, "attention_types": None, "split_weights": True}
    graph = training_graph(small_config(**three_blocks, **on_mesh("x:2 batch:x")), 2)
    gathers = [op for op in collectives(graph) if op.type == "CollectiveGatherV2"]
    by_block = [gathers[2 + 6 * block : 8 + 6 * block] for block in range(3)]  # After two tables.
    assert not products_before(by_block[1][-1])
    assert products_before(by_block[2][0]) == products_before(by_block[2][-1]) == 6


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_16_bit_activations_travel_in_16_bits(precision):
    mesh = on_mesh("x:2 heads:x,intermediate_expanded:x")
    graph = training_graph(small_config(**ONE_LAYER, **mesh, precision=precision), 2)
    assert {op.inputs[0].dtype.size for op in collectives(graph) if elements(op) > 100} == {2}
