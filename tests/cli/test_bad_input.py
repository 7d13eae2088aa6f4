"""Bad input gets one clear line and exit status 2, and leaves nothing behind."""

import json
import re
import subprocess
import sys

import pytest

from gptmesh.runtime import tf
from tests.helpers import write_run_inputs


def assert_refused(result, *words):
    status, output, errors = result
    assert (status, output) == (2, "")
    assert errors.splitlines()[-1].startswith("error: ") and "Traceback" not in errors
    assert [word for word in words if word not in errors.splitlines()[-1]] == []


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"n_layers": 2}, ["model.json", "n_layers", '"n_layer"']),
        ({"mesh_shape": "x:2", "layout": "head:x"}, ['"head"', '"heads"']),
        ({"n_head": 12, "n_embd": 24, "mesh_shape": "x:8", "layout": "heads:x"}, ["12", "8"]),
        ({"mesh_shape": "x:2", "layout": "batch:x,vocab:x"}, ['"batch"', '"vocab"']),
        ({"mesh_shape": "x:256,y:256"}, ["65536 devices", "--set mesh_shape=null"]),
        ({"n_ctx": 2048}, ["2,048", "tokens"]),
        ({"early_stopping_patience": 1, "eval_steps": 0}, ["early_stopping_patience"]),
        ({"best_metric": "other/loss"}, ["other/loss", "perplexity"]),
        ({"eval_tasks": ["lambada"], "lambada_path": "none.jsonl"}, ["none.jsonl"]),
    ],
)
def test_a_bad_config_is_refused_before_training(changes, words, tmp_path, cli):
    config, text = write_run_inputs(tmp_path, **changes)
    result = cli("train", config, "--data", text)
    assert_refused(result, *words)
    assert result[2].count("\n") == 1 and not (tmp_path / "run/config.json").exists()


@pytest.mark.usefixtures("uncompiled")
def test_the_settings_that_a_too_large_mesh_is_refused_with_make_it_run(tmp_path, cli):
    keys = {"mesh_shape": "x:256", "layout": "vocab:x", "eval_steps": 0}
    config, text = write_run_inputs(tmp_path, **keys, train_steps=1)
    advice = re.findall(r"--set \S+", cli("train", config, "--data", text)[2])
    assert advice and cli("train", config, "--data", text, *" ".join(advice).split())[0] == 0


def test_a_bad_config_is_refused_before_tensorflow_loads(tmp_path):
    config, text = write_run_inputs(tmp_path, n_ctx=2048)
    script = "import sys, gptmesh.cli.main as m; print(m.main(), 'tensorflow' in sys.modules)"
    arguments = [sys.executable, "-c", script, "train", config, "--data", text]
    assert subprocess.run(arguments, capture_output=True, text=True).stdout == "2 False\n"


def dataset(tmp_path):
    path = tmp_path / "set.json"
    path.write_text(json.dumps({"path": str(tmp_path / "*.tfrecords"), "n_vocab": 50, "eos_id": 0}))
    return write_run_inputs(tmp_path, datasets=[str(path)])[0]


def test_a_pattern_that_matches_nothing_is_named(tmp_path, cli):
    assert_refused(cli("train", dataset(tmp_path)), "*.tfrecords", "matches no file")


def test_an_id_outside_the_vocabulary_is_named_with_its_file(tmp_path, cli):
    example = tf.train.Example()
    example.features.feature["text"].int64_list.value.extend([1] * 16 + [50])
    with tf.io.TFRecordWriter(str(tmp_path / "a.tfrecords")) as writer:
        for _ in range(4):
            writer.write(example.SerializeToString())
    assert_refused(cli("train", dataset(tmp_path)), "a.tfrecords", "50")


@pytest.mark.parametrize("name", ["config.json", "samples.jsonl", "checkpoints/step-1/model.pt"])
def test_a_folder_that_holds_something_else_is_not_trained_into(name, tmp_path, cli):
    config, text = write_run_inputs(tmp_path, model_path=str(tmp_path))
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("{}")
    assert_refused(cli("train", config, "--data", text, "--new"), name.split("/")[0], "model_path")
    assert (tmp_path / name).read_text() == "{}"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["eval", "shakespeare_char"], ["holds no run"]),
        (["eval", "shakespear_char"], ["shakespeare_char"]),
        (["eval", "quickstart", "--initial"], ["--watch"]),
        (["predict", "quickstart", "--prompt", "a", "--top-p", "2"], ["top_p"]),
        (["predict", "quickstart", "--prompt-file", "none.txt"], ["none.txt"]),
        (["export", "quickstart", "--format", "hf", "--output", "."], ["already holds"]),
        (["import", "quickstart", "--output", "."], ["already holds"]),
        (["train", "quickstart"], ["--data"]),
    ],
)
def test_a_command_that_cannot_work_says_why(arguments, words, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    assert_refused(cli(*arguments), *words)


def test_escape_codes_in_an_outputs_name_stay_text(short_run, tmp_path, cli):
    text, name = short_run.parent / "text.txt", str(tmp_path / "\x1b[2J{}")
    for number, command in enumerate(
        [
            ("prepare", text, "--tokenizer=bytes"),
            ("tokenizer", text, "--vocab-size=260"),
            ("import", short_run),
            ("export", short_run, "--format=hf"),
            ("report", short_run),
        ]
    ):
        status, *shown = cli(*command, "--output", name.format(number))
        assert status == 0 and "\x1b" not in "".join(shown) and "\\x1b[2J" in shown[0]
