"""The same `model_fn` under the original `tf.estimator.Estimator`, and under ours."""

import numpy as np
import pytest

import gptmesh
from gptmesh.runtime import tf
from tests.helpers import (
    DROPOUT,
    assert_same_bits,
    counting_batch,
    on_mesh,
    small_config,
    stored_arrays,
)


def exercise(make_estimator, folder):
    keys = DROPOUT | on_mesh("x:2,y:2 batch:x,heads:y,vocab:y") | {"tokens_per_mb_per_replica": 32}
    config = small_config(**keys, eos_id=None, train_steps=40, model_path=str(folder))

    def batches(steps):
        stacked = tf.nest.map_structure(
            lambda *x: np.stack(x), *(counting_batch(config, n) for n in steps)
        )
        return lambda: tf.data.Dataset.from_tensor_slices(stacked)

    def prompts():
        features = {"tokens": [[3, 4, 5], [20, 21, 0]], "lengths": [3, 2]}
        return tf.data.Dataset.from_tensors(features | {"max_tokens": 4, "temperature": 0.0})

    make_estimator(config).train(batches(range(40)), steps=15)
    estimator = make_estimator(config).train(batches(range(15, 99)))
    metrics = estimator.evaluate(batches([100, 101]))
    samples = [row["tokens"].tolist() for row in estimator.predict(prompts)]
    assert samples == [[6, 7, 8, 9], [22, 23, 24, 25]]
    assert metrics["accuracy"] > 0.95 and metrics["total_tokens"] == 208
    return metrics["token_loss"], stored_arrays(folder)


@pytest.mark.slow
def test_model_fn_trains_evaluates_and_predicts_under_our_estimator(tmp_path):
    exercise(lambda config: gptmesh.Estimator(gptmesh.model_fn, {"config": config}), tmp_path)


@pytest.mark.tensorflow_2_15
def test_model_fn_gives_the_same_under_the_original_estimator(tmp_path):
    def original(config):
        settings = tf.estimator.RunConfig(session_config=gptmesh.session_config(config))
        return tf.estimator.Estimator(
            gptmesh.model_fn, config.model_path, settings, {"config": config}
        )

    loss, arrays = exercise(original, tmp_path / "original")
    expected_loss, expected = exercise(
        lambda config: gptmesh.Estimator(gptmesh.model_fn, {"config": config}), tmp_path / "ours"
    )
    assert loss == pytest.approx(expected_loss, abs=1e-6)
    assert_same_bits(arrays, expected)
