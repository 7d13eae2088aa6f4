"""What is lowered for GPUs. Where a test runs it, logical CPU devices stand in for them."""

import numpy as np
import pytest

import gptmesh
from benchmarks.graph_size import training_graph
from gptmesh.cluster.job import ONE_PROCESS
from gptmesh.estimator.decoding import SessionDevice
from gptmesh.mesh import session
from gptmesh.mesh.placement import PlacementMesh
from gptmesh.mesh.variables import VariableStore
from gptmesh.mesh.xla import without_xla
from gptmesh.model.weights import weight_specs
from gptmesh.plan.estimate import Planner
from gptmesh.plan.hardware import gpu
from gptmesh.runtime import tf
from tests.helpers import (
    EXPERTS,
    ancestors,
    assert_all_close,
    counting_batch,
    gradients,
    language_model,
    on_mesh,
    random_weights,
    small_config,
)
from tests.sizes import sized

GIB = 2**30
# These move no data, or only numbers on the host.
NO_LAUNCH = {"Const", "Identity", "NoOp", "Placeholder", "ReadVariableOp", "Reshape", "Shape"}
NO_LAUNCH |= {"EnsureShape", "ExpandDims", "Squeeze", "VarHandleOp", "Bitcast"}


def with_gpus(monkeypatch, memory=80 * GIB):
    monkeypatch.setattr(session, "count_gpus", lambda: 1)
    monkeypatch.setattr(session, "gpu_memory", lambda: memory)


def with_stand_ins(monkeypatch):
    monkeypatch.setattr(PlacementMesh, "on_gpus", True)
    monkeypatch.setattr(session, "gpu_memory", lambda: 80 * GIB)


def loop_body(graph):
    [loop] = [op for op in graph.get_operations() if op.type in ("While", "StatelessWhile")]
    return graph._get_function(loop.get_attr("body").name).graph.get_operations()


def shapes_of_matrices(config):
    return {spec.shape for spec in weight_specs(config).values() if len(spec.shape) > 1}


def narrowed_weights(operations, config):
    casts = [op for op in operations if op.type == "Cast" and op.outputs[0].dtype == tf.bfloat16]
    known = [op.outputs[0].shape for op in casts if op.outputs[0].shape.is_fully_defined()]
    return [shape for shape in known if tuple(shape) in shapes_of_matrices(config)]


def gpt2_on_8_gpus(**keys):
    """Each has four microbatches of 2,048 tokens."""
    batch = {"train_batch_size": 64, "tokens_per_mb_per_replica": 2048, "precision": "bfloat16"}
    shape = {"n_layer": 2, "n_embd": 768, "n_head": 12, "n_ctx": 1024, "n_vocab": 50257}
    return small_config(**shape | batch | keys, **on_mesh("x:8 batch:x"), attention_types=None)


def test_with_a_process_for_each_of_8_gpus_the_loop_sends_and_casts_no_weight(monkeypatch):
    with_gpus(monkeypatch)
    config = gpt2_on_8_gpus()
    body = loop_body(training_graph(config, 8, index=5))
    assert {op.device for op in body} - {""} == {"/device:GPU:0"}
    assert not [op for op in body if op.type.startswith("Collective")]
    assert narrowed_weights(body, config) == []


def all_operations(graph):
    inside = (function.graph.get_operations() for function in graph._functions.values())
    return [*graph.get_operations(), *(op for operations in inside for op in operations)]


def sent_by(op):
    """The bytes that one device sends, around a ring."""
    n = int(tf.get_static_value(op.inputs[1]))
    size = op.inputs[0].shape.num_elements() * op.inputs[0].dtype.size
    rounds = {"CollectiveReduceV2": 2, "CollectiveReduceScatterV2": 1, "CollectiveGatherV2": n}
    return rounds[op.type] * size * (n - 1) / n


@pytest.mark.parametrize(
    ("mesh", "keys"),
    [
        ("x:2,y:2 batch:x,heads:y,intermediate_expanded:y,vocab:y", {"split_slots": True}),
        ("x:4 batch:x", {}),
        ("x:4 batch:x", {"split_weights": True}),
        ("x:2,y:2 sequence:x,embd:y", {"precision": "float16"}),
    ],
)
def test_nccl_gets_no_all_to_all_and_the_plan_counts_what_it_does_get(mesh, keys, monkeypatch):
    with_gpus(monkeypatch)
    narrow = {"precision": "bfloat16", "reduce_dtype": "bfloat16", "n_ctx": 64, "n_embd": 64}
    config = small_config(**narrow | keys | on_mesh(mesh), n_layer=1, attention_types=None)
    with without_xla():
        graph = training_graph(config, 4)
    collectives = [op for op in all_operations(graph) if op.type.startswith("Collective")]
    assert {op.get_attr("communication_hint") for op in collectives} == {b"nccl"}
    assert not [op for op in collectives if "AllToAll" in op.type]
    sums = [op for op in collectives if "Reduce" in op.type and op.inputs[0].dtype.is_floating]
    assert {op.inputs[0].dtype for op in sums} == {tf.float32}
    planned = Planner(config, gpu()).estimate(config).work.sent
    assert planned == pytest.approx(sum(map(sent_by, collectives)), rel=0.05)


def test_a_gpu_with_no_room_for_a_16_bit_copy_casts_at_each_use(monkeypatch):
    with_gpus(monkeypatch, GIB // 4)
    config = gpt2_on_8_gpus()
    assert narrowed_weights(loop_body(training_graph(config, 8)), config)


def launches(operations):
    """A call to XLA counts as one, though it may launch several kernels."""
    return sum(op.type not in NO_LAUNCH for op in operations)


@pytest.mark.slow
def test_a_steps_launches_are_few_and_follow_the_gpus_memory(monkeypatch):
    with_gpus(monkeypatch, 4 * GIB)
    on_small_gpu = launches(loop_body(training_graph(gpt2_on_8_gpus(), 8)))
    with_gpus(monkeypatch)
    two, three = (training_graph(gpt2_on_8_gpus(n_layer=n), 8) for n in (2, 3))
    microbatch = launches(loop_body(two))
    assert microbatch <= 170 and on_small_gpu > 1.4 * microbatch
    assert launches(loop_body(three)) - microbatch <= 50
    *_, next_step = (op for op in two.get_operations() if op.type == "AssignVariableOp")
    # The last microbatch runs outside the loop.
    assert 4 * microbatch < launches(ancestors(next_step)) + 3 * microbatch <= 950


def weights_sent_in_the_loop(config):
    """Reads the graphs that TensorFlow's runtime gave each device."""
    with tf.Graph().as_default() as graph:
        features, labels = counting_batch(config, 0)
        spec = gptmesh.model_fn(features, labels, "train", {"config": config})
        store = VariableStore.of_default_graph()
        own = [part.variable for x in store.variables.values() for part in x.slices]
        step = tf.compat.v1.train.get_global_step()
        with session.open_session(graph, config, ONE_PROCESS) as running:
            shapes = {name: x.shape for name, x in store.variables.items()}
            store.load(running, shapes, lambda name, _: np.ones(shapes[name], np.float32))
            step.load(0, running)
            metadata = tf.compat.v1.RunMetadata()
            options = tf.compat.v1.RunOptions(output_partition_graphs=True)
            running.run(spec.train_op, options=options, run_metadata=metadata)
    assert len(metadata.partition_graphs) >= 8
    handles, sent = {x.handle.op.name for x in own}, []
    for nodes in ({node.name: node for node in part.node} for part in metadata.partition_graphs):
        for send in (node for node in nodes.values() if node.op == "_Send"):
            node, kinds = send, set()
            while node.op in ("_Send", "Identity", "Enter", "Merge", "Switch", "ReadVariableOp"):
                node = nodes[node.input[0].split(":")[0]]
                kinds.add(node.op)
            sent += [node.name] if node.name in handles and "Enter" in kinds else []
    return sent


@pytest.mark.slow
def test_one_process_with_8_gpus_copies_weights_before_the_loop(
    monkeypatch, uncompiled, tensorflow_kernels
):
    batch = {"train_batch_size": 16, "tokens_per_mb_per_replica": 16}
    config = small_config(n_layer=1, attention_types=None, **batch, **on_mesh("x:8 batch:x"))
    assert weights_sent_in_the_loop(config)  # Where devices share memory, that is no copy.
    with_stand_ins(monkeypatch)
    assert weights_sent_in_the_loop(config) == []


@pytest.mark.parametrize("precision", sized(slow=["bfloat16"], release=["float32"]))
def test_the_gpus_graph_gives_the_processors_gradients(
    precision, monkeypatch, uncompiled, tensorflow_kernels
):
    keys = {"n_ctx": 320, "n_vocab": 4500, "tokens_per_mb_per_replica": 640, "precision": precision}
    config = small_config(**keys, **EXPERTS, **on_mesh("x:2 batch:x"))
    arrays = random_weights(config)
    expected_loss, expected = gradients(config, arrays)
    with_stand_ins(monkeypatch)
    loss, found = gradients(config, arrays)
    assert loss == pytest.approx(expected_loss, abs=1e-4)
    assert_all_close(found, expected, rtol=0, atol=1e-5 if precision == "float32" else 5e-3)


def test_decoding_casts_weights_once_and_gives_the_processors_tokens(
    monkeypatch, uncompiled, tensorflow_kernels
):
    config = small_config(precision="bfloat16", n_vocab=257, eos_id=256)

    def sample():
        model = language_model(config, tokenizer="bytes")
        return model.generate(["The", "A cat"] * 2, max_tokens=20, temperature=0)

    def casts_in_loops():
        with tf.Graph().as_default() as graph:
            features = {"tokens": tf.zeros([1, 4], tf.int32), "lengths": tf.constant([4])}
            gptmesh.model_fn(features, None, "infer", {"config": config})
        loops = [function.graph for function in graph._functions.values()]
        return narrowed_weights([op for loop in loops for op in loop.get_operations()], config)

    def casts_for_a_token():
        return narrowed_weights(ancestors(steps[-1][0].op), config)

    steps, build = [], SessionDevice._decode
    monkeypatch.setattr(SessionDevice, "_decode", lambda *x: steps.append(build(*x)) or steps[-1])
    expected = sample()
    assert casts_in_loops() and casts_for_a_token()
    with_stand_ins(monkeypatch)
    assert sample() == expected
    assert casts_in_loops() == casts_for_a_token() == []
