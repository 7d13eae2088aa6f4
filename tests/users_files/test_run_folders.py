"""Run folders that are copied, linked, renamed, or lie among the user's own files."""

import json
import os
import shutil

import pytest

import gptmesh
from gptmesh.runs.checkpoints import Checkpoints
from tests.helpers import TEXT_RUN, assert_same_bits, contents, stored_arrays, write_run_inputs

pytestmark = pytest.mark.usefixtures("uncompiled")

ONE_STEP = ("--set=train_steps=1", "--set=eval_steps=0")


@pytest.fixture
def project(short_run, tmp_path, monkeypatch):
    """The working folder. It has model.json, text.txt and a finished run, `a`."""
    folder = tmp_path / "project"
    write_run_inputs(folder, model_path="a")
    shutil.copytree(short_run, folder / "a")
    stored, own = folder / "a/config.json", {"model_path": "a", "real_path": str(folder / "a")}
    stored.write_text(json.dumps(json.loads(stored.read_text()) | own))
    monkeypatch.chdir(folder)
    return folder


def train(cli, *arguments):
    return cli("train", "model.json", "--data", "text.txt", *arguments)


def test_a_teacher_in_the_run_folder_is_not_deleted(project, cli):
    shutil.copytree("a", "mine/reference")
    before = contents(project)
    keys = "--set=model_path=mine", "--set=objective=distill", "--set=teacher=mine/reference"
    status, _, errors = train(cli, *keys)
    assert status == 2 and 'mine: holds "reference"' in errors and contents(project) == before


def test_a_run_trains_among_the_users_other_files_and_after_a_refused_start(project, cli):
    before = contents(project)
    assert train(cli, "--set=model_path=.", "--set=train_batch_size=4000")[0] == 2
    assert (project / "prepared-text/dataset.json").exists()
    for name in ("tokenizer.json", "config.json", "metrics.jsonl"):
        (project / name).write_text('{"step": 1}')
        assert f'holds "{name}"' in train(cli, "--set=model_path=.")[2]
        os.remove(name)
    assert train(cli, "--set=model_path=.", *ONE_STEP)[0] == 0
    assert before.items() <= contents(project).items()
    assert [name for name in os.listdir(project) if name.startswith(".")] == []


def test_samples_that_the_user_saved_in_a_run_folder_are_not_taken_for_its_log(project, cli):
    (project / "a/samples.jsonl").write_text('{"prompt": "", "text": "mine"}\n')
    keys = "--set=train_steps=9", "--set=sample_every=1", "--set=sample_tokens=1"
    status, _, errors = cli("train", "a", *keys)
    assert status == 0 and "a/samples.jsonl: cannot be written" in errors
    assert (project / "a/samples.jsonl").read_text() == '{"prompt": "", "text": "mine"}\n'


def test_a_line_that_the_user_added_to_a_log_is_kept(project):
    with open("a/metrics.jsonl", "a") as log:
        log.write("# lower the rate here")
    gptmesh.train("a", train_steps=9, eval_steps=0)
    assert (project / "a/damaged-lines.txt").read_text() == "# lower the rate here\n"


def test_a_tokenizer_does_not_replace_the_settings_beside_it(project, cli):
    (project / "vocab.settings.json").write_text("{}")
    before = contents(project)
    status, _, errors = cli("tokenizer", "text.txt", "--vocab-size=260", "--output=vocab.json")
    assert status == 2 and "vocab.settings.json" in errors and contents(project) == before


def test_a_runs_own_config_means_the_folder_that_it_lies_in(project, cli):
    shutil.copytree("a", "b")
    before = contents(project / "a")
    assert cli("train", "b/config.json", "--set=train_steps=9", "--set=keep_checkpoints=1")[0] == 0
    assert contents(project / "a") == before and Checkpoints("b").steps() == [9]
    assert json.loads(cli("eval", "b/config.json", "--json")[1])["step"] == 9


def test_a_config_that_is_copied_out_of_a_run_makes_no_folder_a_run(project, cli):
    shutil.copy("a/config.json", ".")
    os.mkdir("checkpoints")
    (project / "checkpoints/mine.pt").write_text("mine")
    before = contents(project)
    assert gptmesh.load_config("config.json").model_path == "a"
    assert cli("train", ".")[0] == train(cli, "--set=model_path=.", "--new")[0] == 2
    assert contents(project) == before


def test_a_copy_does_not_prune_the_originals_checkpoints_through_a_link(project, cli):
    shutil.move("a/checkpoints", "disk")
    os.symlink(project / "disk", "a/checkpoints")
    shutil.copytree("a", "early", symlinks=True)
    assert "another run" in cli("train", "early")[2]
    gptmesh.train("a", train_steps=9, keep_checkpoints=1)
    os.rename("a", "moved")
    shutil.copytree("moved", "b", symlinks=True)
    for command in ("train b --set=train_steps=10", "eval b --watch", "train early"):
        status, _, errors = cli(*command.split())
        assert status == 2 and "another run" in errors and Checkpoints("moved").steps() == [9]
    assert cli("train", "moved", "--set=train_steps=10")[0] == 0


def test_a_linked_folder_of_text_is_prepared_again_after_a_refused_start(project, cli):
    for name in ("b", "disk"):
        os.mkdir(name)
    os.symlink(project / "disk", "b/prepared-text")
    assert train(cli, "--set=model_path=b", "--set=train_batch_size=4000")[0] == 2
    assert train(cli, "--set=model_path=b", "--set=eval_fraction=0.5", *ONE_STEP)[0] == 0
    assert os.path.islink("b/prepared-text") and "dataset.json" in os.listdir("disk")


def test_a_fine_tune_with_a_linked_best_starts_again_after_a_kill(project, cli):
    os.makedirs("b")
    os.mkdir("disk")
    os.symlink(project / "disk", "b/best")
    keys = "--set=model_path=b", "--set=init_from=a", "--set=train_steps=1"
    assert train(cli, *keys)[0] == 0 and os.listdir("disk")
    shutil.rmtree("b/checkpoints")
    os.remove("b/latest.json")
    assert "would be replaced" in train(cli, *keys, "--set=init_from=b/best")[2]
    assert train(cli, *keys)[0] == 0


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_new_moves_a_link_inside_the_run_and_not_what_it_leads_to(project, cli, scheme):
    shutil.move("a/checkpoints", "disk")
    os.symlink(project / "disk", "a/checkpoints")
    before = contents(project / "disk")
    assert train(cli, f"--set=model_path={scheme}{project}/a", "--new", *ONE_STEP)[0] == 0
    assert contents(project / "disk") == before and os.path.islink("a.old-1/checkpoints")


@pytest.mark.parametrize("name", ["link", "link/", "link/.", "file://{}/link"])
def test_new_on_a_linked_folder_moves_the_run_and_keeps_the_link(project, cli, name):
    os.symlink("a", "link")
    before, flags = contents(project), [f"--set=model_path={name.format(project)}", "--new"]
    assert train(cli, *flags, "--set=train_batch_size=4000")[0] == 2
    assert contents(project) == before
    assert train(cli, *flags, *ONE_STEP)[0] == 0 and os.readlink("link") == "a"
    assert (Checkpoints("a.old-1").steps(), Checkpoints("a").steps()) == ([4, 8], [1])


@pytest.mark.parametrize(
    ("where", "arguments", "message"),
    [
        ("a", "train . --new", "cannot move the working folder"),
        ("a/best", "train .. --new", "cannot move the working folder"),
        (".", "train model.json --set init_from=a --new", 'Drop --new, and set "model_path"'),
        (".", "train model.json --set init_from=a/best --new", "Drop --new"),
        (".", "train model.json --data a/tokenizer.json --new", "Drop --new"),
        (".", "train model.json --set init_from=a", 'that model, choose another "model_path"'),
    ],
)
def test_what_new_cannot_do_is_refused_with_a_way_out(project, cli, where, arguments, message):
    before = contents(project)
    os.chdir(where)
    status, _, errors = cli(*arguments.split())
    assert status == 2 and message in errors and contents(project) == before


@pytest.mark.parametrize(("data", "model_path"), [(".", "runs/x"), (".", "."), ("**/*.*l", "x")])
def test_no_runs_files_count_as_data(project, cli, data, model_path):
    os.remove("model.json")
    (project / "text.txt").rename("text.html" if "*" in data else "text.txt")
    config = project.parent / "model.json"
    config.write_text(json.dumps(TEXT_RUN | {"model_path": model_path, "eval_steps": 0}))
    for steps in (1, 2):
        status, _, errors = cli("train", config, "--data", data, f"--set=train_steps={steps}")
        assert status == 0 and "warning" not in errors, errors


def test_a_renamed_project_goes_on_with_its_relative_names(project, cli, monkeypatch):
    keys = [f"--set={x}" for x in ("model_path=b", "init_from=a", "teacher=a", "objective=distill")]
    assert train(cli, *keys, *ONE_STEP)[0] == 0
    monkeypatch.chdir(project.rename(project.with_name("renamed")))
    assert train(cli, *keys, "--set=train_steps=2", "--set=eval_steps=0")[0] == 0
    shutil.rmtree("b/checkpoints/step-2")  # As if it had been killed before that save.
    shutil.rmtree("b/reference")
    assert cli("train", "b")[0] == 0
    shutil.copytree("a", "other")
    status, _, errors = train(cli, *keys, "--set=init_from=other")
    assert status == 2 and "To go on with this run, give b in place of the config" in errors


def test_a_tilde_is_the_home_folder_where_no_shell_has_expanded_it(project, cli, monkeypatch):
    monkeypatch.setenv("HOME", str(home := project.with_name("home")))
    before = contents(project)
    assert train(cli, "--set=model_path=~/x", *ONE_STEP)[0] == 0
    assert cli("export", "~/x", "--format=hf", "--output=~/hf")[0] == 0
    gptmesh.import_model("~/hf", "~/y")
    assert sorted(os.listdir(home)) == ["hf", "x", "y"] and contents(project) == before


@pytest.mark.parametrize(
    ("name", "step"), [("a/best", 8), ("a/best/step-8/", 8), ("a/checkpoints/step-4", 4)]
)
def test_a_checkpoints_folder_is_a_model(project, cli, name, step):
    assert json.loads(cli("eval", name, "--json", "--limit=1")[1])["step"] == step
    keys = "--set=model_path=b", f"--set=init_from={name}", "--set=lr=0"
    assert cli("plan", "model.json", *keys)[0] == train(cli, *keys, *ONE_STEP)[0] == 0
    gptmesh.import_model(name, "c")
    assert_same_bits(stored_arrays("c"), {x: stored_arrays("b")[x] for x in stored_arrays("c")})
    assert "Drop --step" in cli("eval", name, "--step=5")[2]
    assert 'as "init_from"' in cli("train", name)[2]
