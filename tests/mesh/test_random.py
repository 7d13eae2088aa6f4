import numpy as np

from gptmesh.mesh.random import dropout_mask, make_key, uniform
from gptmesh.runtime import tf
from tests.helpers import counting_batch, random_weights, small_config, train_steps


def key(*numbers):
    return make_key(*(tf.constant(number, tf.int64) for number in numbers))


def test_draws_are_uniform_and_uncorrelated():
    first, second = (
        uniform(key(0, step), [tf.range(300), tf.range(300)]).numpy() for step in (0, 1)
    )
    counts, _ = np.histogram(first, 30, (0, 1))
    assert ((counts - 3000) ** 2 / 3000).sum() < 60  # Chi-squared, 29 degrees of freedom.
    pairs = [
        (first, second),
        (first, first.T),
        (first[1:], first[:-1]),
        (first[:, 1:], first[:, :-1]),
    ]
    for a, b in pairs:
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.02


def test_seed_and_step_are_not_interchangeable():
    assert len({int(key(*pair)) for pair in [(0, 1), (1, 0), (0, 0), (2**32, 0)]}) == 4


def test_dropout_drops_its_rate_and_keeps_the_mean():
    mask = dropout_mask([key(3), tf.range(100_000)], 0.25).numpy()
    assert abs((mask == 0).mean() - 0.25) < 0.005
    assert abs(mask.mean() - 1) < 0.01


def test_each_kind_of_dropout_acts_and_changes_with_the_step(uncompiled):
    for name in ("embed_dropout", "attn_dropout", "res_dropout"):
        config = small_config(lr=0.0, n_layer=1, attention_types=None, **{name: 0.3})
        run = train_steps(config, 3, random_weights(config), lambda c, _: counting_batch(c, 0))
        assert len(set(run.series("loss"))) == 3
