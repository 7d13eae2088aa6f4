"""`doctor` passes here, and names the cause when each thing that it checks is broken."""

import contextlib
import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest

from gptmesh import storage
from gptmesh.cluster.collectives import Group
from gptmesh.cluster.job import ONE_PROCESS, join
from gptmesh.doctor import checkup, correctness, speed
from gptmesh.doctor.base import Finding
from gptmesh.doctor.cases import CASES
from gptmesh.kernels.operation import Kernels
from gptmesh.mesh.placement import PlacementMesh
from gptmesh.runs import folder as run_folder
from gptmesh.runtime import tf
from tests.processes import launch, outcomes, record, require_private_network, run_in_job


def assert_plan_takes_the_flags(report, cli):
    flags = shlex.split(report.split("`gptmesh plan MODEL`:\n")[1].splitlines()[0])
    status, plan, errors = cli("plan", "modern_char", *flags, "--json")
    assert status == 0, errors
    measured = float(flags[flags.index("--flops") + 1])
    assert measured > 1e8 and json.loads(plan)["hardware"]["flops"] == pytest.approx(measured)
    return flags


@pytest.mark.slow
def test_it_passes_alone_and_leaves_nothing(cli, tmp_path):
    status, report, _ = cli("doctor", "--folder", tmp_path / "new/runs")
    assert status == 0 and report.count("\nok ") == 4 and report.count("\nskipped ") == 2, report
    assert os.listdir(tmp_path) == []
    assert_plan_takes_the_flags(report, cli)


@pytest.mark.release
def test_it_passes_under_launch(cli, tmp_path):
    result = launch(2, "doctor", "--folder", tmp_path, "--min-bandwidth", "1M")
    assert result.returncode == 0 and result.stdout.count("\nok ") == 6, result
    assert "--bandwidth" in assert_plan_takes_the_flags(result.stdout, cli)


@pytest.mark.release
def test_it_passes_on_tensorflows_kernels(cli, tmp_path, tensorflow_kernels):
    status, report, _ = cli("doctor", "--folder", tmp_path)
    assert status == 0 and "Kernels: tensorflow" in report and report.count("\nok ") == 4, report


def test_a_failure_is_shown_with_its_advice_and_ends_with_1(cli, tmp_path, monkeypatch):
    for name in ("check_operations", "check_layouts", "measure_matmuls"):
        monkeypatch.setattr(checkup, name, lambda job: Finding("fine"))
    (tmp_path / "file").touch()
    status, report, _ = cli("doctor", "--folder", tmp_path / "file/runs")
    assert status == 1 and report.endswith("Failed: run folder.\n")
    assert "file/runs: cannot be written to" in report and "Give --folder one that" in report


def test_a_lock_that_does_not_hold_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(checkup, "locked", lambda _: contextlib.nullcontext())
    [problem] = checkup.check_folder(ONE_PROCESS, str(tmp_path)).problems
    assert "its lock was granted twice" in problem


def break_kernel(monkeypatch, broken):
    usual = Kernels.run

    def run(kernels, name, *arguments, **settings):
        first, *others = usual(kernels, name, *arguments, **settings)
        return [first * 1.001 if name == broken else first, *others]

    monkeypatch.setattr(Kernels, "run", run)


@pytest.mark.parametrize(
    ("kernel", "case", "result"),
    [
        ("matmul", "matmul", "the result"),
        ("attention_gradient", "attention", "the gradient of q"),
        ("cross_entropy", "cross-entropy", "result 2"),
    ],
)
def test_a_kernel_that_is_off_by_a_thousandth_is_named(
    kernel, case, result, monkeypatch, native_kernels
):
    monkeypatch.setattr(correctness, "CASES", {name: CASES[name] for name in (case, "RMSNorm")})
    break_kernel(monkeypatch, kernel)
    problems = correctness.check_operations(ONE_PROCESS).problems
    assert problems[0].startswith(f"{case} in float32 on CPU:0: {result} is off by")
    assert "RMSNorm" not in str(problems)


def test_a_matmul_that_is_wrong_only_in_int16_is_named(monkeypatch, native_kernels):
    usual = Kernels.run

    def run(kernels, name, *arguments, **settings):
        first, *others = usual(kernels, name, *arguments, **settings)
        return [first * 1.002 if name == "matmul" and kernels.int16 else first, *others]

    monkeypatch.setattr(correctness, "CASES", {"matmul": CASES["matmul"]})
    monkeypatch.setattr(Kernels, "run", run)
    [problem] = correctness.check_operations(ONE_PROCESS).problems
    assert problem.startswith("matmul in int16 on CPU:0: ")


def test_a_split_layout_that_trains_differently_is_named(monkeypatch):
    usual = PlacementMesh.allconcat

    def in_reverse(mesh, x, *axes):
        return usual(mesh, mesh.LaidOutTensor(x.to_laid_out_tensor().tensor_list[::-1]), *axes)

    monkeypatch.setattr(PlacementMesh, "allconcat", in_reverse)
    [problem] = correctness.check_layouts(ONE_PROCESS).problems
    assert problem.startswith("FSDP: loss at step 1 is off by")


def break_things_in_turn(name):
    job, usual = join({}), Group.concat

    def check(name_of_case, function, *arguments):
        record(name, name_of_case, lambda: list(function(job, *arguments).problems))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Group, "concat", lambda *arguments: usual(*arguments)[::-1])
        check("order", correctness.check_collectives)
    with pytest.MonkeyPatch.context() as patch:
        reduce = Group.reduce
        patch.setattr(Group, "reduce", lambda *x: reduce(*x) + tf.cast(job.rank, x[1].dtype))
        check("sums", correctness.check_collectives)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(correctness, "TOLERANCES", {})
        patch.setattr(correctness, "kernels_name", lambda: ("avx2", "avx512")[job.rank])
        check("kernels", correctness.check_operations)
    storage.make_dirs(own := f"{name}/disk{job.rank}")
    os.chdir(own)
    run_folder.SHARING_SECONDS = 0.5
    check("folder", checkup.check_folder, "runs")
    if job.is_chief:  # The job's network is its own.
        limit = "tbf rate 5mbps burst 128k latency 1s"
        subprocess.check_call(f"tc qdisc add dev lo root {limit}".split())
    check("link", speed.check_links, 1e7)


@pytest.mark.slow
def test_faults_between_processes_are_named_in_every_one(tmp_path):
    require_private_network()
    run_in_job(2, break_things_in_turn, tmp_path)
    for case, cause in {
        "order": "all-gather in float32 gives its parts in the wrong order",
        "sums": "all-reduce in float32 gives wrong numbers, in process 1",
        "kernels": "the kernels are avx2 in process 0 but avx512 in process 1",
        "folder": "runs: is not the same folder in processes 0",
        "link": "inside a node, below 10",
    }.items():
        first, second = outcomes(Path(tmp_path), case)
        assert first == second and cause in first[0], case
