import pytest

from gptmesh.estimator.mesh_choice import fit_for_training
from gptmesh.mesh import machine
from tests.helpers import small_config

GPT2 = {"n_layer": 12, "n_head": 12, "n_embd": 768, "n_ctx": 1024, "attention_types": None}


@pytest.mark.parametrize(
    ("cores", "gibibytes", "batch", "expected"),
    [
        (8, 64, 32, ("all:8", 4096)),
        (8, 64, 12, ("all:4", 4096)),  # The replicas divide both the cores and the batch.
        (8, 64, 7, ("all:1", 4096)),
        (8, 6, 32, ("all:2", 2418)),  # Each replica has gradients of its own.
        (8, 2, 32, ("all:1", 1024)),
    ],
)
def test_the_mesh_is_chosen_from_cores_memory_and_batch(
    cores, gibibytes, batch, expected, monkeypatch
):
    monkeypatch.setattr(machine, "usable_cores", lambda: cores)
    monkeypatch.setattr(machine, "usable_memory", lambda: gibibytes * 2**30)
    config = fit_for_training(small_config(**GPT2, n_vocab=50257, train_batch_size=batch))
    assert (config.mesh_shape, config.tokens_per_mb_per_replica) == expected


def test_a_precision_that_the_processor_lacks_is_announced(monkeypatch, caplog):
    monkeypatch.setattr(machine, "_read", lambda _: [])
    fit_for_training(small_config(precision="bfloat16"))
    assert "slower than float32" in caplog.text
