"""`doctor` on the `xla` engine, where logical devices of the processor play GPUs."""

import jax
import jax.numpy as jnp
import pytest

from gptmesh.cluster.engine import Accelerators
from gptmesh.cluster.job import ONE_PROCESS
from gptmesh.doctor import checkup, correctness, rigs, speed
from gptmesh.doctor.base import Finding
from gptmesh.doctor.cases import CASES
from gptmesh.mesh.simd import SimdMesh
from gptmesh.pjrt import collectives
from gptmesh.pjrt.devices import Devices
from gptmesh.pjrt.linking import LINKED
from tests.doctor.test_checks import assert_plan_takes_the_flags
from tests.processes import launch

pytestmark = pytest.mark.usefixtures("xla_engine")


@pytest.fixture
def pretend(monkeypatch):
    """Only `doctor` believes in these accelerators."""

    def pretend(platform, number):
        for module in (checkup, rigs, speed):
            monkeypatch.setattr(module, "accelerators", lambda: Accelerators(platform, number))

    small = correctness._ATTENTION_SHAPES[0]._replace(length=64)
    monkeypatch.setattr(correctness, "_ATTENTION_SHAPES", [small])
    return pretend


@pytest.mark.release
def test_it_passes_alone(cli, tmp_path):
    status, report, _ = cli("doctor", "--folder", tmp_path)
    assert status == 0 and "Engine: xla" in report and report.count("\nok ") == 5, report
    assert_plan_takes_the_flags(report, cli)


@pytest.mark.release
def test_it_passes_under_launch(cli, tmp_path):
    result = launch(2, "doctor", "--folder", tmp_path, "--min-bandwidth", "1M")
    assert result.returncode == 0 and result.stdout.count("\nok ") == 6, result
    assert "--bandwidth" in assert_plan_takes_the_flags(result.stdout, cli)


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_one_process_measures_all_its_devices(platform, pretend, cli, tmp_path, monkeypatch):
    pretend(platform, 3)
    for name in ("check_operations", "check_layouts"):
        monkeypatch.setattr(checkup, name, lambda job: Finding("fine"))
    monkeypatch.setattr(speed, "_SIDES", [256])
    monkeypatch.setattr(speed, "_ELEMENTS", [2**16])
    status, report, _ = cli("doctor", "--folder", tmp_path, "--min-bandwidth", "1")
    assert status == 0 and "exact and in order on 3 devices" in report, report
    assert ("skipped Attention: cuDNN's does not run" in report) == (platform == "gpu")
    flags = assert_plan_takes_the_flags(report, cli)
    assert flags[:4] == ["--hardware", platform, "--devices", "3"] and "--bandwidth" in flags


def on_second_device(function):
    """Its result is a tenth too large there."""

    def faulty(*arguments, **settings):
        result = function(*arguments, **settings)
        is_second = collectives.device_number(axes=settings.get("axes", [0])) == 1
        return jnp.where(is_second, result * 1.1, result).astype(result.dtype)

    return faulty


@pytest.mark.parametrize(
    ("name", "plant", "problem"),
    [
        (
            "all_gather",
            lambda usual: lambda x, **settings: usual(x, **settings)[::-1],
            "all-gather in float32 gives its parts in the wrong order",
        ),
        ("all_reduce", on_second_device, "all-reduce in bfloat16 gives wrong numbers"),
    ],
)
def test_a_wrong_collective_is_named(name, plant, problem, monkeypatch):
    monkeypatch.setitem(LINKED, name, plant(LINKED[name]))
    problems = correctness.check_collectives(ONE_PROCESS).problems
    assert problem in problems and "reduce-scatter" not in str(problems)


def plant_permute(monkeypatch, change_pairs):
    usual = SimdMesh.permute

    def permute(mesh, x, axis, pairs):
        return usual(mesh, x, axis, change_pairs(pairs))

    monkeypatch.setattr(SimdMesh, "permute", permute)


def reversed_pairs(pairs):
    return [(target, source) for source, target in pairs]


@pytest.mark.parametrize(
    ("change_pairs", "problem"),
    [
        (reversed_pairs, "permute in float32 gives its parts in the wrong order"),
        (lambda pairs: pairs[1:], "permute in bfloat16 gives wrong numbers"),
        (  # The device that is no target gets something other than zeros.
            lambda pairs: pairs if len(pairs) == 3 else [*pairs, (0, 2)],
            "partial permute in float32 gives its parts in the wrong order",
        ),
    ],
)
def test_a_wrong_permute_is_named(change_pairs, problem, pretend, monkeypatch):
    pretend("gpu", 3)
    plant_permute(monkeypatch, change_pairs)
    problems = correctness.check_collectives(ONE_PROCESS).problems
    assert problem in problems and all("permute" in x for x in problems)


@pytest.mark.slow
def test_a_faulty_device_and_an_operation_that_does_not_run_are_named(pretend, monkeypatch):
    def refused(make):
        raise jax.errors.JaxRuntimeError("UNIMPLEMENTED: no\nkernel")

    pretend("gpu", 2)
    cached = "attention to a KV cache"
    monkeypatch.setattr(correctness, "CASES", {"new": refused, cached: CASES[cached]})
    monkeypatch.setattr(correctness, "TOLERANCES", {"float32": 5e-5})
    monkeypatch.setitem(LINKED, "scatter", on_second_device(LINKED["scatter"]))
    refusal, fault = correctness.check_operations(ONE_PROCESS).problems
    assert refusal == "new in float32 does not run (JaxRuntimeError: UNIMPLEMENTED: no kernel)"
    assert fault.startswith(f"{cached} in float32 on GPU:1: the result is off by")


def test_wrong_attention_from_cudnn_is_named(pretend, monkeypatch):
    def attention(q, k, v, **_):
        return q, q[..., 0].swapaxes(1, 2).astype("float32")

    pretend("gpu", 1)
    monkeypatch.setitem(LINKED, "attention", attention)
    monkeypatch.setitem(LINKED, "attention_gradient", lambda *tensors, **_: tensors[3:])
    [problem] = correctness.check_attention(ONE_PROCESS).problems
    assert problem.startswith("with heads of 64, cuDNN's is off by")


@pytest.mark.release
def test_a_split_layout_that_trains_differently_is_named(monkeypatch):
    monkeypatch.setitem(LINKED, "reduce_scatter", on_second_device(LINKED["reduce_scatter"]))
    [problem] = correctness.check_layouts(ONE_PROCESS).problems
    assert problem.startswith("FSDP: ")


@pytest.mark.release
def test_a_pipeline_whose_streams_go_the_wrong_way_is_named(pretend, monkeypatch):
    pretend("gpu", 6)
    finding = correctness.check_layouts(ONE_PROCESS)
    assert not finding.problems and "a pipeline" in finding.summary
    plant_permute(monkeypatch, reversed_pairs)
    [problem] = correctness.check_layouts(ONE_PROCESS).problems
    assert problem.startswith("a pipeline: loss at step 1 is off by")


def test_a_failure_of_jax_is_a_finding_and_the_checks_go_on(cli, tmp_path, monkeypatch):
    def fail(*_):
        raise jax.errors.JaxRuntimeError("INTERNAL: NCCL failed")

    monkeypatch.setattr(Devices, "compile", fail)
    for name in ("check_operations", "check_layouts"):
        monkeypatch.setattr(checkup, name, lambda job: Finding("fine"))
    status, report, _ = cli("doctor", "--folder", tmp_path)
    assert status == 1 and report.endswith("Failed: collectives, matmuls.\n")
    assert "it broke off. JaxRuntimeError: INTERNAL: NCCL failed." in report
