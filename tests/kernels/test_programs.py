"""Runs of native calls are joined into few nodes, and that changes no result."""

import collections
import ctypes

import numpy as np
import pytest

from gptmesh.kernels import joining, library
from gptmesh.kernels.operation import like
from gptmesh.kernels.program import Call, encode
from gptmesh.mesh.xla import wait_for
from gptmesh.runtime import tf
from gptmesh.sampling.options import SamplingOptions
from tests.helpers import ancestors, language_model, sampled, small_config, training_graph
from tests.kernels.harness import load

NAME = library.available()[0]
WITH_STATE = {"attention_types": [[["deltanet", "conv"], 1]], "conv_bias": True}
CPUS = ["/device:CPU:0", "/device:CPU:1"]


def session():
    settings = tf.compat.v1.ConfigProto(device_count={"CPU": 2})
    settings.graph_options.rewrite_options.disable_meta_optimizer = True
    settings.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    return tf.compat.v1.Session(config=settings)


def nodes_for(end):
    """How many nodes of each type run. The kernels' type is called "native"."""
    operation = getattr(end, "op", end)
    needed = ancestors(operation) | {operation}
    return collections.Counter("native" if "Gptmesh" in x.type else x.type for x in needed)


def add(kernels, x, y):
    return kernels.run("add", {"x": x, "addend": y}, [like(x)], row_axes=1)[0]


def rolled(x):
    return tf.concat(tf.split(x, [4, 2])[::-1], 0)


@pytest.mark.parametrize("seed", range(12))
def test_a_random_graph_gives_what_numpy_does(seed):
    """Values are read many times, by kernels and by TensorFlow, so any wrong reuse shows."""
    random, kernels = np.random.default_rng(seed), load(NAME)
    both_ways = [
        *[(lambda x, y: add(kernels, x, y), np.add)] * 5,
        (lambda x, y: x + y, np.add),
        (lambda x, _: x * -1.0, lambda x, _: -x),
        (lambda x, _: tf.reshape(tf.reshape(x, [-1]), x.shape), lambda x, _: x),
        (lambda x, _: rolled(x), lambda x, _: np.roll(x, 2, 0)),
        (lambda x, y: wait_for(x, [y]), lambda x, _: x),
        (lambda x, y: tf.math.floormod(x - y, 7.0), lambda x, y: (x - y) % 7),
    ]
    start = random.integers(-3, 4, (2, 6, 5)).astype(np.float32)
    expected, wanted = list(start), [*random.choice(range(2, 62), 5, replace=False), -1]

    def build():
        values = [tf.negative(-x) for x in start]  # Unlike a constant, it may be overwritten.
        for _ in range(60):
            ours, theirs = both_ways[random.integers(len(both_ways))]
            first, second = -1 - random.integers(min(5, len(values)), size=2)
            with tf.device(CPUS[seed % 2 and random.random() < 0.2]):
                values.append(ours(values[first], values[second]))
            expected.append(theirs(expected[first], expected[second]))
        return [values[index] for index in wanted]

    with tf.Graph().as_default() as graph, session() as running:
        results = joining.in_programs(kernels, CPUS[0], build)
        assert any(x.name.startswith(joining.NODE_NAME) for x in graph.get_operations())
        for _ in range(2):
            np.testing.assert_array_equal(running.run(results), [expected[i] for i in wanted])


@pytest.mark.parametrize("reader", ["a kernel", "TensorFlow"])
def test_a_variable_is_updated_once_and_keeps_its_old_value_for_a_later_reader(reader):
    kernels = load(NAME)
    with tf.Graph().as_default(), session() as running:
        weight = tf.compat.v1.Variable([5.0, 7.0], use_resource=True)

        def build():
            old = weight.value()
            inputs = {"direction": add(kernels, old, old), "weight": weight}
            inputs |= {"numbers": tf.ones(2), "apply": tf.constant(True)}
            [done] = kernels.run("descend", inputs, [(tf.bool, [])], scale=1, decay=0)
            late = wait_for(old, [done])
            return add(kernels, late, tf.ones(2)) if reader == "a kernel" else tf.abs(late) + 1

        result = joining.in_programs(kernels, CPUS[0], build)
        [program] = [x for x in ancestors(result.op) | {result.op} if "Gptmesh" in x.type]
        assert "ReadVariableOp" in {x.type for x in ancestors(program)}
        with pytest.raises(Exception, match="not fetchable"):
            running.run("descend:0")
        running.run(weight.initializer)
        assert running.run(result).tolist() == [6, 8]
        assert running.run(weight).tolist() == [-5, -7]


def test_a_collective_need_not_wait_for_later_calls():
    kernels = load(NAME)

    def build():
        early = add(kernels, add(kernels, tf.ones(3), tf.ones(3)), tf.ones(3))
        keys = {"group_size": 2, "group_key": 1, "instance_key": 1, "ordering_token": []}
        sent = tf.raw_ops.CollectiveReduceV2(input=early, **keys, merge_op="Add", final_op="Id")
        return sent, add(kernels, add(kernels, early, early), early)

    with tf.Graph().as_default():
        sent, late = joining.in_programs(kernels, CPUS[0], build)
        assert (nodes_for(sent)["native"], nodes_for(late)["native"]) == (1, 2)


def test_a_program_lets_go_of_large_inputs_as_it_goes():
    kernels, shape = load(NAME), [2**10, 2**12]

    def build():
        kept = [add(kernels, tf.ones(shape), tf.ones(shape)) for _ in range(9)]
        kept[-1] = tf.sin(kept[-1])  # As a loss in TensorFlow cuts a step in two.
        total = kept.pop()
        while kept:
            total = add(kernels, total, kept.pop())
        return total

    with tf.Graph().as_default():
        assert nodes_for(joining.in_programs(kernels, CPUS[0], build))["native"] == 1 + 4


@pytest.mark.parametrize(
    "keys",
    [
        {"res_dropout": 0.1, "attn_dropout": 0.1},
        {"opt_name": "muon", "rotary_emb": True, "mlp_glu": True, "recompute_grad": True},
        {"lora_rank": 2, "weight_dtype": "int4", "precision": "int16"},
        WITH_STATE | {"lora_rank": 2},
    ],
)
def test_a_step_on_one_device_is_one_native_node(keys):
    *_, train_op = training_graph(small_config(**keys))
    assert nodes_for(train_op)["native"] == 1


@pytest.mark.parametrize("keys", [{"rotary_emb": True, "mlp_glu": True}, WITH_STATE])
def test_a_decoded_token_on_one_device_is_one_native_node(keys):
    model = language_model(small_config(**keys))
    sampled(model, [[1, 2, 3]], SamplingOptions(max_tokens=2))
    # Decoding is built last, and ends by storing its state.
    *_, end = (x for x in model.estimator.runner.graph.get_operations() if x.type == "Stage")
    assert any(x.name.startswith("program") for x in ancestors(end))
    assert nodes_for(end)["native"] == 1
    # No state is copied on its way in, to forget a slot's last sample.
    [program] = (x for x in ancestors(end) if x.type.startswith("Gptmesh"))
    assert not [x for x in program.inputs if x.op.type == "SelectV2" and x.shape.rank > 2]


def test_only_a_whole_program_is_read():
    kernels = library.open_library(NAME)
    kernels.gptmesh_read_program.restype = ctypes.c_void_p

    def is_read(text, numbers):
        array = (ctypes.c_int64 * len(numbers))(*numbers)
        program = kernels.gptmesh_read_program(text, array, ctypes.c_int64(len(numbers)))
        kernels.gptmesh_free_program(ctypes.c_void_p(program))
        return program is not None

    def program(reads=1, outputs=(2,)):
        return encode(
            [1], [Call("add", {"x": x}, {"row_axes": 1}, [1]) for x in (0, reads)], outputs
        )

    text, numbers = program()
    assert is_read(text, numbers)
    faults = [program(reads=2), program(reads=-1), (text + b" more", numbers)]
    faults += [program(outputs=x) for x in ([0], [3], [2, 2])]
    faults += [(text, numbers[:end]) for end in range(len(numbers) - 1)]
    faults += [(text.rsplit(b" ", count)[0], numbers) for count in range(1, 8)]
    faults += [(text, [*numbers[:at], -1, *numbers[at + 1 :]]) for at in (0, 3, 4, 5)]
    assert not any(is_read(*fault) for fault in faults)
