"""A run whose copy of its teacher or DPO reference is gone."""

import shutil

import pytest

import gptmesh
from tests.chat_data import conversations, preferences, save_chat_model, write_rows
from tests.helpers import StopAt, assert_same_bits, contents, stored_arrays

pytestmark = pytest.mark.usefixtures("uncompiled")

KEYS = {"n_ctx": 64, "train_steps": 2, "mesh_shape": "all:1", "lora_rank": 0, "lora_alpha": None}


@pytest.mark.parametrize("objective", ["dpo", "distill"])
def test_only_the_very_same_model_stands_in_for_it(objective, tmp_path, cli):
    source, run = save_chat_model(tmp_path / "source"), tmp_path / "run"
    rows = preferences(8) if objective == "dpo" else conversations(8)
    keys = KEYS | {"objective": objective, "init_from": source, "model_path": run, "eval_steps": 0}
    keys |= {"teacher": source} if objective == "distill" else {}
    gptmesh.train("chat", write_rows(tmp_path / "rows.jsonl", rows), hooks=[StopAt(1)], **keys)
    intact = shutil.copytree(run, tmp_path / "intact")
    shutil.rmtree(run / "reference")
    same, before = shutil.copytree(run, tmp_path / "same"), contents(run)
    gptmesh.train(intact)
    gptmesh.train(same)
    assert_same_bits(stored_arrays(same), stored_arrays(intact))
    assert (same / "reference/step-0/manifest.json").exists()

    gptmesh.export_model(intact, tmp_path / "other", "hf")
    shutil.copy(tmp_path / "other/model.safetensors", source)
    for command in ("train", "eval") if objective == "dpo" else ("train",):
        status, _, errors = cli(command, run)
        assert status == 2 and "reference: is missing, and nothing shows that" in errors
    assert contents(run) == before
    shutil.copytree(intact / "checkpoints/step-2", run / "reference/step-0")
    assert "is not the model that this run began with" in cli("train", run)[2]
