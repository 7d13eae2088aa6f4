"""A machine with GPUs, as a stand-in for nvidia-smi describes it."""

import os

import pytest

from gptmesh.cli import job, train
from gptmesh.cluster import gpus, sessions
from gptmesh.runtime import tf
from gptmesh.tf_private import op_determinism_is_on
from tests.helpers import write_run_inputs


@pytest.fixture
def eight_gpus(monkeypatch, tmp_path):
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\n" + "echo 81559, NVIDIA H100\n" * 8)
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(gpus, "_DRIVER_FILES", [tool])
    monkeypatch.setenv(gpus.VISIBLE, "")  # So that what a command sets is undone.
    monkeypatch.delenv(gpus.VISIBLE)
    monkeypatch.setattr(gpus, "_count_in_tensorflow", lambda: 0)
    gpus._warn_once_of_unusable.cache_clear()


def test_a_gpu_that_tensorflow_cannot_use_is_warned_of_once(eight_gpus, caplog, cli):
    assert [gpus.count_gpus(), gpus.count_gpus()] == [0, 0]
    [warning] = caplog.messages
    assert "NVIDIA H100" in warning and f"tensorflow[and-cuda]=={tf.__version__}" in warning
    assert "CPU (TensorFlow cannot use: NVIDIA H100)" in cli("info")[1]


def test_a_failure_to_count_the_gpus_is_warned_of(eight_gpus, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(gpus.sys, "executable", str(tmp_path / "no-python"))
    monkeypatch.setattr(gpus, "_count_apart", gpus._count_apart.__wrapped__)
    assert gpus.visible_gpus() == []
    [warning] = caplog.messages
    assert "failed to count" in warning and "gptmesh info" in warning


@pytest.mark.parametrize("hidden", ["", "-1", "none", "8"])
def test_a_hidden_gpu_is_not_warned_of(hidden, eight_gpus, monkeypatch, caplog):
    monkeypatch.setenv(gpus.VISIBLE, hidden)
    assert gpus.count_gpus() == 0 and not caplog.messages


@pytest.mark.parametrize(
    ("words", "processes", "visible"),
    [
        ("llama_1B", 8, "0,1,2,3,4,5,6,7"),
        ("gpt2_small --set mesh_shape=null --set layout=null --gpu_ids 5 2", 2, "5,2"),
        ("TINY --set mesh_shape=null", 1, "0"),
        ("TINY --set mesh_shape=x:4 --set layout=batch:x", 4, "0,1,2,3"),
        ("TINY --gpu_ids none", 1, "-1"),
    ],
)
def test_train_starts_a_process_for_each_gpu_that_is_worth_using(
    words, processes, visible, eight_gpus, monkeypatch, tmp_path, cli
):
    def count_visible(listed):
        return 8 if listed is None else len(listed.split(","))

    started = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gpus, "_count_apart", count_visible)
    monkeypatch.setattr(train, "launch_command", lambda _, count: started.append(count))
    monkeypatch.setattr(train, "_run_here", lambda _: started.append(1))
    config, _ = write_run_inputs(tmp_path)
    status, _, errors = cli("train", *words.replace("TINY", str(config)).split())
    assert (status, started, os.environ[gpus.VISIBLE]) == (0, [processes], visible), errors


@pytest.mark.parametrize(
    ("flags", "processes"), [("", 8), ("--gpu_ids 5 2", 2), ("--gpu_ids 5", 1)]
)
def test_doctor_starts_a_process_for_each_gpu(flags, processes, eight_gpus, monkeypatch, cli):
    started = []
    monkeypatch.setattr(gpus, "_count_apart", lambda x: len(x.split(",")) if x else 8)
    monkeypatch.setattr(job, "launch_command", lambda _, count: started.append(count))
    monkeypatch.setattr(job, "_examine_here", lambda _: started.append(1))
    assert (cli("doctor", *flags.split())[0], started) == (0, [processes])


def test_a_mesh_beyond_the_gpus_is_refused_before_the_data_is_prepared(
    eight_gpus, monkeypatch, tmp_path, cli
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gpus, "_count_apart", lambda _: 1)
    monkeypatch.setattr(gpus, "_count_in_tensorflow", lambda: 1)
    status, _, errors = cli("train", "llama_1B", "--data", "never-read.txt")
    assert status == 2 and "has 1 visible GPU. Add --set mesh_shape=null" in errors


@pytest.mark.parametrize("tf32", [False, True])
def test_determinism_and_tf32_are_set_only_during_our_own_calls(tf32):
    def switches():
        return [op_determinism_is_on(), tf.config.experimental.tensor_float_32_execution_enabled()]

    settings = tf.compat.v1.ConfigProto(device_count={"CPU": 1, "GPU": 1})
    with tf.Graph().as_default() as graph:
        during = tf.numpy_function(switches, [], [tf.bool, tf.bool])
        failing = tf.debugging.check_numerics(float("nan"), "")
    with sessions.new_session("", graph, settings, tf32) as session:
        assert session.run(during) == [True, tf32]
        with pytest.raises(tf.errors.InvalidArgumentError):
            session.run(failing)
        assert switches() == [False, True]  # TensorFlow's defaults.
