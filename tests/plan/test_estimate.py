"""The estimates, held against the graph that training really builds."""

import math

import pytest

from gptmesh.mesh.simd import SimdMesh
from gptmesh.mesh.tiling import Tiling
from gptmesh.mesh.variables import VariableStore
from gptmesh.model.weights import weight_specs
from gptmesh.plan.estimate import Planner
from gptmesh.plan.hardware import cpu_cluster, this_machine, tpu
from gptmesh.plan.layer_costs import flops_per_token
from gptmesh.runtime import tf
from gptmesh.steps.binding import bind_weights
from gptmesh.steps.rows import Rows
from gptmesh.steps.train import train_step
from tests.helpers import on_mesh, small_config
from tests.model.test_options import OPTIONS

ONE_LAYER = {"n_layer": 1, "attention_types": None, "n_ctx": 64}
MODEL_SPLIT = "x:2 heads:x,intermediate_expanded:x,vocab:x"
OTHER_SPLIT = "x:2,y:2 sequence:x,embd:y"


class CountingMesh(SimdMesh):
    """One device's graph, and the bytes that it would send around rings."""

    sent = 0

    def allreduce(self, x, mesh_axes, reduction):
        self._send(x, mesh_axes, rounds=2)
        return super().allreduce(x, mesh_axes, reduction)

    def allreduce_many(self, tensors, mesh_axes, gradients=False):
        return [self.allreduce(x, mesh_axes, "SUM") for x in tensors]

    def reduce_scatter(self, x, mesh_axis, split_axis):
        self._send(x, [mesh_axis], rounds=1)
        return super().reduce_scatter(x, mesh_axis, split_axis)

    def allconcat(self, x, mesh_axis, concat_axis):
        x = x.to_laid_out_tensor()  # Finishes a pending sum, which is counted by itself.
        sent, whole = self.sent, super().allconcat(x, mesh_axis, concat_axis)
        self.sent = sent
        self._send(whole, [mesh_axis], rounds=1)
        return whole

    def _send(self, x, mesh_axes, rounds):
        n, x = math.prod(self.shape[axis].size for axis in mesh_axes), x.to_laid_out_tensor()
        self.sent += rounds * x.tensor_list[0].dtype.size * math.prod(x.slice_shape) * (n - 1) / n


def product_flops(product):
    transposed = product.get_attr("transpose_a" if product.type == "MatMul" else "adj_x")
    inner = product.inputs[0].shape[-2 if transposed else -1]
    return 2 * inner * product.outputs[0].shape.num_elements()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("mesh", "keys"),
    [
        ("x:2,y:2 batch:x,embd:y,memory_length:y", {"recompute_grad": True}),
        slow("x:4 batch:x", {"split_slots": True, "opt_name": "adafactor"}),
        slow("x:4 batch:x", {"split_weights": True, "rms_norm": True}),
        slow("x:4 batch:x", {"split_weights": True, "n_vocab": 2048, "no_weight_tie": True}),
        slow("x:4 batch:x", {"split_weights": True, "n_layer": 2, "share_parameters": True}),
        slow(MODEL_SPLIT, {"precision": "bfloat16"}),
        slow("x:2,y:2 sequence:x,embd:y", {"precision": "bfloat16"}),
        slow("x:4 batch:x", {"gradient_combination": "adasum"}),
        slow(MODEL_SPLIT, {"n_kv_head": 2, "mlp_glu": True, "opt_name": "muon"}),
        slow(MODEL_SPLIT, {"macaron": True, "reversible": True}),
        slow("x:2 sequence:x", {"n_layer": 2, "share_parameters": True}),
        slow("x:2 sequence:x", {"attention_types": [[["linear"], 1]], "n_ctx": 128}),
        slow("x:2,y:2 features_per_head:x,embed_sequence:y", {}),
        # The plan does not know that the lowest frozen layer needs no gradient of its input.
        slow("x:2 batch:x", {"lora_rank": 2, "n_layer": 3}),
        slow(
            "x:2,y:2 experts:x,embd:y",
            {"moe_layers": [0], "moe_params": {"moe_num_experts": 4, "moe_hidden_size": 64}},
        ),
        *(
            pytest.param(mesh, {"n_layer": 2} | keys, id=f"{name} {mesh}", marks=mark)
            for name, keys in OPTIONS.items()
            for mesh, mark in ((MODEL_SPLIT, pytest.mark.slow), (OTHER_SPLIT, pytest.mark.release))
        ),
    ],
)
def test_state_traffic_and_arithmetic_are_those_of_the_graph(mesh, keys, uncompiled):
    length = {"n_ctx": 16} if "axial_pos_emb" in keys else {}
    config = small_config(**ONE_LAYER | on_mesh(mesh) | keys | length | {"train_batch_size": 8})
    counting = CountingMesh(config.mesh_axes, config.layout_rules, None, Tiling())
    store = VariableStore()
    with tf.Graph().as_default() as graph:
        tokens = tf.zeros([8 // config.shards("batch"), config.n_ctx], tf.int32)
        train_step(
            bind_weights(config, store, counting),
            store,
            Rows(tokens, tokens),
            tf.zeros([], tf.int64),
        )
    sizes = {name: 4 * math.prod(x.slice_shape) for name, x in store.variables.items()}
    weights = weight_specs(config)
    estimate = Planner(config, tpu()).estimate(config)
    assert estimate.weights == sum(sizes[name] for name in weights)
    assert estimate.slots == sum(n for k, n in sizes.items() if k.rpartition("/")[0] in weights)
    sent = Planner(config, cpu_cluster()).estimate(config).work.sent
    assert sent == pytest.approx(counting.sent, rel=0.05)
    if not config.moe_layers:  # How many tokens an expert gets is not in the graph.
        flops = sum(product_flops(op) for op in graph.get_operations() if "MatMul" in op.type)
        assert estimate.work.flops == pytest.approx(flops, rel=0.05)


def test_devices_that_share_memory_store_a_replica_once():
    config = small_config(**on_mesh("x:4 batch:x"))
    shared, apart = (Planner(config, one).estimate(config) for one in (this_machine(), tpu()))
    assert (4 * shared.weights, 4 * shared.slots) == (apart.weights, apart.slots)
    assert shared.gradients == apart.gradients


@pytest.mark.usefixtures("native_kernels")
def test_a_frozen_base_counts_in_the_type_that_it_is_held_in():
    config = small_config(lora_rank=2, **on_mesh("x:1"))
    wide, narrow, int4 = (
        Planner(own, this_machine()).estimate(own).weights
        for own in (config.replace(weight_dtype=x) for x in ("auto", "bfloat16", "int4"))
    )
    # The table's 37 rows fill panels of 16, and as int8 its 32 columns fill a block of 64.
    assert wide - narrow == pytest.approx(2 * (2 * 12 * 32**2 + 48 * 32), abs=0.5)
    assert wide - int4 == pytest.approx(
        (4 - 18 / 32) * 2 * 12 * 32**2 + 48 * (4 * 32 - 68), abs=0.5
    )


def activations(**keys):
    config = small_config(**{"attention_types": None, "n_embd": 256} | keys)
    return Planner(config, tpu()).estimate(config).activations


def test_each_saving_lowers_what_a_further_layer_costs():
    def per_layer(**keys):
        return (activations(n_layer=12, **keys) - activations(n_layer=6, **keys)) / 6

    stream = 8 * 16 * 256 * 4
    assert per_layer() == 10 * stream
    assert per_layer(tokens_per_mb_per_replica=32) == 10 * stream / 4
    assert per_layer(precision="bfloat16") == 6 * stream  # The stream itself stays float32.
    assert per_layer(recompute_grad=True) == stream
    assert per_layer(reversible=True) == 0


@pytest.mark.parametrize(
    ("keys", "weights_used", "keys_seen"),
    [
        ({}, 12, 8),
        ({"share_parameters": True}, 12, 8),
        ({"n_kv_head": 1}, 10.5, 8),
        ({"mlp_glu": True, "macaron": True}, 28, 8),
        ({"attention_types": [[["none"], 2]]}, 8, 0),
        ({"attention_types": [[["linear"], 2]]}, 12, 8),
        ({"attention_types": [[["local"], 2]], "num_mem_kv": 2}, 12, 3.5 + 2),
        (
            {"moe_layers": [0, 1], "moe_params": {"moe_num_experts": 8, "moe_hidden_size": 32}},
            4 + 2 * 2 + 8 / 32,
            8,
        ),
    ],
)
def test_useful_arithmetic_counts_what_a_token_passes_through(keys, weights_used, keys_seen):
    config = small_config(**{"attention_types": None} | keys)
    layer = 6 * weights_used * 32**2 + 12 * 32 * keys_seen
    assert flops_per_token(config) == 2 * layer + 6 * 37 * 32
