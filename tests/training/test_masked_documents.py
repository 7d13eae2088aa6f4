"""`mask_documents` with a chat model, whose turns end in its end-of-text token."""

import contextlib
import json

import numpy as np
import pytest

import gptmesh
from gptmesh.data import open_corpus, prepare
from tests.chat_data import conversations, save_chat_model, turn, write_rows
from tests.helpers import language_model, logged, small_config

pytestmark = pytest.mark.usefixtures("uncompiled")


def test_it_never_cuts_a_conversation(tmp_path, cli):
    base, data = save_chat_model(tmp_path / "base"), tmp_path / "chats.jsonl"
    write_rows(data, conversations(4))
    results = []
    for masked in (False, True):
        run = tmp_path / str(masked)
        keys = {"init_from": base, "n_ctx": 128, "train_steps": 1, "mask_documents": masked}
        keys["precision"] = "float32"  # Losses are compared more closely than int16 rounds.
        gptmesh.train("chat", data, eval_data=data, model_path=run, **keys)
        losses = [line["loss"] for split in ("train", "eval") for line in logged(run, split)]
        scores = cli("eval", run, "--data", data, "--json", f"--set=mask_documents={masked}")[1]
        losses.append(json.loads(scores)["loss"])
        assert not gptmesh.load_config(run).mask_documents
        with contextlib.closing(gptmesh.load(run, mask_documents=masked)) as model:
            answer = model.chat([turn("user", "a cat")], max_tokens=8, temperature=0)
        results.append((pytest.approx(losses, abs=1e-5), answer.tokens))
    assert (results[0][0].expected, results[0][1]) == results[1]


def test_text_that_is_mixed_with_conversations_is_still_cut(tmp_path):
    base = save_chat_model(tmp_path / "base")
    for name, rows in (("text", [{"text": "a cat sat"}] * 40), ("chats", conversations(4))):
        prepare(write_rows(tmp_path / f"{name}.jsonl", rows), tmp_path / name, base)
    keys = {"n_vocab": 259, "eos_id": 258, "mask_documents": True, "dataset_mixing": "rotation"}
    config = small_config(**keys, datasets=[str(tmp_path / "text"), str(tmp_path / "chats")])
    batch = open_corpus(config, None).train_batch(0)
    assert (batch.tokens[:, 1:] == 258).any(1).all()
    with contextlib.closing(language_model(config)) as model:
        packed, plain = (
            model.estimator.evaluate(lambda x=features: [(x, batch.labels)])["loss"]
            for features in (batch.features, {"tokens": batch.tokens})
        )
        unmarked = batch.features | {"positions": np.maximum(batch.positions, ~batch.positions)}
        uncut = model.estimator.evaluate(lambda: [(unmarked, batch.labels)])["loss"]
    assert packed == pytest.approx(plain, abs=1e-6) and abs(uncut - plain) > 1e-3
