"""Scaling by a constant, a stored gain or a head's gate is right, and ends no native program."""

import numpy as np
import pytest
import torch

from gptmesh import ops
from gptmesh.kernels import joining
from gptmesh.mesh.placement import unplaced_mesh
from gptmesh.mesh.program import Program, slices_of
from gptmesh.mesh.shim import mtf, tf
from tests.helpers import ancestors
from tests.kernels.harness import BUILDS, Inputs, check, load


@pytest.mark.parametrize(
    ("dims", "dtype"),
    [("", "float32"), ("f", "float32"), ("batch heads f", "float32"), ("heads f", "bfloat16")],
)
def test_a_constant_factor_with_a_residual(dims, dtype):
    inputs = Inputs(0, batch=3, heads=67, f=131)
    inputs.add("x", dims, dtype=dtype).add("residual", dims, dtype=dtype)
    check(
        lambda x, residual: [residual + ops.scale(x, 0.22)],
        lambda x, residual: [residual + 0.22 * x],
        inputs,
        ["x", "residual"],
        dtype,
    )


@pytest.mark.parametrize("trained", [["x"], ["x", "gain"]])
def test_a_stored_gain(trained):
    inputs = Inputs(0, batch=3, sequence=67, f=131).add("x", "batch sequence f").add("gain", "")
    check(
        lambda x, gain: [x + ops.amplify(x, gain, trainable="gain" in trained)],
        lambda x, gain: [x + x * gain],
        inputs,
        trained,
    )


@pytest.mark.parametrize(("width", "dtype"), [(1, "float32"), (67, "float32"), (32, "bfloat16")])
def test_one_gate_for_each_head(width, dtype):
    inputs = Inputs(0, batch=2, sequence=31, heads=3, f=width)
    inputs.add("x", "batch sequence heads f", dtype=dtype)
    inputs.add("gates", "batch sequence heads", dtype=dtype, std=3)
    check(
        lambda x, gates: [ops.gate(x, gates, [], ops.activation("sigmoid"))],
        lambda x, gates: [x * torch.sigmoid(gates)[..., None]],
        inputs,
        ["x", "gates"],
        dtype,
    )


def test_they_all_join_in_one_native_node():
    mesh = unplaced_mesh()
    mesh.kernels, sigmoid = load(BUILDS[0]), ops.activation("sigmoid")

    def build():
        program = Program(mesh)
        x, gates, gain = (
            program.take(tf.ones([3] * len(names)), [(name, 3) for name in names])
            for names in (["heads", "f"], ["heads"], [])
        )
        y = ops.gate(ops.gate(x, x, [], sigmoid), gates, [], sigmoid)
        y = ops.scale(ops.amplify(x + ops.scale(y, 0.5), gain), 3)
        return slices_of(program.lower(), y)[0]

    with tf.Graph().as_default():
        y = joining.in_programs(mesh.kernels, "", build)
    assert y.op.name.startswith(joining.NODE_NAME)
    assert {x.op.type for x in y.op.inputs} <= {"Const", "Identity"}
    assert [op for op in ancestors(y.op) if op.type.startswith("Gptmesh")] in ([], [y.op])


@pytest.mark.parametrize("trainable", [False, True])
def test_only_a_trainable_gain_keeps_its_input(trainable):
    with tf.Graph().as_default():
        program = Program(unplaced_mesh())
        x, dy = (program.take(tf.ones([3]), [("f", 3)]) for _ in range(2))
        gain = program.take(tf.constant(np.float32(2)), [])
        y = ops.amplify(x, gain, trainable)
        mtf.gradients([y], [x], [dy])
        readers = [op for op in x.graph.operations if x in op.inputs]
    assert len(readers) == 1 + trainable
