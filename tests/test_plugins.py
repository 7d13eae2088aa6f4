"""Plug-ins. The manual's examples are the ones that are tested."""

import contextlib
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import gptmesh
from gptmesh.config import plugins
from gptmesh.plan import hardware
from gptmesh.plan.estimate import Planner
from gptmesh.plan.layer_costs import flops_per_token
from gptmesh.runtime import tf
from tests import reference_model
from tests.families.checks import check_family
from tests.helpers import (
    assert_all_close,
    counting_batch,
    gradients,
    language_model,
    on_mesh,
    random_weights,
    small_config,
    train_steps,
    write_run_inputs,
)

pytestmark = pytest.mark.usefixtures("uncompiled")

MANUAL = (Path(__file__).parents[1] / "docs" / "extending.md").read_text("utf-8")
EXAMPLES = "\n".join(re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL))
ALIBI = {"attention_types": [[["alibi"], 2]], "n_kv_head": 2, "mask_documents": True}
EVERYTHING = ALIBI | {"objective": "smoothed", "norm_type": "dyt", "mlp_type": "squares"}


def matrices(config):
    width = config.n_embd
    return {
        "up": gptmesh.Parameter([width, 7], std=0.1),
        "down": gptmesh.Parameter([7, width], std=0.1),
    }


@pytest.fixture(autouse=True)
def nothing_stays_loaded(nothing_stays_registered, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))


@pytest.fixture
def examples():
    exec(EXAMPLES, {})
    gptmesh.register_mlp("squares", lambda x, up, down: tf.square(x @ up) @ down, matrices)


class WithPlugins(reference_model.Reference):
    def norm(self, x, name):
        return self.weights[f"{name}/gain"] * torch.tanh(x / 2)

    def mlp(self, x, name):
        return (x @ self.weights[f"{name}/up"]) ** 2 @ self.weights[f"{name}/down"]

    def softmax_attention(self, q, k, v, name, kind):
        slopes = torch.tensor([1 / 4, 1 / 16, 1 / 64, 1 / 256], dtype=q.dtype)[:, None, None]
        bias = (slopes * (self.positions - self.positions[:, None])).expand(len(q), -1, -1, -1)
        mask = bias.masked_fill(self.hidden_keys(kind), -torch.inf)
        heads = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(*heads, mask).transpose(1, 2)


@pytest.mark.usefixtures("examples")
def test_plug_ins_give_pytorchs_loss_and_gradients():
    config = small_config(**EVERYTHING)
    arrays, (features, labels) = random_weights(config), counting_batch(config, 0)
    loss, found = gradients(config, arrays)
    leaves = {
        k: torch.tensor(x, dtype=torch.float64, requires_grad=True) for k, x in arrays.items()
    }
    logits = WithPlugins(config, leaves, features["tokens"]).logits().transpose(1, 2)
    expected = F.cross_entropy(
        logits, torch.tensor(labels).long(), ignore_index=-1, label_smoothing=0.1
    )
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    assert_all_close(found, {k: x.grad.numpy() for k, x in leaves.items()}, rtol=1e-4, atol=2e-6)


@pytest.mark.parametrize(
    ("mesh", "keys"),
    [
        (
            "x:2,y:2 batch:x,heads:y,vocab:y",
            {"tokens_per_mb_per_replica": 32, "split_weights": True},
        ),
        pytest.param("x:2,y:2 sequence:x,embd:y", {}, marks=pytest.mark.slow),
    ],
)
@pytest.mark.usefixtures("examples")
def test_plug_ins_train_on_a_split_mesh_with_one_devices_losses(mesh, keys):
    config = small_config(**EVERYTHING, epsilon=1e-6)
    arrays = random_weights(config)
    expected = train_steps(config, 6, arrays).series("loss")
    found = train_steps(config.replace(**on_mesh(mesh), **keys), 6, arrays).series("loss")
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert expected[-1] < expected[0]


def test_a_plug_ins_matrices_are_planned_like_our_own():
    gptmesh.register_mlp("squares", lambda x, up, down: tf.square(x @ up) @ down, matrices)
    ours, theirs = small_config(n_inner=7), small_config(mlp_type="squares")
    assert flops_per_token(theirs) == flops_per_token(ours) < flops_per_token(small_config())
    first, second = (Planner(x, hardware.this_machine()).estimate(x).peak for x in (ours, theirs))
    assert second == pytest.approx(first, abs=2**20)


@pytest.mark.usefixtures("examples")
def test_sampling_from_the_cache_equals_recomputation():
    config = small_config(**ALIBI, **on_mesh("x:2 heads:x"), n_vocab=257, eos_id=256)
    with contextlib.closing(language_model(config, tokenizer="bytes")) as model:
        for sample in model.generate(["Hi", "Hello"], max_tokens=9, temperature=0):
            prompt = list(sample.prompt.encode())
            logits = model.logits([prompt + sample.tokens])[0, len(prompt) - 1 : -1]
            assert len(sample.tokens) == 9 and sample.tokens == logits.argmax(-1).tolist()


@pytest.mark.usefixtures("examples")
def test_an_optimizer_and_an_activation_on_a_mesh_follow_their_formulas(monkeypatch):
    gptmesh.register_activation("cube", lambda x: x**3)
    keys = {
        "activation_function": "cube",
        "weight_decay": 0.1,
        "warmup_steps": 0,
        "lr_decay": "none",
    }
    config = small_config(**keys, n_layer=1, attention_types=None, qkv_bias=False)
    arrays = random_weights(config)
    monkeypatch.setitem(reference_model.ACTIVATIONS, "cube", lambda x: x**3)
    _, slopes = reference_model.reference_gradients(config, arrays, *counting_batch(config, 0))
    lion = config.replace(opt_name="lion", gradient_clipping=None, split_slots=True)
    found = train_steps(lion.replace(**on_mesh("x:2 batch:x")), 1, arrays).arrays
    for name, slope in slopes.items():
        np.testing.assert_allclose(found[f"{name}/lion_mean"], 0.01 * slope, atol=1e-6)
        decay = 0.1 * arrays[name] * (slope.ndim > 1)
        expected, clear = arrays[name] - 0.01 * (np.sign(slope) + decay), np.abs(slope) > 1e-6
        np.testing.assert_allclose(found[name][clear], expected[clear], atol=1e-6)


@pytest.mark.usefixtures("examples")
def test_a_registered_family_agrees_with_transformers(tmp_path):
    check_family("arcee", tmp_path)


def test_a_run_names_the_plug_ins_that_it_lacks(cli, tmp_path):
    plugin = tmp_path / "mine.py"
    plugin.write_text(EXAMPLES)
    keys = {"attention_types": [[["alibi"], 1]], "objective": "smoothed", "train_steps": 2}
    config, text = write_run_inputs(tmp_path, **keys)
    assert cli("train", config, "--data", text, "--plugin", plugin)[0] == 0
    plugins._registered.clear()
    status, _, message = cli("predict", tmp_path / "run", "--prompt", "The")
    assert status == 2 and message.count("\n") == 1
    assert '"alibi"' in message and '"smoothed"' in message and "--plugin" in message
    assert cli("plan", tmp_path / "run", "--plugin", plugin)[0] == 0


@pytest.mark.parametrize(
    ("code", "words"),
    [
        (None, "no such file"),
        ("x = 1\ndef (", "line 2"),
        ("\n\n1 / 0", "line 3: ZeroDivisionError"),
        ("import gptmesh\ngptmesh.register_activation('relu', abs)", "is a built-in activation"),
    ],
)
def test_a_plug_in_that_cannot_be_loaded_gets_one_line(code, words, cli, tmp_path):
    if code:
        (tmp_path / "mine.py").write_text(code)
    status, _, message = cli("plan", "quickstart", "--plugin", tmp_path / "mine.py")
    assert status == 2 and message.count("\n") == 1 and words in message


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: gptmesh.register_attention("a/b", abs), "cannot name"),
        (lambda: gptmesh.register_objective("mine", 3), "`function` is of type int"),
        (lambda: gptmesh.register_optimizer("mine", abs, "mean"), "`slots` is of type str"),
        (lambda: gptmesh.register_family("llama", "Llama"), "built-in family"),
        (lambda: gptmesh.register_family("mine", "Mine", fixed={"mlp_gl": 1}), '"mlp_glu"?'),
    ],
)
def test_a_wrong_argument_is_an_input_error(call, words):
    with pytest.raises(gptmesh.InputError, match=re.escape(words)):
        call()


def test_a_result_of_the_wrong_shape_is_refused():
    gptmesh.register_objective("mean", lambda logits, labels: tf.reduce_mean(logits))
    with pytest.raises(gptmesh.InputError, match="Return a tensor of"):
        train_steps(small_config(objective="mean"), 1)
