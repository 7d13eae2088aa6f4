"""However a run is told to end, and whichever log fails, its steps are saved."""

import contextlib
import errno
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

import gptmesh
from gptmesh.runs.checkpoints import Checkpoints
from tests.helpers import after_each_step, command, counting_batch, small_config, write_run_inputs
from tests.processes import run_in_job

pytestmark = pytest.mark.usefixtures("uncompiled")


def saved(folder):
    return Checkpoints(str(folder / "run")).steps()


@contextlib.contextmanager
def handled(number, handler):
    earlier = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, earlier)


def send(number):
    assert signal.getsignal(number) != signal.SIG_DFL, "this would kill the tests"
    signal.raise_signal(number)


@pytest.mark.parametrize(
    "names", ["INT", "TERM TERM", "QUIT", "HUP HUP TERM", "USR1", "USR2", "XCPU XCPU"]
)
def test_a_signal_finishes_the_step_saves_and_says_how_to_go_on(names, tmp_path, monkeypatch, cli):
    numbers = [signal.Signals[f"SIG{name}"] for name in names.split()]
    after_each_step(monkeypatch, lambda state: state.step == 2 and list(map(send, numbers)))
    config, text = write_run_inputs(tmp_path, eval_steps=0)
    with handled(numbers[0], signal.SIG_DFL):
        status, output, _ = cli("train", config, "--data", text)
        assert signal.getsignal(numbers[0]) == signal.SIG_DFL
    assert status == 128 + numbers[-1] and f"To go on: gptmesh train {tmp_path / 'run'}" in output
    assert saved(tmp_path) == [3]


def test_a_signal_that_is_ignored_or_has_another_use_ends_nothing(tmp_path, monkeypatch):
    heard, numbers = [], (signal.SIGHUP, signal.SIGINT, signal.SIGUSR1)
    after_each_step(monkeypatch, lambda state: state.step == 2 and list(map(send, numbers)))
    with (
        handled(signal.SIGHUP, signal.SIG_IGN),
        handled(signal.SIGINT, signal.SIG_IGN),
        handled(signal.SIGUSR1, lambda number, _: heard.append(number)),
    ):
        assert gptmesh.train(*write_run_inputs(tmp_path, eval_steps=0)).step == 8
    assert heard == [signal.SIGUSR1]


def test_a_second_ctrl_c_stops_at_once(tmp_path, monkeypatch, cli):
    after_each_step(monkeypatch, lambda s: s.step == 5 and list(map(send, [signal.SIGINT] * 2)))
    config, text = write_run_inputs(tmp_path, eval_steps=0)
    with handled(signal.SIGINT, signal.default_int_handler):
        assert cli("train", config, "--data", text)[0] == 130
    assert saved(tmp_path) == [4]


def test_an_interrupted_run_reports_the_saved_step_and_dates_older_figures(
    tmp_path, monkeypatch, cli
):
    after_each_step(monkeypatch, lambda state: state.step == 6 and send(signal.SIGTERM))
    config, text = write_run_inputs(tmp_path, log_every=5)
    _, output, errors = cli("train", config, "--data", text)
    assert saved(tmp_path) == [4, 7] and "run is at step 7." in output
    assert " at step 5, " in output and "Validation at step 4: loss" in output
    assert ", lr 0.00996, " in errors


class Failing(gptmesh.Hook):
    def __init__(self, kind):
        self._kind = kind

    def after_step(self, state):
        if state.step == 3 and self._kind:
            raise self._kind


@pytest.mark.parametrize(
    "kind", [ZeroDivisionError, OSError, gptmesh.RunError, SystemExit, KeyboardInterrupt]
)
def test_a_failing_hook_does_not_lose_the_steps_before_it(kind, tmp_path):
    with pytest.raises(kind):
        gptmesh.train(*write_run_inputs(tmp_path, eval_steps=0), hooks=[Failing(kind)])
    assert saved(tmp_path) == [3]


def test_an_interrupt_inside_a_step_never_saves_its_weights_as_the_step_before(
    tmp_path, monkeypatch
):
    def interrupt(*_):
        raise KeyboardInterrupt

    class Arm(gptmesh.Hook):
        def before_run(self, context):
            if self._state.step == 2:
                monkeypatch.setattr(self._state, "observe", interrupt)
            return super().before_run(context)

    config = small_config(model_path=str(tmp_path / "run"), n_layer=1, attention_types=None)
    estimator = gptmesh.Estimator(gptmesh.model_fn, {"config": config})
    with contextlib.closing(estimator), pytest.raises(KeyboardInterrupt):
        estimator.train(lambda: [counting_batch(config, 0)] * 5, [Arm()])
    assert saved(tmp_path) == []


def fail_in_the_second_process(folder):
    from gptmesh.cluster.members import find_cluster

    folder, index = Path(folder), find_cluster().index
    try:
        hooks = [Failing(OSError if index else None)]
        outcome = gptmesh.train(folder / "model.json", folder / "text.txt", hooks=hooks).stop_reason
    except OSError:
        outcome = "raised"
    (folder / f"outcome-{index}").write_text(outcome)


@pytest.mark.slow
def test_a_hook_that_fails_in_one_process_has_the_whole_job_save(tmp_path):
    write_run_inputs(tmp_path, mesh_shape="x:2", layout="batch:x", eval_steps=0, train_steps=2)
    # The job resumes on another schedule, so that its ranks also compare the rates.
    gptmesh.train(tmp_path / "model.json", tmp_path / "text.txt")
    write_run_inputs(tmp_path, mesh_shape="x:2", layout="batch:x", eval_steps=0, lr=0.02)
    run_in_job(2, fail_in_the_second_process, tmp_path)
    outcomes = [(tmp_path / f"outcome-{index}").read_text() for index in (0, 1)]
    assert saved(tmp_path) == [2, 3] and outcomes == ["a hook failed in process 1", "raised"]


def test_logs_that_cannot_be_written_get_one_warning_each(tmp_path, monkeypatch, caplog):
    from gptmesh.runs.journal import EventWriter

    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def spoil(state):
        if state.step == 1:
            monkeypatch.setattr(EventWriter, "_write", full)
            os.remove(tmp_path / "run/metrics.jsonl")
            for name in ("metrics.jsonl", "samples.jsonl"):
                (tmp_path / "run" / name).mkdir()

    after_each_step(monkeypatch, spoil)
    inputs = write_run_inputs(tmp_path, eval_steps=0, sample_every=4, sample_tokens=1)
    assert gptmesh.train(*inputs).step == 8 and saved(tmp_path) == [4, 8]
    for name in ("metrics.jsonl", "samples.jsonl", "events"):
        assert caplog.text.count(f"{name}: cannot be written") == 1
    shutil.rmtree(tmp_path / "run/events")
    (tmp_path / "run/events").touch()
    assert gptmesh.train(*inputs, train_steps=9, sample_every=None).steps_taken == 1


@pytest.mark.slow
@pytest.mark.parametrize("output", ["closed pipe", "/dev/full"])
def test_a_run_goes_on_when_its_output_cannot_be_written(output, tmp_path):
    config, text = write_run_inputs(tmp_path, eval_steps=0)
    if output == "closed pipe":
        reader, descriptor = os.pipe()
        os.close(reader)
    elif os.path.exists(output):
        descriptor = os.open(output, os.O_WRONLY)
    else:
        pytest.skip(f"there is no {output}")
    arguments = command("train", config, "--data", text)
    environment = os.environ | {"GPTMESH_ANNOUNCE_AFTER": "0", "PYTHONUNBUFFERED": ""}
    status = subprocess.call(arguments, stdout=descriptor, stderr=descriptor, env=environment)
    os.close(descriptor)
    assert status == 0 and saved(tmp_path) == [4, 8]
