"""Whole runs that train on their own answers."""

import json
import logging
import math
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import gptmesh
from gptmesh.errors import RunError
from gptmesh.language_model import LanguageModel
from gptmesh.runs.checkpoints import Checkpoints
from gptmesh.runs.prompts import read_prompt_set
from tests.chat_data import turn
from tests.forked import start, status_of
from tests.helpers import (
    StopAt,
    assert_all_close,
    assert_same_bits,
    contents,
    logged,
    on_mesh,
    stored_arrays,
)
from tests.processes import outcomes, record, run_in_job
from tests.rewarded import (
    KEYS,
    QUESTIONS,
    calls,
    prompt_rows,
    register_thirds,
    save_policy,
    train_on_rewards,
)
from tests.sizes import sized
from tests.training.test_kills import kill, wait_until

pytestmark = pytest.mark.usefixtures("uncompiled", "nothing_stays_registered")

METRICS = ("reward", "reward_std", "zero_std_share", "truncated_share", "answer_tokens", "entropy")
ADAPTERS = {"lora_rank": 2, "grpo_beta": 0.1}


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return save_policy(tmp_path_factory.mktemp("policy"))


@pytest.fixture(scope="module")
def alone(policy, tmp_path_factory):
    """A run on one device."""
    train_on_rewards(policy, folder := tmp_path_factory.mktemp("alone") / "run")
    return folder


def curves(run, names=(*METRICS, "grad_norm")):
    return {name: np.array([line[name] for line in logged(run, "train")]) for name in names}


def assert_same_run(run, expected):
    assert calls(f"{run}.calls") == calls(f"{expected}.calls")
    assert_all_close(curves(run), curves(expected), rtol=1e-4, atol=1e-5)
    assert_all_close(stored_arrays(run), stored_arrays(expected), atol=1e-4)


def test_each_step_samples_anew_and_each_answer_is_scored_once(alone):
    made = calls(f"{alone}.calls")
    assert [len(call["completions"]) for call in made] == [12] * 3
    numbers = [number for call in made for number in call["number"]]
    assert numbers == np.repeat(numbers[::4], 4).tolist() and sorted(numbers[:32:4]) == [*range(8)]
    answers = [tuple(ids) for call in made for ids in call["completion_ids"] if ids[1:]]
    assert len(set(answers)) == len(answers) > 24


@pytest.mark.parametrize(
    "keys",
    sized(
        [on_mesh("x:3,y:2 batch:x,heads:y,vocab:y") | {"predict_batch_size": 12}],
        slow=[
            on_mesh("x:2,y:2 sequence:x,embd:y") | {"tokens_per_mb_per_replica": 768},
            on_mesh("x:2 batch:x") | {"split_weights": True, "tokens_per_mb_per_replica": 128},
        ],
    ),
    ids=lambda keys: keys["layout"],
)
def test_the_layout_changes_no_answer(keys, policy, alone, tmp_path):
    train_on_rewards(policy, tmp_path / "run", **keys)
    assert_same_run(tmp_path / "run", alone)


@pytest.mark.parametrize("mesh", sized(slow=["x:2 batch:x"], release=["p:2 layers:p"]))
def test_the_xla_engine_gives_the_same_answers(mesh, policy, alone, tmp_path, xla_engine):
    train_on_rewards(policy, tmp_path / "run", **on_mesh(mesh))
    assert_same_run(tmp_path / "run", alone)


def fail_at_step_three(policy, folder, fault, **keys):
    steps = iter(range(1, 9))
    results = {"raises": lambda: 1 / 0, "short": lambda: [1.0], "nan": lambda: [math.nan] * 12}

    def flaky(completion_ids, **_):
        return results[fault]() if next(steps) == 3 else [float(len(x)) for x in completion_ids]

    gptmesh.register_reward("flaky", flaky)
    own = {"init_from": policy, "model_path": folder, "rewards": "flaky", "train_steps": 5}
    gptmesh.train(KEYS | own | keys, prompt_rows())


def in_each_rank(policy, folder, engine):
    os.environ["GPTMESH_ENGINE"] = engine
    train_on_rewards(policy, Path(folder, "batch"), **on_mesh("x:2 batch:x"))
    train_on_rewards(policy, Path(folder, "heads"), **on_mesh("x:2 heads:x,vocab:x"))
    mesh, failed = on_mesh("x:2 batch:x"), Path(folder, "failed")
    record(folder, "failure", lambda: fail_at_step_three(policy, failed, "raises", **mesh))


@pytest.mark.parametrize("engine", sized(slow=["tensorflow"], release=["xla"]))
def test_two_processes_give_the_same_answers_and_score_each_once(engine, policy, alone, tmp_path):
    run_in_job(2, in_each_rank, policy, tmp_path, engine)
    for name in ("batch", "heads"):
        assert_same_run(tmp_path / name, alone)
    first, second = outcomes(tmp_path, "failure")
    assert first == second and "flaky" in first
    assert Checkpoints(str(tmp_path / "failed")).steps() == [2]


@pytest.mark.parametrize("fault", ["raises", "short", "nan"])
def test_a_failing_reward_ends_the_run_after_a_save(fault, policy, tmp_path):
    with pytest.raises(RunError, match="flaky"):
        fail_at_step_three(policy, tmp_path, fault)
    assert Checkpoints(str(tmp_path)).steps() == [2]


def test_a_run_resumes_from_its_folder_alone(policy, tmp_path):
    whole, run = tmp_path / "whole", tmp_path / "run"
    train_on_rewards(policy, whole, **ADAPTERS)
    train_on_rewards(policy, run, [StopAt(1)], **ADAPTERS)
    gptmesh.train(run)
    assert calls(f"{run}.calls") == calls(f"{whole}.calls")
    assert_same_bits(stored_arrays(run), stored_arrays(whole))
    gptmesh.train(run, new=True, train_steps=1)
    assert calls(f"{run}.calls")[-1] == calls(f"{whole}.calls")[0]


@pytest.mark.slow
def test_a_killed_run_ends_with_the_same_bits(policy, tmp_path):
    plugin, config, data = (tmp_path / name for name in ("own.py", "run.json", "rows.jsonl"))
    plugin.write_text("from tests.rewarded import register_thirds\nregister_thirds()\n")
    keys = {"init_from": policy, "train_steps": 150, "steps_per_checkpoint": 3, "grpo_beta": 0.1}
    config.write_text(json.dumps(KEYS | keys))
    data.write_text("".join(json.dumps(row) + "\n" for row in prompt_rows()))
    whole, run = tmp_path / "whole", tmp_path / "run"
    command = "train", config, "--plugin", plugin, "--data", data, "--set"
    assert status_of(start(*command, f"model_path={whole}")) == 0
    checkpoints = Checkpoints(str(run))
    for _ in range(2):
        last = max(checkpoints.begun_steps(), default=0)
        process = start(*command, f"model_path={run}")
        wait_until(lambda last=last: max(checkpoints.begun_steps(), default=0) > last + 3, process)
        kill(process)
    assert status_of(start(*command, f"model_path={run}")) == 0
    assert_same_bits(stored_arrays(run), stored_arrays(whole))
    assert_same_bits(curves(run, ["reward", "kl"]), curves(whole, ["reward", "kl"]))


def test_it_learns_what_is_rewarded_and_keeps_the_best(policy, tmp_path):
    gptmesh.register_reward(
        "fourths",
        lambda completion_ids: [np.mean(np.array(ids) % 4 == 0) for ids in completion_ids],
    )
    keys = {"init_from": policy, "model_path": tmp_path, "rewards": "fourths", "train_steps": 30}
    result = gptmesh.train(KEYS | keys, prompt_rows(), eval_data=prompt_rows()[3:])
    rewards = curves(tmp_path)["reward"]
    assert rewards[-5:].mean() > rewards[:5].mean() + 0.25
    assert result.metrics["reward"] > logged(tmp_path, "eval")[0]["reward"]
    assert result.metrics["answers"] == 5 and Checkpoints(str(tmp_path), "best").steps()[0] > 0


def test_equal_rewards_and_cut_answers_are_told_of(policy, tmp_path, caplog):
    caplog.set_level(logging.INFO, "gptmesh")
    keys = {"rewards": "valid_json", "grpo_max_tokens": 1, "train_steps": 7}
    train_on_rewards(policy, tmp_path, **keys)
    assert "step 7/7: reward 0.000, " in caplog.text
    equal, cut = sorted(x.message for x in caplog.records if x.levelno == logging.WARNING)[::-1]
    assert "steps 1 to 5, the answers to 100% of the prompts all had equal" in equal
    assert "cut off" in cut
    assert not curves(tmp_path)["grad_norm"].any()


def test_an_answer_ends_where_the_context_does(policy, tmp_path):
    made = train_on_rewards(policy, tmp_path / "run", n_ctx=34, train_steps=3)
    columns = [zip(x["number"], x["completion_ids"], strict=True) for x in made]
    # The template adds 19 tokens.
    totals = [19 + len(QUESTIONS[n].encode()) + len(ids) for x in columns for n, ids in x]
    assert max(totals) == 34


def test_a_prompt_that_fills_the_context_is_left_out(policy, tmp_path, caplog):
    made = train_on_rewards(policy, tmp_path / "run", n_ctx=32)
    assert {number for call in made for number in call["number"]} == {*range(8)} - {2}
    assert "1 of 8 prompts, such as data[2], fill the context" in caplog.text


def test_refused_validation_rows_leave_the_run_as_it_was(policy, tmp_path, caplog):
    train_on_rewards(policy, run := tmp_path / "run", eval_fraction=0.25, train_steps=1)
    before = contents(run)
    with pytest.raises(gptmesh.InputError, match="leaves no room"):
        gptmesh.train(run, eval_data=[{"prompt": "a" * 64, "number": 0}], train_steps=2)
    assert contents(run) == before
    caplog.set_level(logging.INFO, "gptmesh")
    result = gptmesh.train(run, eval_data=prompt_rows(), train_steps=2, eval_steps=1)
    assert result.metrics["answers"] == 5 and "the answers to 5 of 8 prompts" in caplog.text


def test_an_import_trains_on_answers_that_only_a_reward_can_read(policy, tmp_path, caplog, cli):
    seen = []

    def listed(answer):
        seen.append(answer[0])
        return [1 / (len(seen) != 3)] * len(answer)  # The third call is the last validation.

    gptmesh.register_reward("listed", listed)
    gptmesh.import_model(policy, run := tmp_path / "run")
    keys = {name: KEYS[name] for name in ("objective", "grpo_generations", "grpo_max_tokens")}
    rows = [{"prompt": "Why?", "answer": [1, True]}]
    with pytest.raises(RunError, match="ZeroDivisionError"):
        gptmesh.train(run, rows, eval_data=rows, rewards="listed", train_steps=1, **keys)
    assert seen == [[1, True]] * 3 and gptmesh.train(run).step == 1
    assert "Step 1 was never validated" in caplog.text
    assert json.loads(cli("eval", run, "--watch", "--json")[1].splitlines()[-1])["step"] == 1


def test_a_string_is_a_users_turn_and_reaches_the_reward_as_a_string(policy, alone, tmp_path):
    register_thirds(tmp_path / "calls")
    rows = [{"prompt": text, "number": number} for number, text in enumerate(QUESTIONS)]
    gptmesh.train(KEYS, rows, init_from=policy, model_path=tmp_path / "run", train_steps=1)
    [call], expected = calls(tmp_path / "calls"), calls(f"{alone}.calls")[0]
    assert [[turn("user", x)] for x in call["prompts"]] == expected["prompts"]
    assert [[turn("assistant", x)] for x in call["completions"]] == expected["completions"]


def test_held_out_prompts_are_never_trained_on(policy, tmp_path):
    made = train_on_rewards(policy, tmp_path / "run", eval_fraction=0.25)
    held_out = {x.fields["number"] for x in read_prompt_set(str(tmp_path / "run"), "validation")}
    trained = {n for call in made if len(call["number"]) == 12 for n in call["number"]}
    assert len(held_out) == 2 and trained == {*range(8)} - held_out


def distil(policy, teacher, folder, **keys):
    own = {key: value for key, value in KEYS.items() if key not in ("rewards", "grpo_generations")}
    own |= {"objective": "distill", "distill_on_policy": True, "teacher": teacher}
    rows = prompt_rows()
    return gptmesh.train(own, rows, eval_data=rows, init_from=policy, model_path=folder, **keys)


def test_a_student_is_corrected_on_its_own_answers_by_reverse_kl(
    policy, tmp_path, monkeypatch, cli
):
    teacher, made = save_policy(tmp_path / "teacher", "gemma3_text", seed=1, sliding_window=5), []
    usual = LanguageModel.answers

    def recorded(*arguments, **options):
        made.append(list(usual(*arguments, **options)))
        return made[-1]

    monkeypatch.setattr(LanguageModel, "answers", recorded)
    result = distil(policy, teacher, run := tmp_path / "run", train_steps=20)
    models = [transformers.AutoModelForCausalLM.from_pretrained(x) for x in (policy, teacher)]

    def log_probabilities(answers):
        """The student's and the teacher's, at each token of these answers."""
        pairs = [(list(x.question.prompt.ids), x.tokens) for x in answers]
        return (
            torch.cat([x(torch.tensor([p + a])).logits[0, len(p) - 1 : -1] for p, a in pairs])
            .detach()
            .log_softmax(-1)
            for x in models
        )

    ours, theirs = log_probabilities(made[0])
    divergence = (ours.exp() * (ours - theirs)).sum(-1).mean().item()
    assert logged(run, "train")[0]["loss"] == pytest.approx(divergence, abs=1e-5)
    ours, theirs = log_probabilities(made[1])
    tokens = [token for answer in made[1] for token in answer.tokens]
    before = (ours - theirs)[range(len(tokens)), tokens].mean().item()
    assert logged(run, "eval")[0]["loss"] == pytest.approx(before, abs=1e-5)
    assert result.metrics["loss"] < before / 2
    again = json.loads(cli("eval", run, "--json")[1])
    assert again["loss"] == pytest.approx(result.metrics["loss"], abs=1e-5)
    split = tmp_path / "split"
    distil(policy, teacher, split, **on_mesh("x:2,y:2 batch:x,heads:y,vocab:y"))
    expected = curves(run, ["loss"])["loss"][:3]
    np.testing.assert_allclose(curves(split, ["loss"])["loss"], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("keys", "rows", "words"),
    [
        ({"rewards": None}, None, 'needs "rewards"'),
        ({"rewards": "exact_mach"}, None, "exact_match"),
        ({"rewards": "exact_match"}, None, "completion="),
        ({"train_batch_size": 10}, None, 'multiple of "grpo_generations"'),
        ({"gradient_combination": "adasum"}, None, 'Set it to "mean"'),
        ({"init_from": None}, None, 'Set "init_from"'),
        ({"new_tokens": "<a>"}, None, "Fine-tune it on examples first"),
        ({"n_ctx": 20}, None, r"data\[0\]: its prompt has 23 tokens"),
        ({"datasets": "prepared"}, [], "needs rows with prompts"),
        ({}, [], "there is no data"),
        ({}, [{"prompt": "Hi"}, {"prompt": ""}], r"data\[1\]: has an empty prompt"),
        ({"preferred_shape": "text"}, [{"text": "Hi"}], "no prompt to answer"),
    ],
)
def test_what_cannot_be_trained_is_refused_before_any_step(keys, rows, words, policy, tmp_path):
    register_thirds(tmp_path / "calls")
    own = KEYS | {"init_from": policy, "model_path": tmp_path / "run"} | keys
    with pytest.raises(gptmesh.InputError, match=words):
        gptmesh.train(own, prompt_rows() if rows is None else rows)
    assert not (tmp_path / "calls").exists() and not (tmp_path / "run/config.json").exists()


@pytest.mark.parametrize(
    ("keys", "n_rows", "words"),
    [
        ({"grpo_beta": 0.1}, 8, 'trained with "grpo_beta" 0.0'),
        ({"objective": "lm", "best_metric": "loss"}, 8, 'trained with "objective" "grpo"'),
        ({}, 7, "holds other prompts"),
    ],
)
def test_a_run_does_not_go_on_as_another(keys, n_rows, words, alone, tmp_path):
    before = contents(run := shutil.copytree(alone, tmp_path / "run"))
    with pytest.raises(gptmesh.InputError, match=words):
        gptmesh.train(run, prompt_rows()[:n_rows], train_steps=5, **keys)
    assert contents(run) == before


def test_damaged_prompts_are_refused_and_can_be_given_again(alone, tmp_path):
    register_thirds()
    file = shutil.copytree(alone, tmp_path / "run") / "prepared-prompts/train.jsonl"
    file.write_text(file.read_text().replace("Why", "Wry"))
    with pytest.raises(gptmesh.InputError, match="delete it and give the data again"):
        gptmesh.train(tmp_path / "run", train_steps=4)
    file.unlink()
    assert gptmesh.train(tmp_path / "run", prompt_rows(), train_steps=4).steps_taken == 1
