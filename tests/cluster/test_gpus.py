"""Which engine and devices a machine gets. Its nvidia-smi, and JAX's count, are made up."""

import importlib.util
import json
import os

import pytest

from gptmesh.cluster import engine, gpus
from gptmesh.cluster.engine import Accelerators, accelerators, engine_name

COUNTED = gpus._counted.__wrapped__


@pytest.fixture
def jax_sees(monkeypatch):
    """The number of each platform's devices, for a test to fill in."""

    def counted(platform, visible):
        listed = visible.split(",") if visible and platform == "cuda" else None
        return len(listed) if listed and found.get(platform) else found.get(platform, 0)

    found, find_spec = {}, importlib.util.find_spec
    monkeypatch.setattr(gpus, "_counted", counted)
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda x, *more: "tpu" in found if x == "libtpu" else find_spec(x, *more),
    )
    monkeypatch.delenv(engine.VARIABLE, raising=False)
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.setenv(gpus.VISIBLE, "")  # So that what a command sets is undone.
    monkeypatch.delenv(gpus.VISIBLE)
    return found


@pytest.fixture
def eight_gpus(jax_sees, monkeypatch, tmp_path):
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\n" + "echo 81559, NVIDIA H100\n" * 8)
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(gpus, "_DRIVER_FILES", [tool])
    monkeypatch.chdir(tmp_path)
    gpus.warn_once_of_unusable.cache_clear()


@pytest.mark.parametrize(("capability", "has_it"), [("7.5", False), ("12.0", True)])
def test_gpus_have_bfloat16_from_ampere_on(capability, has_it, eight_gpus, tmp_path):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho 8.0\necho {capability}\n")
    assert gpus.gpus_have_bfloat16() == has_it


def test_a_gpu_that_jax_cannot_use_is_warned_of_once(eight_gpus, caplog, cli):
    assert [gpus.count_gpus(), gpus.count_gpus()] == [0, 0]
    [warning] = caplog.messages
    assert "NVIDIA H100" in warning and 'pip install -e ".[cuda]"' in warning
    assert "CPU (JAX cannot use: NVIDIA H100)" in cli("info")[1]


@pytest.mark.parametrize("hidden", ["", "-1", "none", "8"])
def test_a_hidden_gpu_is_not_warned_of(hidden, eight_gpus, monkeypatch, caplog):
    monkeypatch.setenv(gpus.VISIBLE, hidden)
    assert gpus.count_gpus() == 0 and not caplog.messages


def test_a_tpu_that_cannot_be_opened_is_warned_of(jax_sees, caplog):
    jax_sees["tpu"] = 0
    gpus.warn_once_of_unusable.cache_clear()
    assert accelerators() == Accelerators() and 'pip install -e ".[tpu]"' in caplog.text


def test_jax_platforms_can_rule_accelerators_out(eight_gpus, jax_sees, monkeypatch, caplog):
    jax_sees.update(cuda=8, tpu=4)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert engine_name() == "tensorflow" and not caplog.messages


def test_a_jax_that_is_too_old_has_no_devices(monkeypatch):
    monkeypatch.setattr(gpus.importlib.metadata, "version", lambda _: "0.6.2")
    assert COUNTED("cpu", None) == 0


def test_another_process_counts_the_devices_and_a_failure_counts_none(
    xla_engine, monkeypatch, tmp_path
):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "3")
    assert COUNTED("cpu", None) == 3
    monkeypatch.setattr(gpus.sys, "executable", str(tmp_path / "no-python"))
    assert COUNTED("cpu", None) == 0


@pytest.mark.parametrize(
    ("found", "asked", "expected", "devices"),
    [
        ({}, "", "tensorflow", Accelerators()),
        ({}, "xla", "xla", Accelerators()),
        ({"cuda": 8}, "", "xla", Accelerators("gpu", 8)),
        ({"tpu": 4}, "", "xla", Accelerators("tpu", 4)),
        ({"cuda": 8, "tpu": 4}, "tensorflow", "tensorflow", Accelerators()),
    ],
)
def test_accelerators_choose_the_engine_unless_the_user_does(
    found, asked, expected, devices, eight_gpus, jax_sees, monkeypatch, cli
):
    jax_sees.update(found)
    monkeypatch.setenv(engine.VARIABLE, asked)
    assert (engine_name(), accelerators()) == (expected, devices)
    facts = json.loads(cli("info", "--json")[1])
    assert (facts["engine"], len(facts["devices"])) == (expected, 1 + devices.number)


@pytest.mark.parametrize(
    ("asked", "words", "message"),
    [
        ("jax", "info", 'GPTMESH_ENGINE: "jax" is no engine'),
        ("tensorflow", "train llama_1B --gpu_ids 0", "runs on the processor alone"),
        ("tensorflow", "launch --processes 2 doctor --gpu_ids 0 1", "runs on the processor alone"),
        ("", "train llama_1B --tpu my-tpu", "Run this command there, with --tpu local"),
        ("", "train llama_1B --tpu grpc://tpu.invalid:8470", "with --tpu local"),
        ("", "train llama_1B --tpu local", "no TPU is found here"),
        ("", "train llama_1B --data never-read.txt --gpu_ids 5", "has 1 visible GPU. Add --set"),
    ],
)
def test_devices_that_cannot_be_had_are_refused_before_any_work(
    asked, words, message, eight_gpus, jax_sees, monkeypatch, cli
):
    jax_sees["cuda"] = 8
    monkeypatch.setenv(engine.VARIABLE, asked)
    status, _, errors = cli(*words.split())
    [line] = errors.splitlines()
    assert status == 2 and message in line


def test_a_tpu_is_not_shared_between_processes(jax_sees, cli):
    jax_sees["tpu"] = 4
    engine.require_tpu("local")
    status, _, errors = cli("launch", "--processes", 2, "doctor")
    assert status == 2 and "a TPU is driven by one process" in errors


@pytest.mark.parametrize(
    ("flags", "visible", "count"), [("", None, 8), ("--gpu_ids 5 2", "5,2", 2)]
)
def test_train_drives_all_the_chosen_gpus_from_its_own_process(
    flags, visible, count, eight_gpus, jax_sees, monkeypatch, cli
):
    from gptmesh.training import trainer

    def train(job, *_):
        seen.append((job.size, os.environ.get(gpus.VISIBLE), accelerators().number))
        raise KeyboardInterrupt

    seen, jax_sees["cuda"] = [], 8
    monkeypatch.setattr(trainer, "train", train)
    cli("train", "llama_1B", *flags.split())
    assert seen == [(1, visible, count)]
