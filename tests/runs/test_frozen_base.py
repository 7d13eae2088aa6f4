"""A run with adapters stores its frozen weights once."""

import json
import shutil

import pytest

import gptmesh
from gptmesh.cluster.job import ONE_PROCESS
from gptmesh.errors import InputError
from gptmesh.evaluator.watch import watch
from gptmesh.model.weights import weight_specs
from gptmesh.runs.checkpoint import Checkpoint, DamagedCheckpoint, base_path
from gptmesh.runs.sources import open_model
from tests.helpers import assert_all_close, assert_same_bits, stored_arrays, write_run_inputs
from tests.processes import run_in_job

pytestmark = pytest.mark.usefixtures("uncompiled")

KEYS = {"lora_rank": 2, "steps_per_checkpoint": 2, "keep_checkpoints": 2}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, uncompiled):
    folder = tmp_path_factory.mktemp("trained")
    gptmesh.train(*write_run_inputs(folder, **KEYS))
    return folder / "run"


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "copy")


def holders_of_frozen_weights(run):
    specs = weight_specs(gptmesh.load_config(run))
    frozen = {name for name, spec in specs.items() if not spec.trainable}
    return [
        str(path.parent.relative_to(run))
        for path in run.glob("*/*/manifest.json")
        if frozen & set(json.loads(path.read_text())["arrays"])
    ]


def test_neither_checkpoints_nor_the_best_repeat_the_base(run):
    assert holders_of_frozen_weights(run) == ["frozen-base/weights"]
    expected = stored_arrays(run)["wte"]
    shutil.rmtree(run / "checkpoints")
    best = open_model(str(run), job=ONE_PROCESS, step="best").snapshot.weights
    assert_same_bits({"wte": best.read("wte")}, {"wte": expected})


def test_a_copy_resumes_on_another_mesh_without_writing_the_base_again(run):
    before, written_at = stored_arrays(run), Checkpoint(base_path(str(run))).saved_at
    gptmesh.train(run, train_steps=10, mesh_shape="x:2", layout="heads:x,vocab:x")
    assert holders_of_frozen_weights(run) == ["frozen-base/weights"]
    assert Checkpoint(base_path(str(run))).saved_at == written_at
    after = stored_arrays(run)
    assert (after["wte"] == before["wte"]).all()
    assert (after["h0/attn/q/lora_b"] != before["h0/attn/q/lora_b"]).any()


@pytest.mark.parametrize("name", ["arrays-0.bin", "manifest.json"])
@pytest.mark.parametrize("fault", ["changed", "removed"])
def test_damage_to_the_base_is_named(run, name, fault):
    path = run / "frozen-base/weights" / name
    path.write_bytes(path.read_bytes()[::-1]) if fault == "changed" else path.unlink()
    with pytest.raises(InputError, match=f"frozen-base/weights/{name}: is"):
        open_model(str(run), job=ONE_PROCESS)


def test_the_base_of_an_abandoned_attempt_is_replaced_and_never_mixed_up(trained, tmp_path):
    config, text = write_run_inputs(tmp_path, **KEYS, seed=5, train_steps=2)
    run = tmp_path / "run"
    shutil.copytree(trained / "frozen-base", run / "frozen-base")
    shutil.copy(trained / "config.json", run)
    gptmesh.train(config, text)
    assert (stored_arrays(run)["wte"] != stored_arrays(trained)["wte"]).any()
    assert not any("checkpoints" in holder for holder in holders_of_frozen_weights(run))
    stranger = shutil.copytree(trained / "checkpoints/step-8", run / "checkpoints/step-8")
    with pytest.raises(DamagedCheckpoint, match="is not the base of"):
        Checkpoint(str(stranger))


def test_an_evaluator_keeps_the_best_without_a_copy_of_the_base(run):
    shutil.rmtree(run / "best")
    assert list(watch(str(run), [], initial=False))
    assert holders_of_frozen_weights(run) == ["frozen-base/weights"]
    assert open_model(str(run), job=ONE_PROCESS, step="best").snapshot.step


def train_in_two_parts(folder):
    keys = {"mesh_shape": "x:2", "layout": "heads:x,vocab:x"}
    for steps in (4, 8):
        gptmesh.train(f"{folder}/model.json", f"{folder}/text.txt", train_steps=steps, **keys)


@pytest.mark.slow
def test_the_processes_of_a_job_write_one_base_together(tmp_path):
    for name in ("job", "alone"):
        write_run_inputs(tmp_path / name, **KEYS, epsilon=1e-6)
    run_in_job(2, train_in_two_parts, tmp_path / "job")
    train_in_two_parts(tmp_path / "alone")
    runs = [tmp_path / name / "run" for name in ("job", "alone")]
    assert holders_of_frozen_weights(runs[0]) == ["frozen-base/weights"]
    assert_all_close(*map(stored_arrays, runs), rtol=0, atol=1e-4)
