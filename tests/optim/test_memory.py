"""Split slots, split weights and offload: the same run, and few weights at a time in use."""

import contextlib
import graphlib

import numpy as np
import pytest

from gptmesh.mesh import fetching
from gptmesh.mesh.session import session_config
from gptmesh.mesh.xla import without_xla
from gptmesh.model.weights import count_parameters, weight_specs
from gptmesh.runtime import tf
from tests.helpers import (
    language_model,
    on_mesh,
    random_weights,
    small_config,
    train_steps,
    training_graph,
)
from tests.optim.runs import assert_same_run, config_for, on_one_device

HOST = "/device:CPU:1"
SLOW = pytest.mark.slow


@SLOW
@pytest.mark.parametrize(
    ("name", "mesh", "keys"),
    [
        ("adam", "x:2,y:2 batch:x,embd:y", {"split_slots": True}),
        (
            "muon",
            "x:2,y:2 batch:x,embd:y",
            {"split_weights": True, "tokens_per_mb_per_replica": 32},
        ),
        ("adam", "x:1", {"offload": True, "tokens_per_mb_per_replica": 64}),
        ("adafactor", "x:2 batch:x", {"offload": True, "split_slots": True}),
    ],
)
@without_xla()
def test_where_weights_are_kept_changes_neither_the_losses_nor_the_checkpoint(name, mesh, keys):
    assert_same_run(train_steps(config_for(name, **on_mesh(mesh), **keys), 20), on_one_device(name))


@SLOW
@without_xla()
def test_scoring_and_sampling_fetch_weights_too():
    config = small_config(n_layer=1, attention_types=None, n_vocab=257, eos_id=256)
    fetched = config.replace(**on_mesh("x:2 batch:x"), split_weights=True, offload=True)
    results = []
    for each in (config, fetched):
        with contextlib.closing(language_model(each, random_weights(config), "bytes")) as model:
            results.append(model.generate(["ab", "cde"], max_tokens=6, temperature=0))
    assert results[0] == results[1]


@SLOW
@pytest.mark.parametrize(("key", "split_copies"), [("split_slots", 2), ("split_weights", 3)])
@without_xla()
def test_each_replica_holds_its_share(key, split_copies):
    config = small_config(n_layer=1, attention_types=None, **on_mesh("x:4 batch:x"), **{key: True})
    _, store, _ = training_graph(config)
    held = sum(np.prod(variable.slice_shape) for variable in store.variables.values())
    in_matrices = sum(np.prod(spec.shape) for spec in weight_specs(config).values() if spec.decays)
    counters = sum(name.startswith("guard/") for name in store.variables)
    assert held - counters == 3 * count_parameters(config) - split_copies * in_matrices * 3 / 4


def sources(operation):
    return [x.op for x in operation.inputs] + list(operation.control_inputs)


def most_layers_held(config):
    """The most layers whose fetched weights any order of execution could hold at once.

    A weight is held from its release until all that reads it, or a mere view of it, has run.
    """
    graph, _, train_op = training_graph(config)
    order = graphlib.TopologicalSorter({x: sources(x) for x in graph.get_operations()})
    operations, before = list(order.static_order()), {}
    bit = {operation: 1 << number for number, operation in enumerate(operations)}
    for operation in operations:
        before[operation] = 0
        for source in sources(operation):
            before[operation] |= before[source] | bit[source]
    runs = before[train_op]
    views = {"Identity", "Reshape", "Cast", "ConcatV2", "StridedSlice", "ExpandDims", "Transpose"}

    def readers(operation):
        found = 0
        for reader in operation.outputs[0].consumers():
            found |= bit[reader] | (readers(reader) if reader.type in views else 0)
        return found & runs

    def layer(operation):
        while operation.type != "VarHandleOp":
            operation = operation.inputs[0].op
        group = operation.name.split("/")[0]
        return group if group[1:].isdigit() else "embeddings and head"

    fetches = [(op, layer(op), readers(op)) for op in operations if "released" in op.name]
    assert len({name for _, name, _ in fetches}) == config.n_layer + 1
    return max(
        len(
            {
                name
                for op, name, used in fetches
                if used & ~before[now] and not before[op] & bit[now]
            }
        )
        for now, _, _ in fetches
        if bit[now] & runs
    )


DEEP = small_config(n_layer=4, attention_types=None, offload=True)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        pytest.param({"reversible": True}, marks=SLOW),
        pytest.param(
            {"offload": False, "split_weights": True} | on_mesh("x:2 batch:x"), marks=SLOW
        ),
    ],
)
def test_at_most_two_layers_of_weights_are_ever_fetched(changes):
    assert most_layers_held(DEEP.replace(**changes)) <= 2


@SLOW
def test_without_the_waiting_every_layer_would_be_held(monkeypatch):
    monkeypatch.setattr(fetching, "wait_for", lambda x, _, name: tf.identity(x, name))
    assert most_layers_held(DEEP) == 5


@SLOW
@pytest.mark.parametrize("tokens", [None, 64])
@without_xla()
def test_offload_keeps_weights_slots_and_gradients_on_the_host(tokens):
    config = DEEP.replace(n_layer=1, tokens_per_mb_per_replica=tokens)
    graph, store, train_op = training_graph(config)
    with graph.as_default(), tf.compat.v1.Session(config=session_config(config)) as session:
        store.load(session, store.variables, lambda *_: np.float32(0.1))
        tf.compat.v1.train.get_global_step().load(0, session)
        trace = tf.compat.v1.RunMetadata()
        options = tf.compat.v1.RunOptions(output_partition_graphs=True)
        session.run(train_op, options=options, run_metadata=trace)
    sent = {
        node.input[0]
        for part in trace.partition_graphs
        for node in part.node
        if node.op == "_Send" and node.device.endswith(HOST) and "/ctrl/" not in node.input[0]
    }
    fetched = {name for name in sent if name.endswith("/released")}
    assert fetched
    # All else that the host sends is scalars: gradients' norms, counters, and the loop's loss.
    tensors = (x for operation in graph.get_operations() for x in operation.outputs)
    scalars = {x.name.removesuffix(":0") for x in tensors if x.shape == []}
    assert len(sent - fetched - scalars) == (tokens is not None)
    assert {part.variable.device for v in store.variables.values() for part in v.slices} == {HOST}
