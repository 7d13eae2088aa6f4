"""A setting that is not used, or that changes a resumed run's course, is never silent."""

import re
import shutil

import pytest

import gptmesh
from gptmesh.cluster.job import ONE_PROCESS
from gptmesh.config import read_config_values
from gptmesh.data import prepare
from gptmesh.training.run_setup import report_changes, set_up
from tests.helpers import TEXT, logged, write_run_inputs

pytestmark = pytest.mark.usefixtures("uncompiled")


def mixture(folder, first=(None, None, 1), second=(None, None, 1)):
    return [[str(folder / "a"), *first], [str(folder / "b"), *second]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, uncompiled):
    """With a finished cosine run on a mixture."""
    folder = tmp_path_factory.mktemp("settings")
    keys = {"datasets": mixture(folder), "lr_decay_end": None, "eval_steps": 0}
    config, text = write_run_inputs(folder, **keys)
    for name, content in (("a", TEXT), ("b", TEXT.upper())):
        text.write_text(content, "utf-8")
        prepare([text], folder / name, "bytes")
    gptmesh.train(config)
    return folder


@pytest.mark.parametrize(
    ("first", "second", "keys", "reorders"),
    [
        ((None, None, 3), (None, None, 1), {}, True),
        ((None, "slices", 1), (None, None, 1), {}, True),
        ((None, None, 1), (None, None, 1), {"seed": 1}, True),
        ((None, None, 1), (None, None, 1), {"train_batch_size": 2}, True),
        ((None, None, 1), (None, None, 1), {"dataset_mixing": "rotation"}, True),
        ((None, None, 1), (None, None, 1), {"input_fn": "sequential_input"}, True),
        ((None, None, 1), (None, None, 1), {"shuffle_input_filenames": False}, False),
        ((None, None, 2), (None, None, 2), {}, False),
    ],
)
def test_resuming_warns_exactly_when_the_batches_change(
    first, second, keys, reorders, folder, caplog
):
    def next_batches():
        run = set_up(ONE_PROCESS, read_config_values(str(folder / "model.json")), [], "text")
        report_changes(run.config, run.resumed_config, run.has_other_data)
        corpus = run.corpus
        return [corpus.train_batch(step).tokens.tolist() for step in (8, 9)]

    write_run_inputs(folder, datasets=mixture(folder))
    before = next_batches()
    write_run_inputs(folder, datasets=mixture(folder, first, second), **keys)
    assert (next_batches() != before) == reorders == ("repeat or be" in caplog.text)


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ({}, 'set "lr_decay_end" to 8.'),
        ({"lr_decay_end": 8}, None),
        ({"lr_decay_end": 8, "lr": 0.1, "lr_final_share": 0.5}, '0.01 and "lr_final_share" to 0.1'),
    ],
)
def test_lengthening_a_run_says_how_its_rate_jumps(keys, advice, folder, tmp_path, caplog):
    run = shutil.copytree(folder / "run", tmp_path / "run")
    gptmesh.train(run, train_steps=16, **keys)
    rates = re.findall(r"jumps from (\S+) to (\S+) at step 9", caplog.text)
    assert rates == ([("0.001", f"{logged(run, 'train')[8]['lr']:.3g}")] if advice else [])
    assert (advice or "") in caplog.text


def test_text_beside_data_sets_says_which_is_used(folder, tmp_path, cli):
    config, text = write_run_inputs(tmp_path, datasets=mixture(folder), eval_steps=0)
    errors = cli("train", config, "--data", text, "--set", "train_steps=1")[2]
    assert 'the text that was given. "datasets" is not used' in errors
    assert 'the text that the run began with. "datasets" is not used' in cli("train", config)[2]


def test_training_names_the_settings_that_it_cannot_use(folder, tmp_path, cli):
    keys = {"mlm_training": True, "sample_every": 1, "eval_every": 1, "train_steps": 1}
    config, _ = write_run_inputs(tmp_path, datasets=mixture(folder), **keys)
    flags = "--text-key=body", "--set=tokenizer=chars", "--set=eval_fraction=0.5"
    status, _, errors = cli("train", config, *flags)
    assert status == 0 and "No samples are taken" in errors and "no validation data" in errors
    unused = re.findall(r'"(\w+)" has no effect', errors)
    assert unused == [
        "tokenizer",
        "eval_fraction",
        "columns",
    ]


def test_a_mesh_that_the_planner_replaces_is_named(folder):
    given = read_config_values(str(folder / "run"), ["mesh_shape=mine:1"])
    assert set_up(ONE_PROCESS, given, [], "layout").notes == []
    [note] = set_up(ONE_PROCESS, given, [], "mesh").notes
    assert note.startswith('"mesh_shape" has no effect')


def test_other_commands_name_the_overrides_that_they_do_not_use(folder, tmp_path, cli, caplog):
    run, flags = folder / "run", ["--set=lr=1", "--set=n_ctx=8"]
    for command, *own in (["plan"], ["export", "--format=hf", "--output", tmp_path / "hf"]):
        status, _, errors = cli(command, run, *own, *flags)
        assert (status, errors) == (0, f'warning: "lr" has no effect on {command}.\n')
    gptmesh.load(run, lr=1, n_ctx=8).close()
    gptmesh.import_model(tmp_path / "hf", tmp_path / "imported", model_path="elsewhere")
    assert re.findall(r'"(\w+)" has no effect', caplog.text)[-2:] == ["lr", "model_path"]
