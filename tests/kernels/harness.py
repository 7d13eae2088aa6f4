"""Runs a mesh operation on every build of the kernels and on TensorFlow's, beside float64."""

import os

import ml_dtypes
import numpy as np
import torch

from gptmesh.kernels import library
from gptmesh.kernels.operation import Kernels, register
from gptmesh.mesh.placement import unplaced_mesh
from gptmesh.mesh.program import Program, slices_of
from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.xla import without_xla
from tests.kernels.emulation.driver import COMMAND_VARIABLE, DrivenKernels

BUILDS = ["driven"] if os.environ.get(COMMAND_VARIABLE) else library.available()[:-1]
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
DTYPES = {"float32": np.dtype(np.float32), "bfloat16": BFLOAT16}
# As shares of a result's largest element.
TOLERANCES = {"float32": 2e-5, "bfloat16": 3e-2}


def load(name, threads=3, **more):
    if name == "driven":
        return DrivenKernels(name, threads, **more)
    assert register(name)
    return Kernels(name, threads, **more)


def run(fetches_of, feeds=None):
    with tf.Graph().as_default(), without_xla():
        fetches = fetches_of()
        settings = tf.compat.v1.ConfigProto()
        settings.graph_options.rewrite_options.disable_meta_optimizer = True
        settings.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
        with tf.compat.v1.Session(config=settings) as session:
            return session.run(fetches, feeds)


def sizes(seed, count, most=70):
    """Seeded sizes, among which 1, primes and whole vectors come often."""
    pool = [1, 1, 2, 3, 7, 13, 16, 31, 32, 47, 64, 67, 97, 128, 131, 193, 389, 769, 1031]
    return np.random.default_rng(seed).choice([n for n in pool if n <= most], count).tolist()


class Inputs(dict):
    """Arrays by name, each with its named dimensions."""

    def __init__(self, seed, **dimension_sizes):
        self.random, self._sizes, self.dims = np.random.default_rng(seed), dimension_sizes, {}

    def add(self, name, dims, values=None, dtype="float32", std=1.0):
        """A dimension "heads=n" is called "heads", and has the size of "n"."""
        words = [word.split("=") for word in dims.split()]
        self.dims[name] = [(word[0], self._sizes[word[-1]]) for word in words]
        shape = [size for _, size in self.dims[name]]
        if values is None:
            values = self.random.normal(0, std, shape).astype(DTYPES[dtype])
        self[name] = np.asarray(values).reshape(shape)
        return self


def assert_close(found, expected, tolerance, what, least_scale=0.1):
    expected = np.asarray(expected, np.float64)
    scale = max(np.abs(expected).max(), least_scale)
    assert np.shape(found) == expected.shape, what
    np.testing.assert_allclose(
        np.asarray(found, np.float64), expected, 0, tolerance * scale, equal_nan=False, err_msg=what
    )


def check(operation, reference, inputs, trained=(), dtype="float32", least_scale=0.1):
    """Compares the results, and the gradients of `trained` under a random pull on the first."""
    exact = {
        name: torch.tensor(x.astype(np.int64 if x.dtype.kind == "i" else np.float64))
        for name, x in inputs.items()
    }
    leaves = [exact[name].requires_grad_() for name in trained]
    expected = list(reference(**exact))
    pull = inputs.random.normal(size=expected[0].shape).astype(BFLOAT16).astype(np.float32)
    if trained:
        expected += torch.autograd.grad(expected[0], leaves, torch.tensor(pull).double())

    def lowered(kernels):
        mesh = unplaced_mesh()
        mesh.kernels, program = kernels, Program(mesh)
        taken = {k: program.take(tf.constant(x), inputs.dims[k]) for k, x in inputs.items()}
        results = list(operation(**taken))
        if trained:
            seed = program.take(tf.cast(pull, results[0].dtype), results[0].shape.dims)
            results += mtf.gradients(results[:1], [taken[name] for name in trained], [seed])
        lowering = program.lower()
        return [slices_of(lowering, x)[0] for x in results]

    versions = {"tensorflow": None} | {name: load(name) for name in BUILDS}
    versions |= {f"{name} alone": load(name, threads=1) for name in BUILDS}
    if dtype == "bfloat16":
        versions["with oneDNN"] = load(BUILDS[0], multiplies_bfloat16=True)
    found = run(lambda: {name: lowered(kernels) for name, kernels in versions.items()})
    for name, results in found.items():
        for number, (x, y, z) in enumerate(
            zip(results, expected, found["tensorflow"], strict=True)
        ):
            what, tolerance = f"{name}, result {number}", TOLERANCES[dtype]
            assert_close(x, y.detach().numpy(), tolerance, what, least_scale)
            assert_close(x, z, 2 * tolerance, f"{what}, against TensorFlow", least_scale)
    for name in BUILDS:
        same = [
            x.tobytes() == y.tobytes()
            for x, y in zip(found[name], found[f"{name} alone"], strict=True)
        ]
        assert all(same), f"{name} depends on its threads"
