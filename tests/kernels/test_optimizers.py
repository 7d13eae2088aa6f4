"""Clipping and Muon agree with float64, on every instruction set."""

import numpy as np
import pytest

from gptmesh.optim import muon
from gptmesh.optim.parameter import Step
from gptmesh.runtime import tf
from tests.kernels.harness import BUILDS, assert_close, load, run


def newton_schulz(x, steps):
    x = x.astype(np.float64) / max(np.linalg.norm(x.astype(np.float64)), 1e-7)
    for _ in range(steps):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return x


@pytest.mark.parametrize(("int16", "tolerance"), [(False, 2e-5), (True, 3e-3)])
@pytest.mark.parametrize(
    ("shape", "steps"), [((1, 1), 5), ((7, 13), 0), ((47, 47), 5), ((401, 19), 5), ((200, 401), 2)]
)
def test_matrices_are_orthogonalized_alike_by_one_thread_or_by_several(
    shape, steps, int16, tolerance
):
    matrices = np.random.default_rng(0).standard_normal((4, *shape), np.float32)
    matrices[1] = 0
    shapes, tensors = [shape, shape[::-1], shape], [matrices[:3], matrices[3].T, matrices[3]]

    def graph(name, threads):
        kernels, given = load(name, threads, int16=int16), list(map(tf.constant, tensors))
        return muon._native_orthogonalize(kernels, given, shapes=shapes, steps=steps)

    expected = np.array([newton_schulz(x, steps) for x in matrices])
    for alone, shared in run(lambda: [[graph(name, n) for n in (1, 3)] for name in BUILDS]):
        for x, y, z in zip(alone, shared, (expected[:3], expected[3].T, expected[3]), strict=True):
            assert_close(x, z, tolerance, "Newton-Schulz")
            assert x.tobytes() == y.tobytes()


@pytest.mark.parametrize("apply", [True, False])
def test_momentum_and_descent_change_nothing_in_a_skipped_step(apply):
    gradient, m, weight = np.random.default_rng(0).standard_normal((3, 67, 131), np.float32)

    def graph(kernels):
        step = Step(tf.constant([0.5, 0.1]), tf.constant(apply))
        ahead, mean = muon._native_nesterov(
            kernels, step, *map(tf.constant, (gradient, m)), beta=0.9
        )
        return mean, *muon._native_descend(
            kernels, step, ahead, tf.constant(weight), scale=2, decay=0.3
        )

    share = 0.1 * 0.5 * gradient.astype(np.float64)
    mean = 0.9 * m + share
    moved = weight - 0.1 * (2 * (0.9 * mean + share) + 0.3 * weight)
    for found in run(lambda: [graph(load(name)) for name in BUILDS]):
        assert_close(found, [mean, moved] if apply else [m, weight], 1e-6 * apply, "Muon")


@pytest.mark.parametrize(
    ("squares", "loss", "limit", "expected"),
    [
        ([36, 64], 1, 1, [5, True, 0.1]),
        ([36, 64], 1, 6, [5, True, 0.5]),
        ([36, 64], np.nan, 0, [5, False, 0.5]),
        ([3e38, 3e38], 1, 1, [np.inf, False, 0]),
    ],
)
def test_clipping_unscales_and_notices_what_is_not_finite(squares, loss, limit, expected):
    def graph(kernels):
        inputs = {"squares": squares, "loss": loss, "scale": 2}
        inputs = {name: tf.constant(x, tf.float32) for name, x in inputs.items()}
        results = [(dtype, []) for dtype in (tf.float32, tf.bool, tf.float32)]
        return kernels.run("clip", inputs, results, limit=limit)

    for found in run(lambda: [graph(load(name)) for name in BUILDS]):
        np.testing.assert_allclose(found, expected, 1e-6)
