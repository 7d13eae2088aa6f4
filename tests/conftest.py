import os
import secrets
import sys
from pathlib import Path

import fsspec
import pytest

# JAX reads these once. The `xla` engine's programs are tiny here, so compiling is most of the time.
os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="16")
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # Importing JAX first would make it 1.


def pytest_collection_modifyitems(config, items):
    """Tests with one of these marks run only if `-m` names it."""
    unasked = {x for x in ("release", "tensorflow_2_15") if x not in config.option.markexpr}
    left_out = {item for item in items if unasked & {mark.name for mark in item.iter_markers()}}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def _without_skips_in_ci(report):
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"CI skips nothing. {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _without_skips_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _without_skips_in_ci((yield))


@pytest.fixture(scope="session", autouse=True)
def own_environment(tmp_path_factory):
    """Here and in subprocesses, stderr is the same at any speed, and the user's home is spared."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPTMESH_ANNOUNCE_AFTER", "inf")
        patch.setenv("GPTMESH_CACHE", str(tmp_path_factory.mktemp("user-cache")))
        patch.setenv("GPTMESH_KEY", secrets.token_hex(16))
        yield


@pytest.fixture(scope="session", autouse=True)
def no_google_storage():
    """GPT-Neo's published configs name real buckets."""

    class Refused(fsspec.AbstractFileSystem):
        def __init__(self, **_):
            pytest.fail("a gs:// name was opened")

    fsspec.register_implementation("gs", Refused, clobber=True)


@pytest.fixture(scope="session")
def test_data():
    """The folder with tinyshakespeare.txt, lambada_test.jsonl, gpt-neo-configs/ and so on."""
    if not os.path.isdir(os.environ.get("GPTMESH_TEST_DATA", "")):
        pytest.skip("set GPTMESH_TEST_DATA to a folder with the public test data")
    return Path(os.environ["GPTMESH_TEST_DATA"])


@pytest.fixture(scope="module")
def uncompiled():
    """Spares XLA's compile time, for tests of what surrounds the model."""
    from gptmesh.mesh.xla import without_xla

    with without_xla():
        yield


@pytest.fixture(scope="session")
def short_run(tmp_path_factory):
    """A finished run of `TEXT_RUN`. Copy it before changing it."""
    import gptmesh
    from gptmesh.mesh.xla import without_xla
    from tests.helpers import write_run_inputs

    folder = tmp_path_factory.mktemp("short")
    with without_xla():
        gptmesh.train(*write_run_inputs(folder))
    return folder / "run"


@pytest.fixture
def nothing_stays_registered(monkeypatch):
    monkeypatch.setattr("gptmesh.config.plugins._registered", {})


@pytest.fixture
def xla_engine(monkeypatch):
    if sys.version_info < (3, 11):
        pytest.skip("the xla engine needs Python 3.11")
    monkeypatch.setenv("GPTMESH_ENGINE", "xla")


@pytest.fixture
def tensorflow_kernels(monkeypatch):
    monkeypatch.setenv("GPTMESH_KERNELS", "tensorflow")


@pytest.fixture
def native_kernels(monkeypatch):
    """The fastest build."""
    from gptmesh.kernels import library

    if library.available() == [library.TENSORFLOW]:
        pytest.skip("the native kernels are not built")
    monkeypatch.delenv(library.VARIABLE, raising=False)


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and gives its exit status, stdout and stderr."""
    from gptmesh.cli.main import main

    def run(*arguments):
        capsys.readouterr()
        return main([str(argument) for argument in arguments]), *capsys.readouterr()

    return run
