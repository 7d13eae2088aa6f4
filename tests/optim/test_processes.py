"""Optimizers and combinations that communicate give the same run across real processes."""

import numpy as np
import pytest

import gptmesh
from gptmesh.mesh.xla import without_xla
from tests.helpers import assert_all_close, logged, on_mesh, stored_arrays, write_run_inputs
from tests.processes import run_in_job

# The axis x lies across the two processes, and y within each.
CASES = {
    "muon": on_mesh("x:2,y:2 heads:x,intermediate_expanded:x,batch:y") | {"opt_name": "muon"},
    "adafactor": on_mesh("x:2,y:2 batch:x,vocab:y")
    | {"opt_name": "adafactor", "offload": True, "split_slots": True},
    "adasum": on_mesh("x:2,y:2 batch:x,heads:y")
    | {"gradient_combination": "adasum", "replica_clipping": 0.5},
}


def train_each(folder, label):
    for name, keys in CASES.items():
        path = f"{folder}/{label}-{name}"
        with without_xla():
            gptmesh.train(f"{folder}/model.json", f"{folder}/text.txt", model_path=path, **keys)


@pytest.mark.slow
def test_two_processes_match_one(tmp_path):
    write_run_inputs(tmp_path, eval_steps=0, epsilon=1e-6, ada_epsilon1=1e-12)
    run_in_job(2, train_each, tmp_path, "two")
    train_each(tmp_path, "one")
    for name in CASES:
        runs = [tmp_path / f"{label}-{name}" for label in ("two", "one")]
        losses = [[line["loss"] for line in logged(run, "train")] for run in runs]
        assert len(losses[0]) == 8
        np.testing.assert_allclose(*losses, rtol=0, atol=1e-4, err_msg=name)
        assert_all_close(*map(stored_arrays, runs), rtol=0, atol=1e-4)
