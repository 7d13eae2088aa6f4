"""When replicas are compared. Jobs of real processes are in `test_processes.py`."""

import contextlib
import types

import pytest

import gptmesh
from gptmesh.estimator.hooks import replicas
from gptmesh.estimator.run_files.checkpoints import Checkpoints
from tests.helpers import counting_batch, small_config, write_run_inputs

pytestmark = pytest.mark.usefixtures("uncompiled")


@pytest.fixture
def compared(monkeypatch):
    """Has the comparison alone believe in two processes, and lists the steps that it runs at."""
    steps, job = [], types.SimpleNamespace(size=2)
    peers = types.SimpleNamespace(cluster=lambda: job, gather=lambda _, own: [own, own])
    monkeypatch.setattr(replicas, "peers", peers)
    monkeypatch.setattr(
        replicas.TrainState, "replicated_weights", lambda state: steps.append(state.step) or []
    )
    return steps


def test_a_step_with_several_reasons_to_compare_does_so_once(compared, tmp_path):
    periods = {"eval_every": 2, "steps_per_checkpoint": 3, "compare_replicas_every": 6}
    gptmesh.train(*write_run_inputs(tmp_path, **periods))
    assert compared == [2, 3, 4, 6, 8]


def test_the_save_at_the_end_of_the_input_is_guarded(compared, tmp_path):
    config = small_config(model_path=str(tmp_path), n_layer=1, attention_types=None)
    with contextlib.closing(gptmesh.Estimator(gptmesh.model_fn, {"config": config})) as estimator:
        estimator.train(lambda: [counting_batch(config, 0)])
    assert compared == Checkpoints(str(tmp_path)).steps() == [1]
