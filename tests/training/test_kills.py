"""Real processes, killed with SIGKILL."""

import json
import random
import time

import pytest

from gptmesh.runs.checkpoints import Checkpoints
from tests.forked import start, status_of
from tests.helpers import (
    DROPOUT,
    assert_same_bits,
    logged,
    stored_arrays,
    write_run_inputs,
)
from tests.sizes import sized


def wait_until(condition, process):
    deadline = time.monotonic() + 600
    while not condition():
        assert process.is_alive() and time.monotonic() < deadline
        time.sleep(0.001)


def kill(process):
    process.kill()
    assert status_of(process) == -9


@pytest.mark.parametrize("kills", sized(slow=[4], release=[50]))
def test_a_run_killed_at_random_moments_ends_with_the_same_bits_and_losses(kills, tmp_path):
    keys = DROPOUT | {"n_embd": 128, "train_steps": 100 + 20 * kills, "steps_per_checkpoint": 3}
    keys |= {"keep_checkpoints": 2, "eval_steps": 0}
    config, text = write_run_inputs(tmp_path / "unbroken", **keys)
    assert status_of(start("train", config, "--data", text)) == 0
    config, text = write_run_inputs(tmp_path / "killed", **keys)
    run, unbroken = tmp_path / "killed/run", tmp_path / "unbroken/run"
    checkpoints, generator = Checkpoints(str(run)), random.Random(0)
    for number in range(kills):
        (run / ".lock").unlink(missing_ok=True)  # A new one shows that the next has started.
        last, process = (
            max(checkpoints.begun_steps(), default=0),
            start("train", config, "--data", text),
        )
        if number % 4 == 0:  # While it prepares data, restores or compiles.
            wait_until((run / ".lock").exists, process)
            time.sleep(generator.uniform(0, 0.3))
        else:
            wait_until(lambda last=last: max(checkpoints.begun_steps(), default=0) > last, process)
            time.sleep(generator.uniform(0, 0.08) if number % 2 == 0 else 0)
        kill(process)
    assert status_of(start("train", config, "--data", text)) == 0
    assert_same_bits(stored_arrays(run), stored_arrays(unbroken))
    found, expected = (
        [(x["step"], x["loss"]) for x in logged(r, "train")] for r in (run, unbroken)
    )
    assert found == expected


@pytest.mark.slow
def test_trainer_and_evaluator_each_killed_once_agree_with_one_off_evaluations(tmp_path, cli):
    # So little text is soon learnt by heart, which makes an early step the best.
    keys = {"train_steps": 600, "steps_per_checkpoint": 200, "eval_steps": 0, "log_every": 100}
    config, text = write_run_inputs(tmp_path, **keys)
    text.write_text("".join(random.Random(0).choices("abcdefgh", k=400)))
    run, scores = tmp_path / "run", tmp_path / "run/evaluator/metrics.jsonl"
    train, watch = ("train", config, "--data", text), ("eval", config, "--watch")
    trainer, evaluator = start(*train), start(*watch)
    try:
        wait_until(Checkpoints(str(run)).steps, trainer)
        kill(trainer)
        wait_until(scores.exists, evaluator)
        kill(evaluator)
        trainer, evaluator = start(*train), start(*watch)
        assert (status_of(trainer), status_of(evaluator)) == (0, 0)
    finally:
        trainer.kill()
        evaluator.kill()
    assert [line["step"] for line in logged(run, "eval", scores)] == [200, 400, 600]
    one_off = [json.loads(cli("eval", run, "--step", n, "--json")[1]) for n in (200, 400, 600)]
    best = json.loads(cli("eval", run, "--step", "best", "--json")[1])
    assert best == min(one_off, key=lambda metrics: metrics["loss"]) and best["step"] < 600
