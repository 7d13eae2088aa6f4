"""The builds that an x86 machine may not be able to run: Arm's, and AVX-512's."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from gptmesh.kernels import build
from tests.kernels.emulation.driver import COMMAND_VARIABLE
from tests.sizes import sized

HERE = Path(__file__).parent
EMULATION = HERE / "emulation"
# The files whose tests run on every build.
CHECKS = sorted(
    path.name
    for path in HERE.glob("test_*.py")
    if re.search(r"harness\simport .*(BUILDS|check)", path.read_text())
)
# Some of their tests, which an emulator gets through in seconds.
SHORT_CHECKS = [
    f"test_{file}.py::test_{test}"
    for file, tests in {
        "arithmetic": [
            "products_with_bias_and_residual[1-float32]",
            "products_with_bias_and_residual[2-bfloat16]",
            "norms[4-float32]",
            "activations[3-silu]",
            "activations_are_right_far_from_zero_and_keep_a_nan",
            "rotary_positions[1-float32]",
            "lookups_and_dropout[1]",
            "attention[1-float32]",
            "attention[6-float32]",
            "attention_to_a_cache[3-float32]",
            "attention_to_a_cache[5-bfloat16]",
            "the_loss[6-float32]",
            "scores[2]",
            "clipping_and_adamw[True-8191]",
        ],
        "integers": [
            "products_are_near_float64_at_any_scale_of_rows_and_columns[True-shape3]",
            "products_are_near_float64_at_any_scale_of_rows_and_columns[True-shape5]",
            "no_sum_overflows[1]",
            "a_decoded_row_has_the_same_bits_in_any_batch",
        ],
        "optimizers": [
            "matrices_are_orthogonalized_alike_by_one_thread_or_by_several[shape2-5-True-0.003]",
            "momentum_and_descent_change_nothing_in_a_skipped_step",
            "clipping_unscales_and_notices_what_is_not_finite",
        ],
        "refusals": ["a_wrong_id_or_setting_is_named"],
        "scaling": ["one_gate_for_each_head[67-float32]"],
        "soft_cap": ["the_loss[6-float32-10000.0]"],
        "sampling": ["the_soft_cap_comes_before_the_filters[30.0]"],
        "state": [
            "convolutions[3-float32]",
            "the_delta_rule[5-bfloat16]",
            "the_delta_rule_from_a_state[True-3-float32]",
        ],
    }.items()
    for test in tests
]


def compile_strictly(compiler, name, folder, monkeypatch, *flags):
    monkeypatch.setattr(build, "instruction_sets", lambda: [name])
    build._build_with([*compiler, *build._FLAGS, *build._STRICT_FLAGS, *flags], folder)
    return build.library_path(folder, name)


def run_checks(checks, compiler, library, emulator=()):
    driver = library.with_name("driver")
    flags = ["-O1", *build._STRICT_FLAGS, f"-I{build.SOURCES}"]
    subprocess.check_call([*compiler, *flags, EMULATION / "driver.c", library, "-o", driver])
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider"]
        + [str(HERE / check) for check in checks],
        env=os.environ | {COMMAND_VARIABLE: shlex.join([*emulator, str(driver)]), "CI": "true"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-3000:]


@pytest.mark.parametrize(
    ("machine", "names"),
    [
        ("AMD64", ["avx512", "avx2", "portable"]),
        ("aarch64", ["neon", "portable"]),
        ("arm64", ["neon", "portable"]),
        ("riscv64", ["portable"]),
    ],
)
def test_each_kind_of_processor_gets_its_own_builds(machine, names, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    assert build.instruction_sets() == names


@pytest.mark.parametrize(
    "form", sized(slow=["neon short"], release=["neon whole", "portable short"])
)
def test_arms_builds_pass_under_an_emulator(form, tmp_path, monkeypatch):
    name, length = form.split()
    compiler = ["aarch64-linux-gnu-gcc"]
    if not (shutil.which(compiler[0]) and shutil.which("qemu-aarch64")):
        pytest.skip("it needs qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross")
    library = compile_strictly(compiler, name, tmp_path, monkeypatch)
    libc = subprocess.check_output([*compiler, "-print-file-name=libc.so.6"], text=True).strip()
    # The first processors with 64 bits, so that no later instruction goes unnoticed.
    emulator = ["qemu-aarch64", "-cpu", "cortex-a53", "-L", str(Path(libc).resolve().parents[1])]
    run_checks(CHECKS if length == "whole" else SHORT_CHECKS, compiler, library, emulator)


@pytest.fixture
def for_macos():
    if not find_spec("ziglang"):
        pytest.skip("it needs the ziglang package")
    return [sys.executable, "-m", "ziglang", "cc", "-target", "aarch64-macos"]


@pytest.mark.slow
def test_the_sources_compile_for_macos_on_arm(for_macos, tmp_path):
    """It stops before the optimizer, which takes most of the time."""
    flags = [*build._FLAGS, *build._STRICT_FLAGS, *build.INSTRUCTION_SETS["neon"][1]]
    flags += ["-c", "-emit-llvm", "-Xclang", "-disable-llvm-passes"]
    for source in build.SOURCES.glob("*.c"):
        subprocess.check_call([*for_macos, *flags, source, "-o", tmp_path / "unused.bc"])


@pytest.mark.release
@pytest.mark.parametrize("name", ["neon", "portable"])
def test_the_libraries_link_for_macos_on_arm(name, for_macos, tmp_path, monkeypatch):
    library = compile_strictly(for_macos, name, tmp_path, monkeypatch).read_bytes()
    assert library[:8] == bytes.fromhex("cffaedfe 0c000001")  # Mach-O, for arm64.
    assert b"_gptmesh_register" in library


@pytest.mark.release
def test_sixteen_lanes_pass_without_avx512(tmp_path, monkeypatch):
    """All of that build is run but its integer multiply-add, which is in assembly."""
    if not shutil.which("gcc") or platform.machine() != "x86_64":
        pytest.skip("it needs gcc on x86-64")
    flags = ["-D__AVX512F__", f"-I{EMULATION}", "-Wno-psabi", "-O1"]
    library = compile_strictly(["gcc"], "portable", tmp_path, monkeypatch, *flags)
    run_checks(CHECKS, ["gcc"], library)
