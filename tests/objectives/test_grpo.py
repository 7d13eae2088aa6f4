"""GRPO, against TRL, and against its own sampler."""

import contextlib
import random

import numpy as np
import pytest
import torch
import transformers

import gptmesh
from gptmesh.data.answer_rows import Rollout, pack_answers
from gptmesh.model.decoder import decoder_of
from gptmesh.sampling.engine import Sample
from gptmesh.sampling.options import SamplingOptions
from tests.helpers import (
    assert_all_close,
    language_model,
    logged,
    on_mesh,
    random_weights,
    small_config,
    stored_arrays,
    train_steps,
)
from tests.interop.tiny_models import open_pretrained, save_their_model
from tests.reference_model import adapted, reference_logits
from tests.rewarded import KEYS, save_policy, thirds, train_on_rewards

pytestmark = pytest.mark.usefixtures("uncompiled", "nothing_stays_registered")


def trl_step(policy, reference, call, beta, temperature):
    """TRL's metrics and gradients, had it sampled the answers of that call of the reward."""
    import datasets
    import trl

    rows = [
        {"prompt": x, "number": n} for x, n in zip(call["prompts"], call["number"], strict=True)
    ]
    settings = trl.GRPOConfig(
        f"{policy}-trl",
        beta=beta,
        temperature=temperature,
        num_generations=KEYS["grpo_generations"],
        per_device_train_batch_size=len(rows),
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32", "attn_implementation": "eager"},
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(reference, pad_token="<|endoftext|>")
    trainer = trl.GRPOTrainer(
        reference, thirds, settings, datasets.Dataset.from_list(rows), processing_class=tokenizer
    )
    trained = transformers.AutoModelForCausalLM.from_pretrained(policy)
    trainer.model.train().load_state_dict(trained.state_dict())
    trainer._generate_single_turn = lambda *_: (call["completion_ids"], None, None)
    trainer.current_gradient_accumulation_steps = 1
    loss = trainer.compute_loss(trainer.model, trainer._generate_and_score_completions(rows))
    loss.backward()
    for ours, theirs in zip(trained.parameters(), trainer.model.parameters(), strict=True):
        ours.data = theirs.grad
    metrics = {name: x[0] for name, x in trainer._metrics["train"].items()}
    return metrics | {"loss": loss.item()}, trained


@pytest.mark.parametrize(
    ("beta", "temperature", "family", "settings"),
    [
        (0.0, 1.0, "llama", {}),
        (0.5, 0.7, "llama", {}),
        # Its local layers cannot share a prompt, and its cap comes before the temperature.
        (0.0, 1.3, "gemma3_text", {"final_logit_softcapping": 4.0, "sliding_window": 5}),
    ],
)
def test_gradients_and_metrics_are_trls(beta, temperature, family, settings, tmp_path):
    start, run = save_policy(tmp_path / "start", family, **settings), tmp_path / "run"
    keys = {"grpo_beta": beta, "grpo_temperature": temperature, "steps_per_checkpoint": 1}
    # With beta1 = 0, Adam's mean is the last gradient. By then the model has left its reference.
    keys |= {"beta1": 0, "gradient_clipping": None, "lr": 0.002}
    call = train_on_rewards(start, run, **keys)[-1]
    rewards, lengths = thirds(**call), set(map(len, call["completion_ids"]))
    assert None in rewards and 5 in call["number"] and min(lengths) < max(lengths) == 12
    gptmesh.export_model(run, tmp_path / "policy", "hf", step=2)
    theirs, model = trl_step(str(tmp_path / "policy"), start, call, beta, temperature)
    names = {
        name: name for name in ["loss", "reward", "reward_std", "entropy", *["kl"][: beta > 0]]
    }
    names["answer_tokens"] = "completions/mean_length"
    names["truncated_share"] = "completions/clipped_ratio"
    names["zero_std_share"] = "frac_reward_zero_std"
    ours = logged(run, "train")[-1]
    assert {x: ours[x] for x in names} == pytest.approx(
        {x: theirs[name] for x, name in names.items()}, abs=1e-5
    )
    assert not beta or ours["kl"] > 0.01
    slopes, arrays = (
        open_pretrained(save_their_model(model, tmp_path / "slopes")),
        stored_arrays(run),
    )
    expected = {name: slopes.weights.read(name) for name in slopes.weights.shapes}
    if family == "gemma3_text":  # An import adds 1 to its gains.
        expected = {name: x - (x.ndim == 1) for name, x in expected.items()}
    found = {name: arrays[f"{name}/adam_m"] for name in expected}
    assert_all_close(found, expected, rtol=1e-4, atol=2e-6)


def random_rollouts(rng, count):
    """Their prompts begin alike, and one may be the beginning of another."""
    prompts = [[1, *rng.choices([2, 3], k=rng.randint(0, 6))] for _ in range(3)]
    answers = (rng.choices(range(37), k=rng.randint(1, 9)) for _ in range(count))
    return [Rollout(rng.choice(prompts), answer, rng.gauss(0, 1)) for answer in answers]


@pytest.mark.parametrize(
    "keys",
    [
        {"attention_types": None, "rotary_emb": True, **on_mesh("x:2,y:2 batch:x,sequence:y")},
        {"attention_types": [[["linear", "local"], 1]], "tokens_per_mb_per_replica": 48},
    ],
    ids=["shared prompts", "apart"],
)
def test_the_penalty_under_adapters_is_against_the_base(keys):
    own = {"objective": "grpo", "rewards": "valid_json", "grpo_beta": 0.3, "lora_rank": 2}
    own["lora_alpha"] = 2
    config = small_config(**keys | own, n_ctx=24, beta1=0, gradient_clipping=None)
    arrays, rollouts = random_weights(config), random_rollouts(random.Random(0), 8)
    shares = decoder_of(config).can_share_prefixes
    assert shares == ("mesh_shape" in keys)
    batch = pack_answers(rollouts, 8, 24, config.shards("batch"), shares)
    trained = train_steps(config, 1, arrays, lambda *_: batch)
    leaves = {
        k: torch.tensor(x, dtype=torch.float64, requires_grad=True) for k, x in arrays.items()
    }
    losses = []
    for prompt, answer, advantage in rollouts:
        ours, base = (
            reference_logits(config, weights, [prompt + answer])[
                0, len(prompt) - 1 : -1
            ].log_softmax(-1)[range(len(answer)), answer]
            for weights in (adapted(config, leaves), leaves)
        )
        gap = base.detach() - ours
        losses.append((ours - ours.detach()).exp() * (0.3 * (gap.exp() - gap - 1) - advantage))
    (loss := torch.cat(losses).mean()).backward()
    assert trained.figures[0]["loss"] == pytest.approx(loss.item(), abs=1e-5)
    found = {k.removesuffix("/adam_m"): x for k, x in trained.arrays.items() if "/adam_m" in k}
    assert_all_close(found, {k: leaves[k].grad.numpy() for k in found}, rtol=1e-4, atol=2e-6)


def test_the_samplers_log_probabilities_are_the_trainers():
    config = small_config(attention_types=None, rotary_emb=True, lora_rank=2, lr=0)
    arrays, prompts = random_weights(config), [[5, 6, 7, 8], [5, 6, 7, 8], [5, 6, 9]]
    with contextlib.closing(language_model(config, arrays)) as model:
        begun = (Sample(prompt, number) for number, prompt in enumerate(prompts))
        samples = list(model.sample(begun, SamplingOptions(max_tokens=4), logprobs=True))
    # Each sample gets an advantage of its own, by which its tokens are found in the row.
    rollouts = [Rollout(x.prompt, x.tokens, 1 + x.number) for x in samples]
    features, labels = pack_answers(rollouts, 8, 16, 1, shares_prompts=True)
    assert not (labels[1:] >= 0).any()
    columns = np.concatenate([np.flatnonzero(features["advantages"] == 1 + n) for n in range(3)])

    def one_token(_, step):
        return features, np.where(np.arange(16) == columns[step], labels, -1)

    nlls = train_steps(config, len(columns), arrays, one_token).series("loss")
    np.testing.assert_allclose(-nlls, [x for s in samples for x in s.logprobs], atol=1e-4)


@pytest.mark.parametrize("shares", [False, True])
def test_each_packed_token_sees_its_own_example_and_nothing_else(shares):
    rng = random.Random(1)
    for _ in range(50):
        rollouts = random_rollouts(rng, 8)
        features, labels = pack_answers(rollouts, 8, 16, rng.choice([1, 2, 4]), shares)
        documents = np.cumsum(features["positions"] <= 0, 1) - 1
        positions = np.maximum(features["positions"], ~features["positions"])
        found = []
        for row, at in np.argwhere(labels >= 0):
            seen = features.get("last_readers", documents)[row, : at + 1] >= documents[row, at]
            assert positions[row, : at + 1][seen].tolist() == list(range(seen.sum()))
            tokens = [*features["tokens"][row, : at + 1][seen], labels[row, at]]
            found.append((tokens, features["advantages"][row, at]))
        expected = [
            (prompt + answer[: n + 1], np.float32(advantage))
            for prompt, answer, advantage in rollouts
            for n in range(len(answer))
        ]
        assert sorted(found) == sorted(expected)
