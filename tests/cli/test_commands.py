import io
import json
import os
import sys

import pytest

from gptmesh.cli import main, terminal
from tests.helpers import logged, run_command, write_run_inputs

pytestmark = pytest.mark.usefixtures("uncompiled")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    config, text = write_run_inputs(folder, mesh_shape=None, train_steps=30, log_every=10)
    environment = {k: v for k, v in os.environ.items() if not k.startswith("TF_")}
    return config, folder / "run", run_command("train", config, "--data", text, env=environment)


def test_train_shows_its_own_lines_and_nothing_of_tensorflows(trained):
    _, run, result = trained
    assert result.returncode == 0, result.stderr
    device, model, start, *progress = result.stderr.splitlines()
    assert device.startswith("Device: CPU")
    assert model.startswith('Model: 7,680 parameters. Mesh: "all:') and str(run) in start
    assert [line for line in progress if not line.startswith("step ")] == []
    assert "step 30/30: loss" in result.stderr and "tokens/s" in result.stderr
    assert "* train" in result.stdout and "Validation: loss" in result.stdout
    assert json.loads((run / "config.json").read_text())["mesh_shape"].startswith("all:")
    assert list((run / "events").iterdir()) and (run / "tokenizer.json").exists()


def test_eval_repeats_the_figures_that_training_logged(trained, cli):
    config, run, _ = trained
    status, output, _ = cli("eval", config, "--json")
    assert status == 0
    assert json.loads(output) | {"split": "eval"} == pytest.approx(
        logged(run, "eval")[-1], abs=1e-5
    )


def test_eval_scores_given_text(trained, tmp_path, cli):
    (tmp_path / "text.jsonl").write_text('{"body": "café"}\n{"body": "left out"}\n', "utf-8")
    arguments = "--data", tmp_path / "text.jsonl", "--text-key", "body", "--limit", 1, "--step", 4
    rows = dict(line.split() for line in cli("eval", trained[1], *arguments)[1].splitlines())
    assert (rows["step"], rows["bytes"]) == ("4", "5")


def test_predict_takes_prompts_from_anywhere_and_prints_them_in_order(
    trained, tmp_path, monkeypatch, cli
):
    (tmp_path / "one.txt").write_bytes(b"\xef\xbb\xbfThe\r\ndog\r\n")
    (tmp_path / "two.jsonl").write_text('{"prompt": "a"}\n\n{"text": ""}')
    files = "--prompt-file", tmp_path / "one.txt", "--prompt-file", tmp_path / "two.jsonl"
    arguments = "predict", trained[1], "--max-tokens", 9, "--set", "predict_batch_size=3"
    lines = [
        json.loads(x) for x in cli(*arguments, "--prompt", "cat", *files, "--json")[1].splitlines()
    ]
    assert [line["prompt"] for line in lines] == ["cat", "The\ndog", "a", ""]
    assert (
        list(lines[0]) == ["prompt", "text", "tokens", "finish_reason"]
        and len(lines[0]["tokens"]) == 9
    )
    texts = [f"{line['prompt']}{line['text']}\n" for line in lines]
    assert cli(*arguments, "--prompt", "cat", *files)[1] == "\n".join(texts)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"cat\n")))
    assert cli(*arguments)[1] == texts[0]
    bare = cli(*arguments, "--prompt", "cat", "--set", "remove_partial_sequences=true")[1]
    assert bare == f"{lines[0]['text']}\n"


def test_control_characters_do_not_reach_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    terminal.write("é\x1b[2J\x9b\n")
    assert capsys.readouterr().out == "é\\x1b[2J\\x9b\n"


@pytest.mark.release
def test_the_shakespeare_recipe_reaches_its_loss(test_data, tmp_path):
    text = test_data / "tinyshakespeare.txt"
    result = run_command(
        "train", "shakespeare_char", "--data", text, "--set", f"model_path={tmp_path}"
    )
    assert result.returncode == 0, result.stderr
    last = logged(tmp_path, "eval")[-1]
    assert last["step"] == 2000 and last["tokens"] >= 111_539 and last["loss"] <= 1.92


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
def test_a_result_that_cannot_be_written_fails_the_command(monkeypatch, capsys):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert main.run_command(lambda: print("a result")) == 1
    assert "No space left" in capsys.readouterr().err
