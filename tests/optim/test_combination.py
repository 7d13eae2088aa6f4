"""Weighted and Adasum combinations of the replicas' gradients, against NumPy."""

import contextlib
import functools

import numpy as np
import pytest

from gptmesh.errors import InputError
from gptmesh.mesh.pending import finish_sums, partial_sum
from gptmesh.mesh.session import session_config
from gptmesh.optim.combination import combine
from gptmesh.runtime import tf
from tests.helpers import (
    EXPERTS,
    assert_all_close,
    counting_batch,
    cpu_mesh,
    gradients,
    on_mesh,
    random_weights,
    small_config,
    train_steps,
)

CONFIG = small_config(n_layer=1, attention_types=None, train_batch_size=60)


def adasum(vectors):
    while len(vectors) > 1:
        merged = []
        for a, b in zip(vectors[::2], vectors[1::2], strict=False):
            dot = np.vdot(a, b)
            merged.append(sum(x * (1 - dot / 2 / np.vdot(x, x)) for x in (a, b) if x.any()))
        vectors = merged + vectors[2 * len(merged) :]
    return vectors[0]


def clipped(gradient, limit):
    norm = np.sqrt(sum(np.square(x, dtype=float).sum() for x in gradient.values()))
    return {name: x * min(1, limit / norm) for name, x in gradient.items()}


def combined(vectors, loss_scale=1.0, **keys):
    """Each replica has scored one token, and has one of `vectors` as its gradient."""
    count = len(vectors)
    config = CONFIG.replace(**on_mesh(f"x:{count} batch:x"), **keys)
    with tf.Graph().as_default():
        mesh = cpu_mesh(config.mesh_axes, config.layout_rules)
        parts = [tf.constant(x, tf.float32) * loss_scale / count for x in vectors]
        pending = {"ln_f/g": partial_sum(mesh, parts, [0] if count > 1 else [])}
        scored = [tf.constant([[True, False]])] * count
        result = finish_sums(mesh, combine(config, mesh, pending, scored, float(count), loss_scale))
        with contextlib.closing(tf.compat.v1.Session(config=session_config(config))) as session:
            return session.run(result["ln_f/g"][-1]) / loss_scale


@pytest.mark.parametrize(
    ("vectors", "expected"),
    [
        (np.diag([1.0, 2, 3, 4]), [1, 2, 3, 4]),
        ([[1.0, -2, 3]] * 4, [1, -2, 3]),
        ([[1.0, 2], [0, 0]], [1, 2]),
        ([[0.0, 0], [0, 0]], [0, 0]),
    ],
    ids=["orthogonal", "equal", "one-zero", "all-zero"],
)
def test_adasum_adds_orthogonal_gradients_and_averages_equal_ones(vectors, expected):
    np.testing.assert_allclose(combined(vectors, gradient_combination="adasum"), expected, 1e-6)


@pytest.mark.parametrize("count", [1, 2, 3, 6])
def test_adasum_matches_numpy(count):
    vectors = list(np.random.default_rng(count).normal(0.5, 1, (count, 32)))
    found = combined(vectors, loss_scale=1024.0, gradient_combination="adasum")
    np.testing.assert_allclose(found, adasum(vectors), rtol=0, atol=2e-6)


def test_each_replica_is_clipped_before_it_is_weighed():
    keys = {"gradient_combination": "weighted", "replica_weights": [1, 3], "replica_clipping": 5}
    found = combined([[30.0, 40], [0, 2]], loss_scale=1024.0, **keys)
    np.testing.assert_allclose(found, [3 / 4, (4 + 3 * 2) / 4], 1e-6)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"replica_weights": [1, 2]}, 'without "gradient_combination": "weighted"'),
        ({"replica_clipping": 1}, '"replica_clipping" has no effect'),
        ({"gradient_combination": "weighted", "replica_weights": [0, 0]}, "no number above 0"),
        ({"gradient_combination": "weighted", "replica_weights": [1, 2, 3]}, "has 2 replicas"),
        ({"gradient_combination": "adasum", "offload": True}, '"offload" sums'),
    ],
)
def test_settings_that_cannot_work_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        combined([[1.0], [2.0]], **keys)


MODEL = CONFIG.replace(train_batch_size=8)
WEIGHTS = random_weights(MODEL)


@functools.cache
def gradient_of_rows(first):
    """Of four rows alone, on one device. The two halves score different numbers of tokens."""

    def rows(_, step):
        features, labels = counting_batch(MODEL, step)
        return {"tokens": features["tokens"][first : first + 4]}, labels[first : first + 4]

    return gradients(MODEL.replace(train_batch_size=4), WEIGHTS, rows)[1]


@pytest.mark.slow
@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize(
    ("kind", "layout"),
    [("weighted", "batch:x,sequence:y"), ("adasum", "batch:x,heads:y,vocab:y")],
)
def test_a_split_model_combines_its_replicas_own_gradients(kind, layout):
    a, b = (clipped(gradient_of_rows(first), 0.5) for first in (0, 4))
    keys = {"gradient_combination": kind, "replica_clipping": 0.5, "tokens_per_mb_per_replica": 32}
    if kind == "weighted":
        keys["replica_weights"], expected = [1, 4], {k: 0.2 * a[k] + 0.8 * b[k] for k in a}
    else:
        expected = {k: adasum([a[k], b[k]]) for k in a}
    _, found = gradients(MODEL.replace(**on_mesh(f"x:2,y:2 {layout}"), **keys), WEIGHTS)
    assert_all_close(found, expected, rtol=0, atol=1e-6)


@pytest.mark.slow
@pytest.mark.usefixtures("uncompiled")
def test_experts_split_by_width_keep_each_replicas_gradient_apart():
    config = small_config(**EXPERTS, gradient_combination="adasum", **on_mesh("x:2 batch:x"))
    split = config.replace(**on_mesh("x:2,y:2 batch:x,embd:y"))
    expected, found = (train_steps(one, 3).series("grad_norm") for one in (config, split))
    np.testing.assert_allclose(found, expected, rtol=1e-4)
