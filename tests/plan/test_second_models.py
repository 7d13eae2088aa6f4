"""A plan counts a teacher, DPO's reference and a frozen base as training holds them."""

import json

import pytest
import torch

import gptmesh
from gptmesh.mesh.variables import VariableStore
from tests.chat_data import preferences, save_chat_model, write_rows
from tests.interop.tiny_models import their_model

pytestmark = pytest.mark.usefixtures("uncompiled", "native_kernels")

QWEN3_4B = {"model_type": "qwen3", "hidden_size": 2560, "intermediate_size": 9728, "head_dim": 128}
QWEN3_4B |= {"num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8}
QWEN3_4B |= {"vocab_size": 151936, "max_position_embeddings": 40960, "tie_word_embeddings": True}


def plan(cli, *arguments, **keys):
    status, output, errors = cli(
        "plan", *arguments, *(f"--set={k}={keys[k]}" for k in keys), "--json"
    )
    assert status == 0, errors
    return json.loads(output)


@pytest.mark.parametrize(("dtype", "fits"), [("bfloat16", True), ("float16", False)])
def test_adapters_on_qwen3_4b_fit_in_16_gib_if_its_weights_are_bfloat16(dtype, fits, tmp_path, cli):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_4B | {"torch_dtype": dtype}))
    planned = plan(cli, "chat", "--memory=16GiB", init_from=tmp_path, recompute_grad="true")
    assert round(planned["parameters"] / 1e9) == 4 and planned["config"]["fits"] == fits


@pytest.mark.parametrize("objective", ["dpo", "distill", "lm"])
def test_the_planned_weights_are_the_bytes_that_training_holds(objective, tmp_path, cli):
    for name, settings in (("base", {}), ("teacher", {"hidden_size": 64})):
        save_chat_model(tmp_path / name, **settings)
        shape = {"vocab_size": 259, "max_position_embeddings": 64, "eos_token_id": 258}
        their_model("llama", **shape | settings).to(torch.bfloat16).save_pretrained(tmp_path / name)
    keys = {"init_from": tmp_path / "base", "objective": objective, "n_ctx": 64, "train_steps": 1}
    keys |= {"lora_rank": 0, "lora_alpha": "null"} if objective == "dpo" else {}
    keys |= {"teacher": tmp_path / "teacher"} if objective == "distill" else {}
    keys |= {"train_embeddings": "true"} if objective == "lm" else {"lora_token_ids": [1, 2]}
    keys |= {"mesh_shape": "all:1", "eval_steps": 0}
    held = []

    class Count(gptmesh.Hook):
        def before_training(self, state):
            with state.session.graph.as_default():
                stores = (
                    VariableStore.of_default_graph(),
                    VariableStore.of_default_graph("reference"),
                )
            weights = [x for store in stores for x in store.variables.items() if "adam" not in x[0]]
            parts = [part.variable for _, x in weights for part in x.slices]
            held.append(sum(value.nbytes for value in state.session.run(parts)))

    before = plan(cli, "chat", **keys)["config"]["weight_bytes"]
    keys["lora_alpha"], run = None, tmp_path / "run"
    rows = preferences(4) if objective == "dpo" else [{"text": "a cat " * 50}] * 2
    data = write_rows(tmp_path / "rows.jsonl", rows)
    gptmesh.train("chat", data, hooks=[Count()], model_path=run, **keys)
    assert before == plan(cli, run)["config"]["weight_bytes"] == pytest.approx(held[0], rel=0.002)


def test_a_teacher_takes_time_and_rules_out_layouts_that_do_not_divide_it(tmp_path, cli):
    student = save_chat_model(tmp_path / "student", num_key_value_heads=4)
    teacher = save_chat_model(tmp_path / "teacher", num_key_value_heads=1, num_hidden_layers=3)
    flags, keys = ("chat", "--devices=4", "--hardware=gpu"), {"init_from": student, "n_ctx": 64}
    alone, taught = (
        plan(cli, *flags, **keys, **own)
        for own in ({}, {"objective": "distill", "teacher": teacher})
    )
    assert any("heads" in x["layout"] for x in alone["best"])
    assert not any("heads" in x["layout"] for x in taught["best"])
    seconds = [
        plan(cli, "chat", **keys, **own)["config"]["compute_seconds"]
        for own in ({}, {"objective": "distill", "teacher": teacher})
    ]
    assert seconds[1] > 1.3 * seconds[0]
