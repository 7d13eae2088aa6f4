"""Choosing a build, doing without one, and the build with AddressSanitizer."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from gptmesh.kernels import build, library
from tests.helpers import DROPOUT, run_command, small_config, train_steps, write_run_inputs
from tests.sizes import sized


def test_info_names_the_kernels(cli, monkeypatch):
    facts = json.loads(cli("info", "--json")[1])
    assert facts["available_kernels"][-2:] == ["portable", "tensorflow"]
    assert facts["kernels"] == facts["available_kernels"][0]
    flags = Path("/proc/cpuinfo").read_text().split()
    for name, flag in (("avx2", "avx2"), ("avx512", "avx512vl"), ("neon", "asimd")):
        assert (name in facts["available_kernels"]) == (flag in flags)
    monkeypatch.setenv(library.VARIABLE, "portable")
    assert "Kernels:   portable (available: " in cli("info")[1]


def test_an_unknown_choice_is_refused_before_anything_is_written(cli, monkeypatch, tmp_path):
    monkeypatch.setenv(library.VARIABLE, "avx1024")
    config, text = write_run_inputs(tmp_path)
    status, _, errors = cli("train", config, "--data", text)
    assert status == 2 and errors.count("\n") == 1 and "portable, tensorflow" in errors
    assert not (tmp_path / "run").exists()


def test_a_run_first_names_its_device_and_kernels(cli, monkeypatch, tmp_path):
    monkeypatch.setenv(library.VARIABLE, "portable")
    config, text = write_run_inputs(tmp_path, train_steps=1, eval_steps=0)
    first = cli("train", config, "--data", text)[2].splitlines()[0]
    assert first.startswith("Device: CPU (") and first.endswith("Kernels: portable.")


@pytest.mark.usefixtures("uncompiled")
def test_every_choice_trains_alike(monkeypatch):
    config, losses = small_config(**DROPOUT, rotary_emb=True, n_kv_head=2, epsilon=1e-6), []
    for name in library.available():
        monkeypatch.setenv(library.VARIABLE, name)
        losses.append(train_steps(config, 8).series("loss"))
    np.testing.assert_allclose(losses, [losses[-1]] * len(losses), rtol=0, atol=1e-4)
    assert (losses[0] != losses[-1]).any()  # Two ways were taken.


@pytest.mark.slow
def test_without_the_libraries_a_run_says_so_once_and_goes_on(tmp_path):
    for path in build.built_files(library.FOLDER):
        shutil.copy(path, tmp_path)
    build.library_path(tmp_path, "portable").write_bytes(b"damaged")
    config, text = write_run_inputs(tmp_path, train_steps=1)
    environment = os.environ | {"GPTMESH_KERNELS_FOLDER": str(tmp_path), library.VARIABLE: ""}
    result = run_command("train", config, "--data", text, env=environment)
    assert result.returncode == 0 and "Kernels: tensorflow." in result.stderr
    assert result.stderr.count("python -m gptmesh.kernels.build") == 1
    insisting = run_command("info", env=environment | {library.VARIABLE: "portable"})
    assert insisting.returncode == 2 and "do not load" in insisting.stderr


def test_libraries_from_other_sources_are_not_used(tmp_path, monkeypatch):
    sources = shutil.copytree(build.SOURCES, tmp_path / "c")
    monkeypatch.setattr(build, "SOURCES", sources)
    assert build.is_current(library.FOLDER)
    (sources / "vector.h").write_text("// Changed.\n")
    assert not build.is_current(library.FOLDER)


@pytest.mark.parametrize("builds", sized(slow=["the fastest"], release=["all"]))
def test_the_kernels_pass_under_address_sanitizer(builds, tmp_path, monkeypatch):
    def runtime(name):
        return subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()

    if not shutil.which("gcc") or not os.path.isabs(runtime("libasan.so")):
        pytest.skip("it needs gcc with libasan")
    monkeypatch.setenv("CC", "gcc")
    if builds != "all":
        for path in build.built_files(library.FOLDER):
            shutil.copy(path, tmp_path)
        fastest = library.available()[:1]
        monkeypatch.setattr(build, "instruction_sets", lambda: fastest)
    build.build(tmp_path, ["-fsanitize=address", "-O1"])
    environment = {
        "GPTMESH_KERNELS_FOLDER": str(tmp_path),
        "LD_PRELOAD": f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
        # Python and TensorFlow free little at exit, and pair their allocators loosely.
        "ASAN_OPTIONS": "detect_leaks=0:alloc_dealloc_mismatch=0:new_delete_type_mismatch=0",
        "TF_ENABLE_ONEDNN_OPTS": "0",  # Its allocator would hide where a tensor ends.
        "CI": "true",
    }
    names = ("arithmetic", "packing", "refusals", "sampling", "integers", "optimizers", "programs")
    names += ("state", "soft_cap", "scaling", "attention_shapes")
    files = [str(Path(__file__).with_name(f"test_{name}.py")) for name in names]
    chosen = [] if builds == "all" else ["-k", "not long_context"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-qxs", "-p", "no:cacheprovider", *chosen, *files],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
