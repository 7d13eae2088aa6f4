import errno
import itertools
import json
import os
import time
from types import SimpleNamespace

import numpy as np
import pytest

import gptmesh
from gptmesh import storage
from gptmesh.cluster.job import ONE_PROCESS
from gptmesh.data import prepare
from gptmesh.estimator.hooks import base
from gptmesh.estimator.hooks.state import TrainState
from gptmesh.evaluator import validation
from gptmesh.runs.checkpoints import Checkpoints
from gptmesh.training.hooks import log
from gptmesh.training.hooks.evaluation import EvaluationHook, extra_evaluation_steps
from tests.helpers import TEXT, StopAt, after_each_step, logged, stored_arrays, write_run_inputs

pytestmark = pytest.mark.usefixtures("uncompiled")


def steps(run, split):
    return [line["step"] for line in logged(run, split)]


def test_each_action_keeps_its_period_and_the_last_step_gets_them_all(tmp_path):
    class Mine(gptmesh.PeriodicHook):
        def act(self, state):
            seen.append((state.step, state.evaluation is not None))

    seen, run = [], tmp_path / "run"
    periods = {"log_every": 2, "eval_every": 3, "sample_every": 5, "steps_per_checkpoint": 4}
    inputs = write_run_inputs(tmp_path, **periods, train_steps=7, log_grads=True, sample_tokens=3)
    gptmesh.train(*inputs, hooks=[Mine(gptmesh.Every(steps=5))], gradient_clipping=1e-6)
    assert (steps(run, "train"), steps(run, "eval")) == ([2, 4, 6, 7], [3, 6, 7])
    samples = (run / "samples.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in samples] == [5, 7]
    assert Checkpoints(str(run)).steps() == [4, 7] and seen == [(5, False), (7, True)]
    line, weights = logged(run, "train")[-1], stored_arrays(run)
    assert line["weight_norm/wte"] == pytest.approx(np.linalg.norm(weights["wte"]), rel=1e-5)
    for kind in ("grad_norm", "weight_norm"):
        parts = [value for name, value in line.items() if name.startswith(f"{kind}/")]
        assert np.linalg.norm(parts) == pytest.approx(line[kind], rel=1e-5)
    assert line["clipped_share"] == 1 and line["memory_bytes"] > 2**20
    assert 0 <= line["data_wait_share"] < 1 < line["tokens_per_second"] < line["flops_per_second"]


def test_the_time_that_a_line_takes_is_in_no_lines_speed(tmp_path, monkeypatch):
    """The clock moves a second with each step, and by minutes whenever the norms are taken."""
    clock, norms = SimpleNamespace(now=0), TrainState.weight_norms

    def slow_norms(state):
        clock.now += 60 * state.step
        return norms(state)

    class Tick(gptmesh.Hook):
        def after_step(self, state):
            clock.now += 1

    for module in (base, log):
        own = SimpleNamespace(**vars(time) | {"perf_counter": lambda: clock.now})
        monkeypatch.setattr(module, "time", own)
    monkeypatch.setattr(TrainState, "weight_norms", slow_norms)
    gptmesh.train(*write_run_inputs(tmp_path, log_every=2, eval_steps=0), hooks=[Tick()])
    speeds = [line["tokens_per_second"] for line in logged(tmp_path / "run", "train")]
    assert speeds[1:] == [4 * 16] * 3


def test_a_short_run_validates_four_times_and_ends_with_the_same_weights(tmp_path, monkeypatch):
    """Each validation is worse than the last, which would use up any patience."""
    score, worse = validation.Validation.__call__, itertools.count()
    monkeypatch.setattr(
        validation.Validation, "__call__", lambda self: score(self) | {"loss": next(worse)}
    )
    keys = {"train_steps": 14, "steps_per_checkpoint": 100, "early_stopping_patience": 1}
    keys |= {"res_dropout": 0.1}
    gptmesh.train(*write_run_inputs(tmp_path / "a", **keys), hooks=[Interrupt(5)])
    result = gptmesh.train(tmp_path / "a/run")
    gptmesh.train(*write_run_inputs(tmp_path / "b", **keys, eval_every=100))
    assert steps(tmp_path / "a/run", "eval") == [4, 7, 11, 14] and result.stop_reason is None
    assert steps(tmp_path / "b/run", "eval") == [14]
    np.testing.assert_equal(stored_arrays(tmp_path / "a/run"), stored_arrays(tmp_path / "b/run"))


@pytest.mark.parametrize(
    ("keys", "rows", "expected"),
    [
        ({"train_steps": 30}, 1, [8, 15, 23]),
        ({"train_steps": 120}, 1, [34, 67]),
        ({"train_steps": 200}, 1, [50, 150]),
        ({"train_steps": 300}, 1, []),
        ({"train_steps": 5}, 1, [3]),
        ({"train_steps": 30, "eval_steps": 99, "init_from": "base"}, 10**12, [8, 15, 23]),
        ({"train_steps": 30}, 20, [10, 20]),
        ({"train_steps": 30}, 10**12, []),
        ({"train_steps": 30, "eval_steps": 3}, 10**12, [8, 15, 23]),
        ({"train_steps": 30, "eval_every_secs": 60}, 1, []),
        ({"train_steps": 30, "eval_tasks": ["lambada"], "lambada_path": "a"}, 1, []),
    ],
)
def test_only_a_short_run_with_a_cheap_validation_gets_extra_ones(keys, rows, expected):
    class Corpus:
        eval_sets = ("only",)

        def eval_batches(self, name, size):
            return (SimpleNamespace(tokens=range(size)) for _ in range(rows // size))

    sizes = {"train_batch_size": 2, "eval_batch_size": 1, "steps_per_checkpoint": 100}
    assert sorted(extra_evaluation_steps(gptmesh.Config(**sizes, **keys), Corpus())) == expected


@pytest.mark.parametrize(("n_answers", "expected"), [(15, [8, 15, 23]), (30, [15]), (31, [])])
def test_answers_count_towards_a_validations_cost(n_answers, expected):
    config = gptmesh.Config(train_steps=30, train_batch_size=2, eval_tasks=["answers"])
    assert sorted(extra_evaluation_steps(config, None, n_answers)) == expected


class Interrupt(StopAt):
    """Stops as a signal does, so that the step is not the run's last."""

    def after_step(self, state):
        super().after_step(state)
        state.interrupted = bool(state.stop_reason)


def test_a_period_in_seconds_counts_from_its_last_turn(monkeypatch):
    now = [0]
    monkeypatch.setattr(base.time, "monotonic", lambda: now[0])
    every, due = gptmesh.Every(seconds=10), []
    for now[0] in (4, 9, 11, 20, 21):
        due.append(every.due(1))
    assert due == [False, False, True, False, True]


def test_early_stopping_best_and_its_export_survive_a_resume(tmp_path, monkeypatch):
    scripted = {1: 0.1, 2: 0.5, 3: 0.55, 4: 0.2, 5: 0.3}
    original = EvaluationHook.act

    def act(hook, state):
        monkeypatch.setattr(
            validation.Validation, "__call__", lambda _: {"accuracy": scripted[state.step]}
        )
        original(hook, state)

    monkeypatch.setattr(EvaluationHook, "act", act)
    run, stopping = (
        tmp_path / "run",
        {"early_stopping_patience": 3, "early_stopping_min_delta": 0.1},
    )
    keys = {
        "eval_every": 1,
        "best_metric": "accuracy",
        "export_on_best": "hf",
        "keep_checkpoints": 1,
    }
    gptmesh.train(*write_run_inputs(tmp_path, **stopping, **keys), hooks=[StopAt(3)])
    at_best = stored_arrays(run)["wte"]
    result = gptmesh.train(run)
    assert result.step == 5
    assert result.stop_reason == "token accuracy has not improved in 3 evaluations"
    assert gptmesh.train(run).steps_taken == 0
    assert Checkpoints(str(run)).steps() == [5] and Checkpoints(str(run), "best").steps() == [3]
    np.testing.assert_array_equal(
        Checkpoints(str(run), "best").latest(ONE_PROCESS).read("wte"), at_best
    )
    assert sorted(os.listdir(run / "best-export")) == ["best.json", "step-3"]
    assert (run / "best-export/step-3/model.safetensors").exists()


def test_a_nan_never_reaches_a_checkpoint_and_the_last_good_one_survives(
    tmp_path, monkeypatch, cli
):
    def poison(state):
        if state.step == 2:
            state.wait_for_saves()
            [part] = state._store.variables["ln_f/g"].slices
            # Finite, so that it can be saved, but the logits overflow.
            state.session.run(part.variable.initializer, {part.value_to_load: np.full(16, 3e38)})

    after_each_step(monkeypatch, poison)
    keys = {
        "steps_per_checkpoint": 1,
        "keep_checkpoints": 2,
        "max_skipped_steps": 4,
        "eval_steps": 0,
    }
    config, text = write_run_inputs(tmp_path, **keys)
    status, _, errors = cli("train", config, "--data", text)
    run = tmp_path / "run"
    assert status == 1 and "up to step 6" in errors and f"{run}/checkpoints/step-2." in errors
    assert [line["skipped_steps"] for line in logged(run, "train")] == [0, 0, 1, 2, 3, 4]
    assert logged(run, "train")[2]["loss"] is None and Checkpoints(str(run)).steps() == [1, 2]
    assert all(np.isfinite(array).all() for array in stored_arrays(run).values())


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_failing_disk_stops_the_run_with_one_line_and_spares_earlier_checkpoints(
    code, tmp_path, monkeypatch, cli
):
    def sync(file):
        if "step-4" in file.name:
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(storage, "sync", sync)
    config, text = write_run_inputs(
        tmp_path, steps_per_checkpoint=2, eval_steps=0, keep_checkpoints=1
    )
    status, _, errors = cli("train", config, "--data", text)
    assert status == 1 and f"step-4: {os.strerror(code)}" in errors.splitlines()[-1]
    checkpoints = Checkpoints(str(tmp_path / "run"))
    assert checkpoints.begun_steps() == [2] and checkpoints.latest(ONE_PROCESS).step == 2


def test_a_mixture_in_remote_folders_trains_resumes_and_has_figures_for_each_set(tmp_path):
    config, text = write_run_inputs(tmp_path, model_path="memory://remote/run")
    prepare([text], "memory://remote/cats", "bytes", 0.2)
    text.write_text(TEXT.upper() * 2, "utf-8")
    prepare([text], "memory://remote/loud", "bytes", 0.2)
    gptmesh.train(
        config, hooks=[StopAt(3)], datasets=["memory://remote/cats", "memory://remote/loud"]
    )
    assert gptmesh.train("memory://remote/run").steps_taken == 5
    last = json.loads(storage.read_bytes("memory://remote/run/metrics.jsonl").splitlines()[-1])
    parts = [(last[f"{name}/loss"], last[f"{name}/tokens"]) for name in ("cats", "loud")]
    assert parts[0] != parts[1]
    assert last["loss"] == pytest.approx(sum(loss * n for loss, n in parts) / last["tokens"])
    assert gptmesh.load("memory://remote/run", "best").score("cat")["tokens"] == 3


@pytest.mark.usefixtures("native_kernels")
def test_a_profile_names_the_fused_operations(tmp_path, cli):
    config, text = write_run_inputs(tmp_path, eval_steps=0)
    status, _, errors = cli("train", config, "--data", text, "--profile")
    events = json.loads((tmp_path / "run/profile.json").read_text())["traceEvents"]
    assert status == 0 and "Costliest operations" in errors
    assert "dense_weight_gradient/matmul" in {event["name"] for event in events}
