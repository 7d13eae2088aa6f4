"""No lost work."""

import logging
import shutil

import numpy as np
import pytest

import gptmesh
from gptmesh import storage
from gptmesh.data import prepare_once
from gptmesh.runs.checkpoints import Checkpoints
from gptmesh.runs.folder import claimed
from tests.helpers import (
    DROPOUT,
    StopAt,
    assert_all_close,
    assert_same_bits,
    contents,
    logged,
    on_mesh,
    stored_arrays,
    write_run_inputs,
)

# Ten or so rows of text in batches of four: eight steps cross the end of an epoch.
SETTINGS = DROPOUT | on_mesh("x:2 batch:x") | {"n_ctx": 64, "epsilon": 1e-6, "eval_steps": 0}


def losses(folder):
    return [(line["step"], line["loss"]) for line in logged(folder, "train")]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """An unbroken run, and one stopped half-way."""
    root = tmp_path_factory.mktemp("runs")
    for name, hooks in (("unbroken", []), ("half", [StopAt(4)])):
        gptmesh.train(*write_run_inputs(root / name, **SETTINGS), hooks=hooks)
    return root / "unbroken/run", root / "half/run"


def test_a_moved_run_resumes_bit_for_bit_past_a_damaged_checkpoint(runs, tmp_path, caplog):
    run = shutil.copytree(runs[0], tmp_path / "moved")
    arrays = run / "checkpoints/step-8/arrays-0.bin"
    arrays.write_bytes(arrays.read_bytes()[:-1])
    log = run / "metrics.jsonl"
    log.write_text("garbled\n" + log.read_text() + '{"step": 9, "spl')
    assert gptmesh.train(run).steps_taken == 4
    assert "cut short. Using step 4 instead" in caplog.text
    assert caplog.text.count("is damaged, and is left out") == caplog.text.count("line 1:") == 1
    assert_same_bits(stored_arrays(run), stored_arrays(runs[0]))
    assert losses(run) == losses(runs[0])


def test_stopping_and_resuming_gives_the_same_bits(runs, tmp_path):
    run = shutil.copytree(runs[1], tmp_path / "run")
    assert Checkpoints(str(run)).steps() == [4]
    gptmesh.train(run)
    assert_same_bits(stored_arrays(run), stored_arrays(runs[0]))
    assert losses(run) == losses(runs[0])


def test_a_checkpoint_continues_on_other_meshes_and_the_changes_are_listed(runs, tmp_path, caplog):
    caplog.set_level(logging.INFO, "gptmesh")
    run = shutil.copytree(runs[1], tmp_path / "run")
    gptmesh.train(run, hooks=[StopAt(6)], **on_mesh("x:2 heads:x,vocab:x,intermediate_expanded:x"))
    assert 'Changed: layout from "batch:x" to "heads:x' in caplog.text
    gptmesh.train(run, **on_mesh("x:2 embd:x"))
    np.testing.assert_allclose(losses(run), losses(runs[0]), atol=1e-4)
    assert_all_close(stored_arrays(run), stored_arrays(runs[0]), atol=1e-4)


def test_with_every_checkpoint_damaged_nothing_is_written(runs, tmp_path, cli):
    run = shutil.copytree(runs[0], tmp_path / "run")
    (run / "checkpoints/step-8/manifest.json").write_text("{")
    arrays = run / "checkpoints/step-4/arrays-0.bin"
    arrays.write_bytes(b"\1\2" + arrays.read_bytes()[2:])
    before = contents(run)
    status, _, errors = cli("train", run)
    assert status == 2 and "No checkpoint" in errors and errors.count("\n") == 1
    assert contents(run) == before


def test_a_checkpoint_of_another_shape_is_refused(runs, cli):
    before = contents(runs[1])
    for command in ("train", "eval"):
        status, _, errors = cli(command, runs[1], "--set", "n_embd=32")
        assert status == 2 and '"n_embd" is 32' in errors and "with 16" in errors
    assert contents(runs[1]) == before


def test_a_finished_run_says_so_and_succeeds(runs, cli):
    status, _, errors = cli("train", runs[0])
    assert status == 0 and "already at step 8" in errors


def test_new_moves_the_old_run_aside(runs, tmp_path):
    run = shutil.copytree(runs[1], tmp_path / "run")
    config, text = write_run_inputs(tmp_path, train_steps=1, eval_steps=0)
    gptmesh.train(config, text, new=True)
    assert Checkpoints(str(run)).steps() == [1]
    assert_same_bits(stored_arrays(tmp_path / "run.old-1"), stored_arrays(runs[1]))


def test_a_kill_after_new_has_moved_the_run_loses_nothing(runs, tmp_path, monkeypatch, cli):
    run, killed, copy = shutil.copytree(runs[1], tmp_path / "a/run"), tmp_path / "b", storage.copy

    def copy_until_killed(source, target):
        copy(source, target)
        shutil.copytree(run.parent, killed)  # What a kill at this moment leaves.
        raise KeyboardInterrupt

    monkeypatch.setattr(storage, "copy", copy_until_killed)
    with pytest.raises(KeyboardInterrupt), claimed(str(run), new=True, keep_text=True):
        pass
    assert_same_bits(stored_arrays(killed / "run.old-1"), stored_arrays(runs[1]))
    status, _, errors = cli("train", killed / "run", "--new")
    assert status == 2 and str(killed / "run.old-1") in errors
    assert cli("train", killed / "run.old-1")[0] == 0
    assert_same_bits(stored_arrays(killed / "run.old-1"), stored_arrays(runs[0]))
    _, text = write_run_inputs(tmp_path)
    assert prepare_once(text, killed / "run/prepared-text", "bytes").train.n_tokens
    assert (killed / "run/prepared-text/train-00000.tfrecords").exists()


def test_fine_tuning_at_rate_zero_keeps_the_weights_and_counts_from_zero(runs, tmp_path):
    before, source = contents(runs[0]), stored_arrays(runs[0])
    _, text = write_run_inputs(tmp_path)
    settings = {"lr": 0, "precision": "bfloat16", "n_ctx": 16, "train_steps": 2, "eval_steps": 0}
    gptmesh.train("finetune", text, init_from=runs[0], model_path=tmp_path / "run", **settings)
    assert Checkpoints(str(tmp_path / "run")).steps() == [2] and contents(runs[0]) == before
    tuned = stored_arrays(tmp_path / "run")
    names = [name for name in source if "adam" not in name and "guard" not in name]
    source["wpe"] = source["wpe"][:16]
    assert_same_bits(*({name: arrays[name] for name in names} for arrays in (tuned, source)))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--new", "--data", "missing.txt"], "missing.txt"),
        (["--set", "init_from=other/model"], "add --new"),
        (["--set", "tokenizer=chars"], "not chars"),
        (["--data", __file__], "start afresh with --new"),
    ],
)
def test_a_refused_command_leaves_the_run_as_it_was(flags, words, runs, cli):
    before = contents(runs[1].parent)
    status, _, errors = cli("train", runs[1], *flags)
    assert status == 2 and words in errors and contents(runs[1].parent) == before


def test_a_run_whose_checkpoints_are_gone_does_not_start_over(runs, tmp_path, cli):
    run = shutil.copytree(runs[1], tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    status, _, errors = cli("train", run)
    assert status == 2 and "checkpoints are gone" in errors


@pytest.mark.usefixtures("uncompiled")
def test_fine_tuning_resumes_after_its_source_is_gone(runs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(runs[0], "base")
    inputs = write_run_inputs(tmp_path, init_from="base", eval_steps=0)
    gptmesh.train(*inputs, train_steps=1)
    shutil.rmtree("base")
    for steps in (2, 3):
        assert gptmesh.train(*inputs, train_steps=steps).steps_taken == 1


@pytest.mark.usefixtures("uncompiled")
def test_running_out_of_memory_saves_no_half_made_step_and_waits_for_nothing(tmp_path, monkeypatch):
    from tensorflow.python.client import pywrap_tf_session

    class Failing(gptmesh.Hook):
        def after_step(self, state):
            if state.step == 5:
                monkeypatch.setattr(pywrap_tf_session, "TF_CloseSession", closed.append)
                raise MemoryError

    closed = []
    with pytest.raises(MemoryError):
        gptmesh.train(*write_run_inputs(tmp_path, eval_steps=0), hooks=[Failing()])
    assert Checkpoints(str(tmp_path / "run")).steps() == [4] and not closed
