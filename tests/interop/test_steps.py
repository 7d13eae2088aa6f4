"""An export says which step it holds, and which is its run's best."""

import json
import re

import gguf
import huggingface_hub
import pytest

import gptmesh
from tests.chat_data import conversations, save_chat_model, write_rows

pytestmark = [pytest.mark.usefixtures("uncompiled"), pytest.mark.slow]

VARIABLES = {"enable_thinking": False, "note": "`\n\n# <script>[a](b)```python\n"}


@pytest.fixture(scope="module")
def run(tmp_path_factory, uncompiled):
    """Its last step is not evaluated, so an earlier one is the best."""
    folder = tmp_path_factory.mktemp("steps")
    data = write_rows(folder / "chats.jsonl", conversations(12))
    source = save_chat_model(folder / "base")
    (folder / "base/generation_config.json").write_text('{"do_sample": true, "top_k": 7}')
    keys = {"init_from": source, "model_path": folder / "run", "chat_template_kwargs": VARIABLES}
    keys |= {"lora_rank": 2, "n_ctx": 128, "train_batch_size": 2, "eval_fraction": 0.3}
    keys |= {"eval_every": 4, "warmup_steps": 0, "lr_decay": "none"}
    gptmesh.train("finetune", data, **keys, train_steps=4, lr=3e-3)
    gptmesh.train(folder / "run", train_steps=5, eval_steps=0)
    return folder / "run"


@pytest.mark.parametrize("kind", ["hf", "peft", "gguf", "savedmodel"])
def test_each_export_names_its_step_and_the_best(kind, run, tmp_path):
    gptmesh.export_model(run, tmp_path / "out", kind)
    if kind == "gguf":
        fields = gguf.GGUFReader(tmp_path / "out").fields
        found = {key: fields[f"gptmesh.{key}"].contents() for key in ("step", "best_step")}
    else:
        found = json.loads((tmp_path / "out/gptmesh.json").read_text())
    assert (found["step"], found["best_step"]) == (5, 4)
    assert kind != "savedmodel" or found["sampling"] == {"top_k": 7}


@pytest.mark.parametrize("kind", ["hf", "peft"])
@pytest.mark.parametrize(
    ("step", "words"),
    [("latest", "step 5; the run's best is step 4\n"), ("best", "step 4, the run's best\n")],
)
def test_a_card_names_the_step_and_the_templates_variables(kind, step, words, run, tmp_path):
    gptmesh.export_model(run, tmp_path, kind, step=step)
    text = huggingface_hub.ModelCard.load(tmp_path / "README.md").text
    assert words in text
    [span] = re.findall(r"^- `chat_template_kwargs`: `([^`<\n]*)`$", text, re.MULTILINE)
    assert json.loads(span) == VARIABLES
