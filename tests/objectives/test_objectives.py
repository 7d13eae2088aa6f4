"""Packed examples, DPO and distillation, against PyTorch and TRL."""

import contextlib

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import gptmesh
from gptmesh.config import Config, write_run_config
from gptmesh.model.weights import weight_shapes, without_adapters
from gptmesh.runs.reference import keep_reference
from gptmesh.steps.rows import Rows
from tests.families.checks import their_model
from tests.helpers import (
    assert_all_close,
    gradients,
    language_model,
    on_mesh,
    random_weights,
    small_config,
    snapshot_of,
    train_steps,
)
from tests.interop.tiny_models import open_pretrained, save_their_model
from tests.reference_model import adapted, reference_logits
from tests.sizes import sized

pytestmark = pytest.mark.usefixtures("uncompiled")

MESHES = [
    ("x:2,y:2 batch:x,heads:y,vocab:y", {"tokens_per_mb_per_replica": 22, "split_weights": True}),
    pytest.param("x:2,y:2 sequence:x,embd:y", {}, marks=pytest.mark.release),
]


def pairs_of(seed, rows=4):
    """For each row, one or two of (prompt, chosen, rejected), of odd lengths."""
    rng = np.random.default_rng(seed)

    def ids(most):
        return rng.integers(0, 37, rng.integers(1, most + 1)).tolist()

    return [[(ids(2), ids(4), ids(4)) for _ in range(1 + row % 2)] for row in range(rows)]


def packed(rows, n_ctx):
    """Features and labels for rows of pairs."""
    tokens, positions = np.zeros((2, len(rows), n_ctx), np.int32)
    labels = np.full_like(tokens, -1)
    for number, pairs in enumerate(rows):
        at = 0
        for prompt, answer in ((pair[0], x) for pair in pairs for x in pair[1:]):
            end = at + len(prompt + answer) - 1
            tokens[number, at:end], positions[number, at:end] = (
                (prompt + answer)[:-1],
                range(end - at),
            )
            labels[number, end - len(answer) : end], at = answer, end
        positions[number, at:] = range(n_ctx - at)
    return {"tokens": tokens, "positions": positions}, labels


def pair_batch(config, step):
    return packed(pairs_of(step), config.n_ctx)


def leaves_of(arrays):
    return {k: torch.tensor(x, dtype=torch.float64, requires_grad=True) for k, x in arrays.items()}


@pytest.mark.parametrize("keys", [{}, {"rotary_emb": True}], ids=["learned", "rotary"])
def test_packed_examples_cannot_see_one_another(keys):
    config = small_config(**keys, n_ctx=22, train_batch_size=4)
    arrays = random_weights(config)
    loss, found = gradients(config, arrays, pair_batch)
    leaves, losses = leaves_of(arrays), []
    for prompt, *answers in (pair for row in pairs_of(0) for pair in row):
        for answer in answers:
            logits = reference_logits(config, leaves, [prompt + answer])[0, len(prompt) - 1 : -1]
            losses.append(F.cross_entropy(logits, torch.tensor(answer), reduction="none"))
    expected = torch.cat(losses).mean()
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    assert_all_close(found, {k: x.grad.numpy() for k, x in leaves.items()}, rtol=1e-4, atol=2e-6)
    with contextlib.closing(language_model(config, arrays)) as model:
        scored = model.estimator.evaluate(lambda: [pair_batch(config, 0)])
    assert scored["loss"] == pytest.approx(expected.item(), abs=1e-5)


def imported(model, folder, **keys):
    pretrained = open_pretrained(save_their_model(model, folder))
    arrays = {name: pretrained.weights.read(name) for name in pretrained.weights.shapes}
    return Config.from_dict(pretrained.values | {"train_batch_size": 4} | keys), arrays


def trl_step(policy, reference, folder, beta):
    """TRL's loss and figures on the pairs of step 0. It leaves the gradients on `policy`."""
    import datasets
    import transformers
    import trl

    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), eos_token="<|endoftext|>"
    )
    settings = trl.DPOConfig(
        str(folder / "trl"), beta=beta, use_cpu=True, bf16=False, gradient_checkpointing=False
    )
    unused = datasets.Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}])
    trainer = trl.DPOTrainer(
        policy, reference, settings, train_dataset=unused, processing_class=tokenizer
    )
    names = ("prompt_ids", "chosen_ids", "rejected_ids")
    examples = [dict(zip(names, pair, strict=True)) for row in pairs_of(0) for pair in row]
    loss = trainer.compute_loss(policy.train(), trainer.data_collator(examples))
    loss.backward()
    logged = trainer._metrics["train"]
    return loss.item(), logged["rewards/margins"][0], logged["rewards/accuracies"][0]


def test_dpos_loss_and_gradients_are_trls(tmp_path):
    reference, policy = their_model("llama"), their_model("llama")
    generator = torch.Generator().manual_seed(5)
    for parameter in policy.parameters():
        parameter.data += 0.03 * torch.randn(parameter.shape, generator=generator)
    _, frozen = imported(reference, tmp_path / "reference")
    keys = {"objective": "dpo", "dpo_beta": 0.4, "beta1": 0, "gradient_clipping": None}
    config, arrays = imported(policy, tmp_path / "policy", **keys, model_path=str(tmp_path / "run"))
    write_run_config(config.model_path, config)
    keep_reference(config, snapshot_of(frozen))
    trained = train_steps(config, 1, arrays, pair_batch, tmp_path / "run")
    expected = trl_step(policy, reference, tmp_path / "policy", 0.4)
    names = ("loss", "reward_margin", "reward_accuracy")
    assert [trained.figures[0][name] for name in names] == pytest.approx(expected, abs=1e-5)
    assert 0 < expected[2] < 1
    for parameter in policy.parameters():
        parameter.data = parameter.grad
    _, slopes = imported(policy, tmp_path / "gradients")
    found = {name: trained.arrays[f"{name}/adam_m"] for name in slopes}
    assert_all_close(found, slopes, rtol=1e-4, atol=1e-6)


def test_dpo_with_adapters_compares_with_the_same_weights_without_them():
    keys = {"objective": "dpo", "lora_rank": 2, "lora_alpha": 2, "lora_targets": ["q_proj", "c_fc"]}
    config = small_config(**keys, n_ctx=22, train_batch_size=4, lora_token_ids=[3, 36])
    arrays = random_weights(config)
    loss, found = gradients(config, arrays, pair_batch)
    assert {name.split("/")[2] for name in found.keys() - {"wte_change"}} == {"q", "c_fc"}
    assert found["wte_change"].any()
    leaves = leaves_of(arrays)

    def gain(prompt, answer):
        ours, base = (
            reference_logits(config, weights, [prompt + answer])[
                0, len(prompt) - 1 : -1
            ].log_softmax(-1)
            for weights in (adapted(config, leaves), leaves)
        )
        return (ours - base.detach())[range(len(answer)), answer].sum()

    pairs = [pair for row in pairs_of(0) for pair in row]
    margins = 0.1 * torch.stack([gain(prompt, a) - gain(prompt, b) for prompt, a, b in pairs])
    expected = -F.logsigmoid(margins).mean()
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    assert_all_close(found, {k: leaves[k].grad.numpy() for k in found}, rtol=1e-4, atol=1e-6)
    with contextlib.closing(language_model(config, arrays)) as model:
        features, labels = pair_batch(config, 0)
        sums = model.objective_sums(Rows(features["tokens"], labels, features["positions"]))
        held = {name for name, _, _ in model.runner.fetch_variables()}
        n_variables = len(model.runner.graph.get_collection(("gptmesh_variables", "reference")))
    assert held == arrays.keys() and n_variables == 0
    assert sums["pairs"] == len(pairs)
    assert sums["reward_margin"] == pytest.approx(margins.sum().item(), abs=1e-5)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Of another family and width than the student, and with 263 ids."""
    model = their_model("gemma3_text", final_logit_softcapping=3.0, sliding_window=5)
    return model, save_their_model(model, tmp_path_factory.mktemp("teacher"))


def distilling(teacher, **keys):
    own = {"objective": "distill", "teacher": teacher[1], "distill_temperature": 1.5}
    return small_config(**own | {"distill_weight": 0.7, "n_ctx": 22, "eos_id": 256} | keys)


@pytest.mark.parametrize(
    ("n_vocab", "keys", "kernels"),
    [
        (270, {"logit_soft_cap": 4}, "native_kernels"),
        (260, {}, "tensorflow_kernels"),
        (
            270,
            {"lora_rank": 2, "lora_alpha": 2, "lora_token_ids": [7, 265], **on_mesh("x:2 vocab:x")},
            "native_kernels",
        ),
    ],
)
def test_distillation_is_plain_pytorchs(teacher, n_vocab, keys, kernels, request):
    request.getfixturevalue(kernels)
    config = distilling(teacher, n_vocab=n_vocab, **keys)
    tokens = np.random.default_rng(0).integers(0, 257, (8, 23), np.int32)  # Two chunks.
    tokens[:, -1] = n_vocab - 4  # The teacher may lack it, and then has no say.
    labels = np.where(tokens[:, 1:] % 5, tokens[:, 1:], -1)
    arrays = random_weights(config)
    loss, found = gradients(config, arrays, lambda *_: ({"tokens": tokens[:, :-1]}, labels))
    leaves, scored = leaves_of(arrays), labels >= 0
    ours = reference_logits(config, adapted(config, leaves), tokens[:, :-1])[scored]
    theirs = teacher[0](torch.tensor(tokens[:, :-1]).long()).logits.detach().double()[scored]
    wanted = F.pad((theirs[:, :n_vocab] / 1.5).softmax(-1), (0, max(0, n_vocab - 263)))
    divergence = F.kl_div((ours / 1.5).log_softmax(-1), wanted, reduction="none").sum(-1)
    targets = torch.tensor(labels[scored]).long()
    share, entropy = 0.7 * (targets < 263), F.cross_entropy(ours, targets, reduction="none")
    expected = ((1 - share) * entropy + share * 1.5**2 * divergence).mean()
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    assert config.lora_rank or found.keys() == leaves.keys()
    assert_all_close(found, {k: leaves[k].grad.numpy() for k in found}, rtol=1e-4, atol=2e-6)


@pytest.mark.parametrize(("mesh", "keys"), MESHES)
@pytest.mark.parametrize("objective", sized(["dpo"], slow=["dpo with adapters", "distill"]))
def test_layout_does_not_change_the_loss(objective, mesh, keys, teacher):
    shared = {"n_ctx": 22, "train_batch_size": 4, "epsilon": 1e-6, "qkv_bias": False}
    config = small_config(objective="dpo", **shared)
    if objective == "distill":
        config = distilling(teacher, n_vocab=265, **shared)
    elif "adapters" in objective:
        config = config.replace(lora_rank=2, lora_dropout=0.2)
    arrays = random_weights(config)
    expected = train_steps(config, 4, arrays, pair_batch).series("loss")
    found = train_steps(config.replace(**on_mesh(mesh), **keys), 4, arrays, pair_batch)
    np.testing.assert_allclose(found.series("loss"), expected, atol=1e-4)
    assert np.ptp(expected) > 1e-3


def test_lora_dropout_drops_the_adapters_input_alone():
    config = small_config(lora_rank=2, lora_dropout=0.5)
    arrays = random_weights(config)
    plain = {name: arrays[name] for name in weight_shapes(config)}
    idle = {name: x * (not name.endswith("lora_b")) for name, x in arrays.items()}
    assert gradients(config, idle)[0] == pytest.approx(
        gradients(without_adapters(config), plain)[0]
    )
    assert (
        abs(gradients(config, arrays)[0] - gradients(config.replace(lora_dropout=0), arrays)[0])
        > 1e-3
    )


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"lora_rank": 1, "lora_targets": "gate_proj"}, "Choose among those"),
        ({"lora_targets": ["lm_head"]}, "is none of q, k"),
        ({"objective": "distill"}, "go together"),
        ({"objective": "dpo", "z_loss": 0.1}, "Turn it off"),
    ],
)
def test_keys_that_do_not_fit_are_refused(keys, words):
    with pytest.raises(gptmesh.InputError, match=words):
        random_weights(small_config(**keys))
