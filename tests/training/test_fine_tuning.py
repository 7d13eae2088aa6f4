"""Whole runs of the `chat` and `dpo` configs, and of distillation."""

import json
import logging
import math
import shutil

import numpy as np
import pytest
import torch
import transformers

import gptmesh
from gptmesh.data import prepare
from tests.chat_data import CHATML, conversations, preferences, save_chat_model, write_rows
from tests.helpers import (
    TEXT,
    StopAt,
    assert_all_close,
    assert_same_bits,
    logged,
    on_mesh,
    stored_arrays,
    write_run_inputs,
)

pytestmark = pytest.mark.usefixtures("uncompiled")

SHORT = {"n_ctx": 128, "log_every": 1, "lora_rank": 2, "mesh_shape": "all:1"}
SHORT["precision"] = "float32"  # Losses are compared more closely than a narrower one rounds.


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("base"))


def their_scores(folder, rows):
    """The mean loss over the assistant's turns, and their tokens, each conversation alone."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    losses = []
    for messages in (row["messages"] for row in rows):
        ids = torch.tensor(tokenizer.apply_chat_template(messages, return_dict=False))
        with torch.no_grad():
            nll = torch.nn.functional.cross_entropy(
                model(ids[None]).logits[0, :-1], ids[1:], reduction="none"
            )
        for i in (i for i, message in enumerate(messages) if message["role"] == "assistant"):
            options = {"add_generation_prompt": True, "return_dict": False}
            start = len(tokenizer.apply_chat_template(messages[:i], **options))
            losses += nll[start - 1 : start + len(messages[i]["content"].encode())].tolist()
    return np.mean(losses), len(losses)


@pytest.mark.slow
@pytest.mark.parametrize("packing", [True, False])
def test_the_first_loss_and_validation_are_those_of_transformers(
    base, packing, tmp_path, cli, caplog
):
    caplog.set_level(logging.INFO, "gptmesh")
    rows, held_out, run = conversations(6), conversations(5, seed=1), tmp_path / "run"
    keys = {"pack_examples": packing, "train_batch_size": 6, "train_epochs": 1} | SHORT
    data = write_rows(tmp_path / "chats.jsonl", rows)
    eval_data = write_rows(tmp_path / "held.jsonl", held_out)
    result = gptmesh.train(
        "chat", data, eval_data=eval_data, init_from=base, model_path=run, **keys
    )
    assert result.step == 1
    assert logged(run, "train")[0]["loss"] == pytest.approx(their_scores(base, rows)[0], abs=1e-4)
    assert "6 conversations (0 cut, 0 dropped)" in caplog.text
    assert f"assistant\n[[{rows[0]['messages'][-1]['content']}<|im_end|>]]" in caplog.text

    before, after = logged(run, "eval")
    loss, n_tokens = their_scores(base, held_out)
    assert (before["step"], before["tokens"]) == (0, n_tokens)
    assert before["loss"] == pytest.approx(loss, abs=1e-4)
    scores = json.loads(cli("eval", run, "--data", eval_data, "--json")[1])
    for name in ("loss", "tokens", "bits_per_byte"):
        assert scores[name] == pytest.approx(after[name], abs=1e-4)


def test_eval_scores_a_conversation_that_is_longer_than_the_context(base, tmp_path, cli):
    rows = conversations(3)
    data = write_rows(tmp_path / "chats.jsonl", rows)
    scores = json.loads(cli("eval", base, "--data", data, "--json", "--set=n_ctx=16")[1])
    assert scores["tokens"] == their_scores(base, rows)[1]


JOBS = {
    "chat": ("chat", conversations, {"lora_dropout": 0.1}),
    "dpo": ("dpo", preferences, {}),
    "dpo without adapters": ("dpo", preferences, {"lora_rank": 0, "lora_alpha": None}),
    "distillation": ("chat", conversations, {"objective": "distill", "teacher": "teacher"}),
}


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
def test_neither_the_layout_nor_a_stop_changes_a_fine_tune(base, job, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    config, make_rows, keys = JOBS[job]
    data = write_rows(tmp_path / "rows.jsonl", make_rows(8))
    source = shutil.copytree(base, tmp_path / "source")
    teacher = save_chat_model(tmp_path / "teacher", hidden_size=16)
    keys = SHORT | {"init_from": source, "lr": 0.003, "epsilon": 1e-4, "eval_fraction": 0.2} | keys
    keys |= {"train_batch_size": 2, "train_steps": 5}  # More than an epoch.
    whole, split, moved = (tmp_path / name for name in ("whole", "split", "moved"))
    gptmesh.train(config, data, model_path=whole, **keys)
    mesh = on_mesh("x:2,y:2 batch:x,heads:y,vocab:y,intermediate_expanded:y")
    gptmesh.train(config, data, model_path=split, **keys | mesh)
    gptmesh.train(config, data, hooks=[StopAt(2)], model_path="stopped", **keys)
    shutil.move("stopped", moved)
    shutil.rmtree(source)
    shutil.rmtree(teacher)
    gptmesh.train(config, data, model_path=moved, **keys)

    def figures(run):
        lines = [*logged(run, "train"), logged(run, "eval")[0], logged(run, "eval")[-1]]
        names = ("loss", "reward_margin", "reward_accuracy") if config == "dpo" else ("loss",)
        return [[line[name] for name in names] for line in lines]

    assert_same_bits(stored_arrays(moved), stored_arrays(whole))
    assert figures(moved) == figures(whole)
    assert_all_close(stored_arrays(split), stored_arrays(whole), atol=1e-4)
    np.testing.assert_allclose(figures(split), figures(whole), atol=1e-4)
    if config == "dpo":
        first, *_, start, end = figures(whole)
        assert first == start == pytest.approx([math.log(2), 0, 0], abs=1e-6)
        assert end[1] != 0
        own = json.loads(cli("eval", moved, "--json")[1])
        assert own["reward_margin"] == pytest.approx(end[1], abs=1e-4)
        trained_on = json.loads(cli("eval", moved, "--data", data, "--json")[1])
        assert trained_on["pairs"] == 8 and trained_on["reward_margin"] > 0


@pytest.mark.slow
def test_a_run_keeps_the_template_that_it_was_given(base, tmp_path, cli):
    template, run = tmp_path / "own.jinja", tmp_path / "run"
    template.write_text(CHATML.replace("<|im_end|>", "!!<|im_end|>"))
    rows = conversations(4)
    data = write_rows(tmp_path / "chats.jsonl", rows)
    keys = SHORT | {"init_from": base, "model_path": run, "chat_template": template}
    gptmesh.train("chat", data, train_steps=1, eval_fraction=0, **keys)
    template.unlink()
    assert gptmesh.train("chat", data, train_steps=2, eval_fraction=0, **keys).steps_taken == 1
    n_answers = sum(turn["role"] == "assistant" for row in rows for turn in row["messages"])
    scores = json.loads(cli("eval", run, "--data", data, "--json")[1])
    assert scores["tokens"] == their_scores(base, rows)[1] + 2 * n_answers


@pytest.mark.slow
def test_validation_data_can_be_given_on_resuming_and_is_then_kept(tmp_path):
    config, text = write_run_inputs(tmp_path)
    (tmp_path / "held.txt").write_text("Nine more")
    for steps, eval_data in enumerate([(), tmp_path / "held.txt", ()], 1):
        gptmesh.train(config, text, eval_data=eval_data, train_steps=steps)
    first, *later = (line["tokens"] for line in logged(tmp_path / "run", "eval"))
    assert first > 100 and later == [9, 9]


def test_validation_data_is_encoded_with_the_data_sets_tokenizer(tmp_path, uncompiled):
    config, text = write_run_inputs(tmp_path)
    prepare(text, tmp_path / "prepared", "chars")
    (held := tmp_path / "held.txt").write_text("naïve café", "utf-8")
    gptmesh.train(config, eval_data=held, datasets=[str(tmp_path / "prepared")], train_steps=1)
    assert [line["tokens"] for line in logged(tmp_path / "run", "eval")] == [10]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("dpo --data chats.jsonl", 'holds conversations, but "objective": "dpo" needs rows with'),
        ("chat --data pairs.jsonl", 'holds preferences, but those need "objective": "dpo"'),
        ("chat --data chats.jsonl text.txt", "text.txt: is read as text, but chats.jsonl, line 1"),
        ("chat --data chats.jsonl --set train_steps=1 --set train_epochs=1", "Give only one"),
        ("chat --data chats.jsonl --set init_from=null", "has no chat template"),
    ],
)
def test_what_cannot_be_trained_is_refused(base, arguments, message, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "chats.jsonl", conversations(3))
    write_rows(tmp_path / "pairs.jsonl", preferences(3))
    (tmp_path / "text.txt").write_text(TEXT, "utf-8")
    source = [] if "init_from" in arguments else [f"--set=init_from={base}"]
    status, _, errors = cli("train", *arguments.split(), *source)
    assert status == 2 and message in errors
