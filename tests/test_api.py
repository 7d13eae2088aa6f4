"""The Python API: its arguments, its results, and what it shows in a notebook."""

import json
import logging
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import gptmesh
from gptmesh import errors
from gptmesh.training.notebook import showing_messages
from tests.helpers import TEXT, TEXT_RUN, logged, stored_arrays

RUN = Path(__file__).parent / "fixtures/0.1.0/run"
GOOD = {
    "train": {"model": "quickstart", "data": "a", "hooks": [], "new": False, "text_key": "text"},
    "load": {"model": RUN, "step": "latest"},
    "load_config": {"model": RUN, "overrides": []},
    "import_model": {"source": RUN, "output": "out", "config": None, "resume": False},
    "export_model": {"model": RUN, "output": "out", "format": "hf", "step": "latest"},
    "train_tokenizer": {"data": "a", "vocab_size": 300, "output": "out", "text_key": "text"},
    "keras_layer": {"model": RUN, "step": "latest"},
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("function", GOOD)
def test_any_argument_of_a_wrong_type_is_named(function, tmp_path):
    for name in GOOD[function]:
        for wrong in (1.5, b"bytes", [None], object()):
            with pytest.raises(gptmesh.InputError, match=f"^`{name}"):
                getattr(gptmesh, function)(**GOOD[function] | {name: wrong})
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"new": "false"}, "`new` is of type str"),
        ({"hooks": [gptmesh.Hook]}, "`hooks[0]` is a class"),
        ({"model_path": object()}, "`model_path` is of type object"),
        ({"n_layers": 2}, 'arguments: unknown key "n_layers"'),
        ({}, "`data`"),
        ({"mesh_shape": "x:256,y:256"}, "mesh_shape=None layout=None"),
    ],
)
def test_errors_speak_of_arguments_and_not_of_flags(arguments, words):
    with pytest.raises(gptmesh.InputError, match=re.escape(words)) as caught:
        gptmesh.train("quickstart", **arguments)
    assert "--" not in str(caught.value)


def test_advice_is_worded_for_its_caller():
    def advice():
        options = errors.option("new", True), errors.option("step", "best")
        return [*options, errors.setting("layout", None), errors.setting("chat_template", "FILE")]

    with errors.naming_flags("chat_template"):
        assert advice() == ["--new", "--step best", "--set layout=null", "--chat-template FILE"]
    assert advice() == ["new=True", 'step="best"', "layout=None", "chat_template=FILE"]


def test_dir_lists_the_api_and_nothing_else():
    assert set(dir(gptmesh)) == {*gptmesh.__all__, "__version__"} >= {"train", "train_tokenizer"}


def test_a_dict_is_read_as_a_file_of_the_same_keys_is(short_run):
    keys = TEXT_RUN | {"n_layer": np.int64(1), "model_path": short_run}
    from_file = gptmesh.load_config(short_run.parent / "model.json", ["lr=0.5"])
    assert gptmesh.load_config(keys, ["lr=0.5"]) == from_file
    stored = json.loads((short_run / "config.json").read_text())
    assert gptmesh.load_config(stored) == gptmesh.load_config(short_run)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"n_layers": 2}, 'config dict: unknown key "n_layers"'),
        ({"n_embd": 10, "n_head": 3}, 'config dict: "n_'),
        ({"lr": object()}, "`lr` is of type object"),
        ({1: 2}, 'config dict: unknown key "1"'),
    ],
)
def test_a_fault_in_a_dict_is_named(keys, words):
    with pytest.raises(gptmesh.InputError, match=re.escape(words)):
        gptmesh.load_config(keys)


@pytest.fixture
def notebook(monkeypatch, caplog):
    shell = SimpleNamespace(kernel=object())
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setattr(logging.getLogger("gptmesh"), "level", logging.NOTSET)
    caplog.set_level(logging.WARNING)
    caplog.handler.setLevel(logging.NOTSET)
    return shell


@pytest.mark.usefixtures("uncompiled", "notebook")
def test_a_notebook_trains_a_dict_and_shows_progress_messages_and_summary(short_run, capsys):
    Path("text.txt").write_text(TEXT, "utf-8")
    result = gptmesh.train(TEXT_RUN, "text.txt")
    shown, run = capsys.readouterr().out, Path("runs/untitled")
    assert Path(result.model_path) == run
    np.testing.assert_equal(stored_arrays(run), stored_arrays(short_run))
    for words in ("\r0/8 |", "Starting runs/untitled", "step 4, validation", "Validation loss: "):
        assert words in shown
    assert "step 1/8" not in shown
    last = {key: value for key, value in logged(run, "eval")[-1].items() if key != "split"}
    assert result.metrics == last | {"train_loss": logged(run, "train")[-1]["loss"]}
    assert result.metrics["step"] == 8
    assert gptmesh.train(TEXT_RUN, "text.txt").metrics == result.metrics
    assert "Validation loss: " in capsys.readouterr().out


@pytest.mark.usefixtures("uncompiled")
def test_a_script_is_shown_nothing_and_gets_metrics_even_without_a_log(short_run, capsys):
    run = shutil.copytree(short_run, Path("run"))
    (run / "metrics.jsonl").write_text("Someone else's.")
    metrics = gptmesh.train(run, train_steps=9).metrics
    assert capsys.readouterr() == ("", "")
    assert metrics["step"] == 9 and metrics["loss"] > 0 < metrics["train_loss"]


@pytest.mark.parametrize(
    ("set_up", "printed", "handled"),
    [
        (lambda caplog, shell: None, "info\n", ["warning"]),
        (lambda caplog, shell: caplog.set_level(logging.INFO), "", ["info", "warning"]),
        (lambda caplog, shell: caplog.set_level(logging.WARNING, "gptmesh"), "", ["warning"]),
        (lambda caplog, shell: delattr(shell, "kernel"), "", ["warning"]),
    ],
    ids=["no set-up", "own logging", "silenced", "terminal"],
)
def test_a_notebooks_own_logging_is_left_as_it_is(
    notebook, caplog, capsys, set_up, printed, handled
):
    set_up(caplog, notebook)
    logger = logging.getLogger("gptmesh")
    before = logger.level, logger.propagate, list(logger.handlers)
    with showing_messages():
        logger.getChild("part").info("info")
        logger.getChild("part").warning("warning")
    assert (capsys.readouterr().out, caplog.messages) == (printed, handled)
    assert (logger.level, logger.propagate, logger.handlers) == before


def test_train_tokenizer_writes_what_the_command_does_and_overwrites_nothing(cli):
    Path("text.txt").write_text(TEXT, "utf-8")
    tokenizer = gptmesh.train_tokenizer("text.txt", np.int64(270), Path("new/a.json"))
    assert cli("tokenizer", "text.txt", "--vocab-size=270", "--output=b.json")[0] == 0
    assert Path("new/a.json").read_bytes() == Path("b.json").read_bytes()
    assert tokenizer.decode(tokenizer.encode(TEXT)) == TEXT
    Path("c.settings.json").write_text("Mine.")
    for output, words in {"text.txt": "already exists", "c.json": "read as the settings"}.items():
        with pytest.raises(gptmesh.InputError, match=words) as refusal:
            gptmesh.train_tokenizer("text.txt", 270, output)
        assert "--" not in str(refusal.value)
    assert Path("text.txt").read_text("utf-8") == TEXT and not Path("c.json").exists()
