"""What a run says of itself: whether it trained, how well, its step, and its version."""

import json
import re
import shutil

import gguf
import pytest

import gptmesh
from gptmesh.cluster.job import ONE_PROCESS
from gptmesh.report.history import read_history
from gptmesh.runs.checkpoints import Checkpoints
from gptmesh.runs.sources import open_model
from tests.chat_data import save_chat_model
from tests.helpers import TEXT, contents, logged, write_run_inputs

pytestmark = pytest.mark.usefixtures("uncompiled")


@pytest.mark.parametrize("change", [{"lr": 0.5}, {"seed": 1}, {"res_dropout": 0.1}])
def test_a_finished_run_refuses_what_it_would_not_train_with(short_run, change, cli):
    [(key, value)], before = change.items(), contents(short_run)
    status, _, errors = cli("train", short_run, f"--set={key}={value}")
    assert status == 2 and f'the new "{key}"' in errors and 'Raise "train_steps"' in errors
    assert "Changed" not in errors
    with pytest.raises(gptmesh.InputError, match="add new=True"):
        gptmesh.train(short_run, **change)
    assert contents(short_run) == before


def test_a_finished_run_succeeds_on_another_mesh_and_names_other_idle_keys(short_run, caplog):
    result = gptmesh.train(short_run, mesh_shape="x:2", layout="batch:x", log_every=3)
    assert result.steps_taken == 0
    assert '"log_every" has no effect: the run is over.' in caplog.messages


@pytest.mark.parametrize(
    ("theirs", "ours"), [("learning_rate", "lr"), ("max_steps", "train_steps"), ("r", "lora_rank")]
)
def test_another_trainers_key_points_to_ours(theirs, ours):
    with pytest.raises(gptmesh.InputError, match=f'Did you mean "{ours}"'):
        gptmesh.load_config("quickstart", [f"{theirs}=1"])


def test_a_fine_tune_that_makes_the_model_worse_says_so_and_keeps_step_0(short_run, tmp_path, cli):
    config, text = write_run_inputs(tmp_path, init_from=str(short_run), lr=3, train_steps=4)
    status, summary, _ = cli("train", config, "--data", text, "--set=eval_every=2")
    run, page = tmp_path / "run", tmp_path / "report.html"
    first, *later = (line["loss"] for line in logged(run, "eval"))
    assert status == 0 and len(later) == 2 and min(later) > first
    assert f"Training has made the model worse: its loss was {first:.4f} at step 0." in summary
    best = json.loads(cli("eval", run, "--step=best", "--json")[1])
    assert (best["step"], best["loss"]) == (0, pytest.approx(first, abs=1e-5))
    cli("report", run, "--output", page)
    assert re.findall(r"(?:Best|Kept as best)[^<]*</th><td>[^<]*step (\d+)", page.read_text()) == [
        *("0", "0")
    ]


def test_a_harder_validation_set_is_not_taken_for_a_worse_model(short_run, tmp_path, cli):
    config, text = write_run_inputs(tmp_path, init_from=str(short_run), train_steps=1)
    gptmesh.train(config, text)
    (tmp_path / "hard.txt").write_text("QZXJ#%&@" * 9)
    flags = "--eval-data", tmp_path / "hard.txt", "--set=train_steps=4", "--set=eval_every=1"
    summary = cli("train", config, "--data", text, *flags)[1]
    first, *_, last = (line["loss"] for line in logged(tmp_path / "run", "eval"))
    assert last > first and "Validation: loss" in summary and "worse" not in summary


def test_the_best_of_another_evaluation_is_not_deleted(short_run, tmp_path):
    run = shutil.copytree(short_run, tmp_path / "run")
    gptmesh.train(run, train_steps=10, eval_every=1, best_metric="bits_per_byte")
    assert Checkpoints(str(run), "best").steps() == [8, 10]
    for step in (8, 10):  # As if it had been killed before those saves.
        shutil.rmtree(run / f"checkpoints/step-{step}")
    gptmesh.train(run, train_steps=5, eval_steps=1, eval_batch_size=1)
    assert open_model(str(run), step="best", job=ONE_PROCESS).step == 5
    assert read_history(run).best_step == 5


def test_each_export_names_its_step(tmp_path, cli):
    (tmp_path / "text.txt").write_text(TEXT, "utf-8")
    keys = {"init_from": save_chat_model(tmp_path / "base"), "model_path": tmp_path / "run"}
    keys |= {"lora_rank": 2, "n_ctx": 16, "train_steps": 3, "eval_steps": 0}
    gptmesh.train("finetune", tmp_path / "text.txt", **keys)
    for kind in ("hf", "peft", "gguf", "savedmodel"):
        said = cli("export", tmp_path / "run", "--format", kind, "--output", tmp_path / kind)[1]
        assert said == f"Exported step 3 to {tmp_path / kind}\n"
    assert all(
        "training step 3\n" in (tmp_path / x / "README.md").read_text() for x in ("hf", "peft")
    )
    assert gguf.GGUFReader(tmp_path / "gguf").fields["gptmesh.step"].contents() == 3
    assert json.loads((tmp_path / "savedmodel/gptmesh.json").read_text())["step"] == 3


def test_a_run_records_the_version_that_wrote_it_which_the_changelog_has(short_run, request):
    files = "config.json", "checkpoints/step-8/manifest.json"
    recorded = {json.loads((short_run / name).read_text())["gptmesh_version"] for name in files}
    changelog = (request.config.rootpath / "CHANGELOG.md").read_text("utf-8")
    assert recorded == {gptmesh.__version__} == {re.search(r"^## (\S+)", changelog, re.M)[1]}
