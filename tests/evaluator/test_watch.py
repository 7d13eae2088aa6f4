import shutil
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import gptmesh
from gptmesh.config import write_run_config
from gptmesh.evaluator import watch as watching
from gptmesh.evaluator.watch import watch
from gptmesh.runs.checkpoints import Checkpoints
from gptmesh.runs.lock import locked
from tests.helpers import logged, small_config, write_run_inputs

pytestmark = pytest.mark.usefixtures("uncompiled")


def test_the_evaluator_survives_pruning_and_a_restart_on_its_own_mesh(tmp_path):
    run = tmp_path / "run"
    gptmesh.train(*write_run_inputs(tmp_path, steps_per_checkpoint=2))
    shutil.rmtree(run / "best")
    first = watch(str(run), ["mesh_shape=x:2", "layout=vocab:x"], initial=True)
    assert [next(first)["step"], next(first)["step"]] == [0, 2]
    Checkpoints(str(run)).remove(4)
    assert next(first)["step"] == 6
    first.close()
    assert [metrics["step"] for metrics in watch(str(run), [], initial=True)] == [8]
    found = {line["step"]: line["loss"] for line in logged(run, "eval", "evaluator/metrics.jsonl")}
    expected = {line["step"]: line["loss"] for line in logged(run, "eval") if line["step"] != 4}
    assert found.pop(0) == pytest.approx(5.55, abs=0.1)  # About log 257.
    assert found == pytest.approx(expected, abs=1e-5)
    assert Checkpoints(str(run), "best").steps() == [min(expected, key=expected.get)]


def test_the_evaluator_gives_up_on_a_run_only_once_it_has_no_trainer(tmp_path, monkeypatch):
    monkeypatch.setattr(watching, "RESTART_SECONDS", 0.05)
    monkeypatch.setattr(watching, "POLL_SECONDS", 0.01)
    write_run_config(str(tmp_path), small_config())
    with ThreadPoolExecutor(1) as pool:
        with locked(str(tmp_path)):
            waiting = pool.submit(list, watch(str(tmp_path), [], initial=False))
            assert wait([waiting], timeout=0.5).not_done
        with pytest.raises(gptmesh.RunError, match="has had no trainer"):
            waiting.result(60)
