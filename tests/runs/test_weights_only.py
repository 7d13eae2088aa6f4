"""What uses only a checkpoint's weights reads them once, and never the optimizer's state."""

import collections
import contextlib
import json
import shutil

import pytest

import gptmesh
from gptmesh.cluster import machine
from gptmesh.cluster.job import ONE_PROCESS
from gptmesh.evaluator.watch import watch
from gptmesh.model.weights import weight_specs
from gptmesh.runs.checkpoint import Checkpoint
from gptmesh.runs.checkpoints import Checkpoints
from gptmesh.runs.sources import open_model
from tests.helpers import assert_same_bits, counting_batch, stored_arrays, write_run_inputs

pytestmark = pytest.mark.usefixtures("uncompiled")


@pytest.fixture(scope="module")
def trained(tmp_path_factory, uncompiled):
    folder = tmp_path_factory.mktemp("trained")
    gptmesh.train(*write_run_inputs(folder, eval_steps=0))
    return folder / "run"


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


@pytest.fixture
def reads(monkeypatch):
    """How often each offset of a checkpoint's arrays is read from the disk."""
    counts, read_piece = collections.Counter(), Checkpoint._read_piece

    def counting(self, piece):
        counts[piece["offset"]] += 1
        return read_piece(self, piece)

    monkeypatch.setattr(Checkpoint, "_read_piece", counting)
    return counts


def offsets(run, names):
    arrays = json.loads((run / "checkpoints/step-8/manifest.json").read_text())["arrays"]
    return [piece["offset"] for name in names for piece in arrays[name]]


def damage(run, name):
    path = run / "checkpoints/step-8/arrays-0.bin"
    content = bytearray(path.read_bytes())
    content[offsets(run, [name])[0]] ^= 1
    path.write_bytes(content)


def test_each_use_reads_each_weight_once_and_no_slot(run, reads, cli, tmp_path):
    once = dict.fromkeys(offsets(run, weight_specs(gptmesh.load_config(str(run)))), 1)
    config, text = write_run_inputs(tmp_path / "tuned", init_from=str(run), eval_steps=0)
    for command in (
        ("eval", run, "--set", "mesh_shape=x:2", "--set", "layout=heads:x,vocab:x"),
        ("predict", run, "--step", 8, "--prompt", "a", "--max-tokens", 1),
        ("export", run, "--format", "hf", "--output", tmp_path / "hf"),
        ("train", config, "--data", text, "--set", "train_steps=1"),
    ):
        reads.clear()
        status, _, errors = cli(*command)
        assert (status, reads) == (0, once), errors


def test_weights_are_not_held_once_read_or_where_memory_is_short(run, reads, monkeypatch):
    [place] = offsets(run, ["wte"])
    weights = open_model(str(run), job=ONE_PROCESS).snapshot.weights
    assert (weights.read("wte") == weights.read("wte")).all() and reads[place] == 2
    reads.clear()
    monkeypatch.setattr(machine, "usable_memory", lambda: 0)
    open_model(str(run), job=ONE_PROCESS).snapshot.weights.read("wte")
    assert reads[place] == 2


def test_a_damaged_slot_matters_only_to_resuming(run, caplog):
    damage(run, "wte/adam_v")
    assert open_model(str(run), job=ONE_PROCESS).snapshot.step == 8
    assert [metrics["step"] for metrics in watch(str(run), [], initial=False)] == [4, 8]
    assert "corrupt" not in caplog.text
    assert Checkpoints(str(run)).to_resume_from(ONE_PROCESS).step == 4


def test_a_damaged_weight_is_never_used(run, caplog):
    damage(run, "ln_f/g")
    assert open_model(str(run), job=ONE_PROCESS).snapshot.step == 4
    assert "corrupt. Using step 4 instead" in caplog.text
    with pytest.raises(gptmesh.InputError, match="corrupt"):
        gptmesh.load(run, step=8)


def test_training_after_an_evaluation_does_not_mix_two_checkpoints(run, tmp_path):
    def one_more_step(folder, evaluate_first):
        config = gptmesh.load_config(str(folder))
        batches = [counting_batch(config, 0)]
        with contextlib.closing(gptmesh.Estimator(gptmesh.model_fn, {"config": config})) as model:
            if evaluate_first:
                model.evaluate(lambda: batches)
            model.train(lambda: batches)
        return stored_arrays(folder)

    damage(run, "wte/adam_v")
    twin = shutil.copytree(run, tmp_path / "twin")
    assert_same_bits(one_more_step(run, True), one_more_step(twin, False))
