"""The families with new layers do all that any other model does."""

import contextlib
import itertools

import numpy as np
import peft
import pytest
import torch

import gptmesh
from gptmesh.config import Config
from gptmesh.mesh.xla import without_xla
from tests.families.checks import N_CTX, their_model
from tests.families.designs import DESIGNS
from tests.helpers import TEXT, gradients, logged, on_mesh
from tests.interop.tiny_models import open_pretrained, refusal, save_their_model, their_logits

EACH = pytest.mark.parametrize("family", DESIGNS)
TOKENS, LABELS = np.random.default_rng(0).integers(0, 256, (2, 2, N_CTX), np.int32)
TEMPLATE = "{% for m in messages %}<|turn|>{{ m.content }}{{ eos_token }}{% endfor %}"
RUN = {"train_steps": 4, "warmup_steps": 0, "train_batch_size": 2, "lr": 0.01, "log_every": 1}


def saved(family, folder):
    theirs = their_model(family, **DESIGNS[family])
    return theirs, save_their_model(theirs, folder / "source")


@EACH
def test_packed_examples_have_the_loss_of_each_alone(family, tmp_path):
    theirs, source = saved(family, tmp_path)
    rows = [[9, 1, 12], [2, 20]]
    positions = np.int32([[p for n in row for p in range(n)] for row in rows])
    pretrained = open_pretrained(source)
    config = Config.from_dict(pretrained.values | {"train_batch_size": 2, "mesh_shape": "x:1"})
    arrays = {name: pretrained.weights.read(name) for name in pretrained.weights.shapes}
    with without_xla():
        batch = {"tokens": TOKENS, "positions": positions}, LABELS
        loss, _ = gradients(config, arrays, lambda *_: batch)

    def loss_of(logits):
        flat = torch.from_numpy(np.concatenate(logits))
        return torch.nn.functional.cross_entropy(flat, torch.from_numpy(LABELS).long().flatten())

    alone = [
        their_logits(theirs, tokens[None, start:end])[0]
        for tokens, lengths in zip(TOKENS, rows, strict=True)
        for start, end in itertools.pairwise(np.cumsum([0, *lengths]))
    ]
    assert loss == pytest.approx(loss_of(alone).item(), abs=1e-5)
    assert abs(loss_of(their_logits(theirs, TOKENS)) - loss) > 1e-3  # A leak would show.


@pytest.mark.slow
@EACH
def test_adapters_are_trained_on_a_mesh_and_load_in_peft(family, tmp_path):
    theirs, source = saved(family, tmp_path)
    (text := tmp_path / "text.txt").write_text(TEXT, "utf-8")
    run, adapters = str(tmp_path / "run"), str(tmp_path / "adapters")
    keys = RUN | on_mesh("x:2 heads:x,vocab:x") | {"recompute_grad": True, "eval_steps": 1}
    with without_xla():
        gptmesh.train(keys | {"init_from": source, "lora_rank": 2}, text, model_path=run)
        with contextlib.closing(gptmesh.load(run)) as tuned:
            expected = tuned.logits(TOKENS)
    assert np.abs(expected - their_logits(theirs, TOKENS)).max() > 0.1
    gptmesh.export_model(run, adapters, "peft")
    found = their_logits(peft.AutoPeftModelForCausalLM.from_pretrained(adapters), TOKENS)
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert open_pretrained(source).values["family"] == gptmesh.load_config(run).family


@pytest.mark.slow
def test_a_new_token_gets_a_row_of_the_per_layer_table(tmp_path):
    settings = {"vocab_size": 257, "vocab_size_per_layer_input": 257}
    theirs = their_model("gemma4_text", **DESIGNS["gemma4_text"] | settings)
    source, run = save_their_model(theirs, tmp_path / "source"), str(tmp_path / "run")
    (template := tmp_path / "template.jinja").write_text(TEMPLATE)
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    keys = RUN | {"init_from": source, "lora_rank": 2, "chat_template": str(template)}
    tokens = np.int32([[257, 72, 105, 256, 257, 72]])
    with without_xla():
        gptmesh.train(keys, [{"messages": turns}] * 40, model_path=run, mesh_shape="x:1")
        with contextlib.closing(gptmesh.load(run)) as tuned:
            expected = tuned.logits(tokens)
    losses = [line["loss"] for line in logged(tmp_path / "run", "train")]
    assert losses[-1] < losses[0]
    gptmesh.export_model(run, tmp_path / "hf", "hf")
    again = type(theirs).from_pretrained(tmp_path / "hf")
    np.testing.assert_allclose(their_logits(again, tokens), expected, atol=1e-4)
    assert "per-layer embeddings" in refusal(
        gptmesh.export_model, run, tmp_path / "adapters", "peft"
    )
