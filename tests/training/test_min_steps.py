"""`min_train_steps`, and the runs that began before the `chat` config had it."""

import json
import logging
from pathlib import Path

import pytest

import gptmesh
from gptmesh.config import loading
from tests.chat_data import conversations, save_chat_model, write_rows
from tests.helpers import StopAt, logged

pytestmark = pytest.mark.usefixtures("uncompiled")

CHAT = json.loads(Path(loading.shipped_configs()["chat"]).read_text())


@pytest.fixture
def train(tmp_path, monkeypatch, caplog):
    """Trains a `chat` config that is shipped with these keys. Its epochs come to three steps."""
    caplog.set_level(logging.INFO, "gptmesh")
    monkeypatch.chdir(tmp_path)
    (shipped := tmp_path / "shipped").mkdir()
    monkeypatch.setattr(loading, "_SHIPPED_FOLDERS", (shipped,))
    base = save_chat_model(tmp_path / "base")
    data = write_rows(tmp_path / "chats.jsonl", conversations(1))
    own = {"n_ctx": 128, "eval_fraction": 0, "log_every": 1, "mesh_shape": "all:1"}

    def run(floor, config="chat", **keys):
        for path in (shipped / "chat.json", tmp_path / "own.json"):
            path.write_text(json.dumps(CHAT | own | {"min_train_steps": floor}))
        caplog.clear()
        return gptmesh.train(config, data, init_from=base, model_path="run", **keys)

    return run


def test_little_data_is_gone_through_until_the_floor(train, caplog):
    assert train(6, hooks=[StopAt(4)]).step == 4
    assert 'end at step 3, so "min_train_steps" makes it 6 steps: about 6 epochs' in caplog.text
    assert train(6).steps_taken == 2
    assert logged(Path("run"), "train")[-1]["lr"] < CHAT["lr"] / 2  # The decay follows the floor.
    assert train(6, "run").steps_taken == 0


def test_epochs_that_pass_the_floor_are_left_alone(train, caplog):
    assert train(2).step == 3
    assert "min_train_steps" not in caplog.text


def test_a_run_gains_a_floor_from_its_user_but_not_from_a_shipped_config(train, caplog):
    train(0, hooks=[StopAt(2)])
    assert train(5).step == 3
    assert "min_train_steps" not in caplog.text
    assert train(5).steps_taken == train(5, "run").steps_taken == 0
    assert train(5, "own.json").step == 5
