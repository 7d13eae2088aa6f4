"""The launcher alone, with processes that only pretend to train."""

import json
import logging
import sys

import pytest

from gptmesh.errors import InputError
from gptmesh.estimator.launcher import equal_share, launch
from gptmesh.mesh import gpus

PRELUDE = """
import json, os, pathlib, sys, time
index = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
folder = pathlib.Path(sys.argv[1])
"""


def run(script, folder, count=2, restarts=0):
    return launch([sys.executable, "-S", "-c", PRELUDE + script, str(folder)], count, restarts)


@pytest.mark.parametrize(
    ("ending", "status", "starts"),
    [("sys.exit(1)", 1, 3), ("os.kill(os.getpid(), 9)", 1, 3), ("sys.exit(2)", 2, 1)],
)
def test_a_failure_ends_all_and_is_retried_unless_the_input_is_bad(
    ending, status, starts, tmp_path, caplog, capfd
):
    script = f"""
if index == 0:
    time.sleep(600)
print("x", end="", file=open(folder / "starts", "a"), flush=True)
print("not the chief", flush=True)
print("its last words", file=sys.stderr, flush=True)
{ending}
"""
    with caplog.at_level(logging.INFO, "gptmesh"):
        assert run(script, tmp_path, restarts=2) == status
    assert (tmp_path / "starts").read_text() == "x" * starts
    assert caplog.messages.count("process 1: its last words") == starts
    assert not capfd.readouterr().out


def test_a_signal_reaches_the_processes_and_is_not_retried(tmp_path):
    script = """
import signal
signal.signal(signal.SIGTERM, lambda *_: ((folder / "saved").mkdir(), sys.exit(143)))
os.kill(os.getppid(), signal.SIGTERM)
time.sleep(600)
"""
    assert run(script, tmp_path, count=1, restarts=2) == 143
    assert (tmp_path / "saved").exists()


def test_processes_get_one_cluster_and_their_own_gpus(tmp_path, monkeypatch):
    monkeypatch.setattr(gpus, "visible_gpus", lambda: ["4", "5", "6", "7"])
    script = """
seen = [os.environ["TF_CONFIG"], os.environ["CUDA_VISIBLE_DEVICES"]]
(folder / f"{index}.part").write_text(json.dumps(seen))
(folder / f"{index}.part").rename(folder / str(index))
while not (folder / "1").exists():
    time.sleep(0.01)
"""
    assert run(script, tmp_path) == 0
    configs, visible = zip(*(json.loads((tmp_path / n).read_text()) for n in "01"), strict=True)
    first, second = (json.loads(text)["cluster"]["worker"] for text in configs)
    assert visible == ("4,5", "6,7") and first == second and len(set(first)) == 2
    with pytest.raises(InputError, match="5 processes cannot share 4 GPUs"):
        run(script, tmp_path, count=5)


def test_cores_are_shared_equally():
    assert [equal_share("abcde", i, 2) for i in range(2)] == ["ab", "cd"]
    assert [equal_share("ab", i, 4) for i in range(4)] == ["a", "b", "a", "b"]


@pytest.mark.parametrize("command", [("train", "model", "--new"), ("eval", "model")])
def test_restarts_are_only_for_resuming(cli, command):
    status, _, error = cli("launch", "--processes", 2, "--restarts", 1, *command)
    assert status == 2 and "--restarts resumes training" in error
