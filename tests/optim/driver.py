"""Feeding chosen gradients to the optimizer, on any mesh."""

import contextlib

import numpy as np

from gptmesh.mesh.gradients import sum_gradients
from gptmesh.mesh.session import session_config
from gptmesh.mesh.shim import mtf
from gptmesh.mesh.variables import VariableStore
from gptmesh.model.weights import weight_specs
from gptmesh.optim.optimizer import Optimizer, starting_values
from gptmesh.optim.slots import scatter_axis
from gptmesh.runtime import tf
from tests.helpers import cpu_mesh, snapshot_of


def optimize(config, arrays, all_gradients, first_step=0):
    """Applies the gradients in turn. Gives all that a checkpoint would hold, and the figures."""
    with tf.Graph().as_default():
        store, mesh = VariableStore(), cpu_mesh(config.mesh_axes or {"x": 1}, config.layout_rules)
        optimizer = Optimizer(config, store, mesh)
        inputs, slices = {}, {}
        for name, x in all_gradients[0].items():
            inputs[name], dims = (
                tf.compat.v1.placeholder(tf.float32, x.shape),
                store.variables[name].dims,
            )
            paddings = [[0, dim.size - size] for dim, size in zip(dims, x.shape, strict=True)]
            whole = tf.pad(inputs[name], paddings) if paddings else inputs[name]
            slices[name] = mesh.make_slices(whole, mtf.Shape(dims))
        axes = {name: scatter_axis(config, weight_specs(config)[name]) for name in slices}
        slices = sum_gradients(mesh, {k: mesh.LaidOutTensor(x) for k, x in slices.items()}, axes)
        step = tf.compat.v1.placeholder(tf.int64, [])
        update = optimizer.apply(slices, tf.ones([]), step)
        with contextlib.closing(tf.compat.v1.Session(config=session_config(config))) as session:
            read = starting_values(config, snapshot_of(arrays).weights, first_step, training=True)
            store.load(session, store.variables, read)
            figures = [
                session.run(update, {step: n} | {inputs[k]: v for k, v in gradients.items()})[1]
                for n, gradients in enumerate(all_gradients, first_step)
            ]
            found = {name: np.zeros(v.shape, np.float32) for name, v in store.variables.items()}
            for name, region, value in store.fetch(session, found):
                found[name][region] = value
            return found, figures


def only(arrays, names):
    return {name: arrays[name] for name in names}
