"""Real processes agree with one. Each job runs many cases, since starting one is slow."""

import contextlib
import dataclasses
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import gptmesh
from gptmesh.cluster.job import ONE_PROCESS
from gptmesh.cluster.members import find_cluster
from gptmesh.mesh.xla import without_xla
from gptmesh.runs.checkpoints import Checkpoints
from tests.helpers import (
    DROPOUT,
    StopAt,
    assert_all_close,
    counting_batch,
    logged,
    on_mesh,
    small_config,
    stored_arrays,
    write_run_inputs,
)
from tests.processes import InRank, outcomes, record, run_in_job

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("uncompiled")]

KEYS = DROPOUT | {
    **{"n_head": 4, "train_batch_size": 8, "train_steps": 20, "steps_per_checkpoint": 10},
    **{"lr": 0.004, "epsilon": 1e-6, "gradient_clipping": 0.5, "compare_replicas_every": 5},
    # Of three prompts on two or four replicas, and past the end of the context.
    **{"predict_steps": 1, "sample_prompts": ["The", "", "a cat"], "sample_tokens": 24},
    **{"eval_batch_size": 3, "predict_batch_size": 3},
}
MICROBATCHES = {"tokens_per_mb_per_replica": 32}
JOBS = {
    "two": {
        "batch": on_mesh("x:2 batch:x"),
        "heads": on_mesh("x:2 heads:x,vocab:x,intermediate_expanded:x") | MICROBATCHES,
        "embd": on_mesh("x:2 embd:x,memory_length:x") | {"recompute_grad": True},
        "sequence": on_mesh("x:2 sequence:x"),
        "split weights": on_mesh("x:2 batch:x") | {"split_weights": True} | MICROBATCHES,
    },
    "four": {
        "batch": on_mesh("x:4 batch:x"),
        "heads": on_mesh("x:4 heads:x"),
        "2x2": on_mesh("x:2,y:2 batch:x,heads:y,vocab:y") | MICROBATCHES,
    },
    "two of two devices": {
        "2x2": on_mesh("x:2,y:2 batch:y,embd:x") | {"split_slots": True},
        "vocab": on_mesh("x:4 vocab:x,features_per_head:x"),
    },
}


def train(folder, name, hooks=(), text="text.txt", **keys):
    folder = Path(folder)
    with without_xla():
        return gptmesh.train(
            folder / "model.json", folder / text, hooks=hooks, model_path=folder / name, **keys
        )


def nudge_one_weight(state):
    [part] = state._store.variables["ln_f/g"].slices
    value = state.session.run(part.variable)
    value[3] = np.nextafter(value[3], np.float32(2))
    state.session.run(part.variable.initializer, {part.value_to_load: value})


def each_process(folder, job):
    for name, keys in JOBS[job].items():
        train(folder, f"{job}/{name}", **keys)
    if job == "four":
        train(folder, "one then four", mesh_shape=None)
        train(folder, "four then one", [StopAt(10)], **JOBS[job]["2x2"])
    if job == "two":
        mishaps(folder, JOBS[job]["batch"] | {"eval_steps": 0, "predict_steps": 0})
        if find_cluster().index == 1:
            record(folder, "own", lambda: own_estimators_loss(Path(folder, "own in a rank")))


def own_estimators_loss(model_path):
    """On a mesh of another size than the job's, and with a "job" of the user's own."""
    config = small_config(model_path=str(model_path), **on_mesh("x:4 batch:x"))
    params, batches = {"config": config, "job": "mine"}, [counting_batch(config, 0)]
    with contextlib.closing(gptmesh.Estimator(gptmesh.model_fn, params)) as estimator:
        return estimator.train(lambda: batches).evaluate(lambda: batches)["loss"]


def mishaps(folder, keys):
    index = find_cluster().index
    signal.signal(signal.SIGTERM, lambda *_: None)
    clocks = {"log_every": 100, "log_every_secs": 0.01, "checkpoint_every_secs": 0.03}
    cases = {
        "config": {"lr": 0.1 + index},
        "data": {"text": ["text.txt", "other.txt"][index]},
        "nudged": {"hooks": [InRank(1, 12, nudge_one_weight)]},
        "unchecked": {
            "hooks": [InRank(1, 12, nudge_one_weight)],
            **{"compare_replicas_every": 100, "steps_per_checkpoint": 5},
        },
        "signal": {"hooks": [InRank(1, 6, lambda _: os.kill(os.getpid(), signal.SIGTERM))]},
        "asked": {"hooks": [InRank(1, 3, lambda state: state.request_save())]},
        "clocks": clocks | {"eval_steps": 1, "eval_every_secs": 0.02},
    }
    for name, changes in cases.items():
        record(
            folder, name, lambda n=name, c=changes: dataclasses.asdict(train(folder, n, **keys | c))
        )


@pytest.fixture(scope="module")
def folder(tmp_path_factory, uncompiled):
    folder = tmp_path_factory.mktemp("processes")
    _, text = write_run_inputs(folder, **KEYS)
    (folder / "other.txt").write_text(text.read_text("utf-8").replace("cat", "cow"), "utf-8")
    train(folder, "one")
    shutil.copytree(folder / "one", folder / "one then four")
    shutil.rmtree(folder / "one then four/checkpoints/step-20")
    return folder


@pytest.fixture(scope="module")
def after(folder):
    """The folder, once a job has run in it."""
    results = {}

    def run(job):
        if job not in results:
            results[job] = None
            results[job] = run_in_job(4 if job == "four" else 2, each_process, folder, job)
        assert results[job], "the job failed in an earlier test"
        return folder

    return run


def assert_same_run(run, expected):
    for split, name in (
        ("train", "loss"),
        ("train", "grad_norm"),
        ("train", "weight_norm"),
        ("eval", "loss"),
    ):
        found, wanted = ({x["step"]: x[name] for x in logged(r, split)} for r in (run, expected))
        assert found == pytest.approx(wanted, abs=1e-4), (split, name)
    assert [line["step"] for line in logged(run, "train")] == list(range(1, 21))
    assert_all_close(stored_arrays(run), stored_arrays(expected), rtol=0, atol=1e-4)
    assert (run / "samples.jsonl").read_text() == (expected / "samples.jsonl").read_text()
    best, wanted = (Checkpoints(str(r), "best").latest(ONE_PROCESS) for r in (run, expected))
    np.testing.assert_allclose(best.read("wte"), wanted.read("wte"), rtol=0, atol=1e-4)


@pytest.mark.parametrize(("job", "name"), [(job, name) for job in JOBS for name in JOBS[job]])
def test_processes_do_not_change_the_answer(after, job, name):
    folder = after(job)
    assert_same_run(folder / job / name, folder / "one")


def test_each_slice_is_saved_once_and_every_process_takes_a_share(after):
    folder = after("four")
    [whole] = (folder / "one/checkpoints/step-20").glob("*.bin")
    for name in JOBS["four"]:
        parts = [
            x.stat().st_size
            for x in (folder / "four" / name).glob("*/step-20/arrays-*")
            if "best" not in x.parts
        ]
        assert len(parts) == 4 and all(parts) and sum(parts) == whole.stat().st_size


def test_a_checkpoint_of_one_process_resumes_on_four_and_the_reverse(after):
    folder = after("four")
    assert gptmesh.load_config(str(folder / "one then four")).n_devices == 4
    assert_same_run(folder / "one then four", folder / "one")
    assert train(folder, "four then one").steps_taken == 10
    assert_same_run(folder / "four then one", folder / "one")


def test_different_configs_are_refused(after):
    folder = after("two")
    first, second = outcomes(folder, "config")
    assert first == second
    assert first.startswith('InputError: processes 0 and 1 differ in "lr": 0.1 and 1.1.')
    assert not (folder / "config").exists()


def test_different_data_is_refused(after):
    first, second = outcomes(after("two"), "data")
    assert first == second and first.startswith("InputError") and "their data" in first


def test_a_replica_that_is_changed_by_one_bit_stops_the_run(after):
    folder = after("two")
    first, second = outcomes(folder, "nudged")
    assert first == second and first.startswith("RunError: step 15: processes 0 and 1")
    assert '"ln_f/g"' in first
    assert Checkpoints(str(folder / "nudged")).steps() == [10]


def test_replicas_that_differ_are_never_saved(after):
    folder = after("two")
    assert outcomes(folder, "unchecked")[0].startswith("RunError: step 15")
    assert Checkpoints(str(folder / "unchecked")).steps() == [5, 10]


def test_what_one_process_asks_for_happens_in_all(after):
    folder = after("two")
    first, second = outcomes(folder, "signal")
    assert first == second and (first["step"], first["signal"]) == (7, signal.SIGTERM)
    assert Checkpoints(str(folder / "signal")).steps() == [7]
    assert Checkpoints(str(folder / "asked")).steps() == [3, 10, 20]


def test_periods_in_seconds_keep_the_processes_in_step(after):
    folder = after("two")
    assert len(logged(folder / "clocks", "eval")) > 2
    assert_all_close(stored_arrays(folder / "clocks"), stored_arrays(folder / "asked"), rtol=0)


def test_a_users_estimator_runs_alone_in_a_process_that_has_joined_a_job(after):
    folder = after("two")
    assert outcomes(folder, "own") == [pytest.approx(own_estimators_loss(folder / "own"), abs=1e-4)]
