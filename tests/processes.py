"""Jobs of real processes. They get a network of their own, on a machine that allows one."""

import contextlib
import functools
import importlib
import json
import multiprocessing.connection
import os
import runpy
import subprocess
import sys
import time
from pathlib import Path

import pytest

import gptmesh
from benchmarks.hosts import PRIVATE_NETWORK
from gptmesh.cluster.launcher import local_clusters
from gptmesh.cluster.members import find_cluster
from gptmesh.errors import GptMeshError
from tests.helpers import command

PATIENCE = 900


@functools.cache
def _prefix():
    # The real root needs no namespace of users, in which it could not act as another user.
    for prefix in ([x for x in PRIVATE_NETWORK if x != "--map-root-user"], PRIVATE_NETWORK):
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            subprocess.run([*prefix, "true"], check=True, capture_output=True)
            return prefix
    return []


def require_private_network():
    if not _prefix():
        reason = "`unshare` and `ip` cannot make network namespaces here"
        pytest.skip(reason)


def in_private_network(arguments):
    return [*_prefix(), *map(str, arguments)]


def run_privately(arguments, **options):
    return subprocess.run(
        in_private_network(arguments),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        cwd=Path(__file__).parent.parent,
        **options,
    )


def launch(count, *arguments, **options):
    return run_privately(command("launch", "--processes", count, *arguments), **options)


def calling(function, *arguments):
    """The command that calls a test module's function. It gets its arguments as text."""
    path, name = function.__code__.co_filename, function.__name__
    call = f"import runpy, sys; runpy.run_path({path!r})[{name!r}](*sys.argv[1:])"
    return [sys.executable, "-c", call, *arguments]


@contextlib.contextmanager
def forked_ranks(clusters, function, *arguments):
    """Calls `function` in a process for each rank. They share one import of TensorFlow, which is
    safe only in a process that has run nothing in it, and so has none of its threads."""
    importlib.import_module("gptmesh.language_model")
    from gptmesh.mesh.xla import without_xla

    def run(cluster):
        os.environ["TF_CONFIG"] = cluster.to_tf_config()
        with without_xla():
            function(*arguments)

    ranks = [multiprocessing.get_context("fork").Process(target=run, args=[x]) for x in clusters]
    with contextlib.ExitStack() as stack:
        for rank in ranks:
            rank.start()
            stack.callback(rank.join)
            stack.callback(rank.kill)
        yield ranks


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def wait_for_success(ranks):
    running = {rank.sentinel: rank for rank in ranks}
    while running:
        rank = running.pop(multiprocessing.connection.wait(list(running))[0])
        rank.join()
        assert rank.exitcode == 0, f"rank {ranks.index(rank)} exited with {rank.exitcode}"


def _run_forked(count, path, name, *arguments):
    function = runpy.run_path(path)[name]
    with forked_ranks(local_clusters(int(count)), function, *arguments) as ranks:
        wait_for_success(ranks)


def run_in_job(count, function, *arguments):
    where = function.__code__.co_filename, function.__name__
    result = run_privately(calling(_run_forked, count, *where, *arguments))
    assert result.returncode == 0, result.stderr
    return result


def record(folder, name, action):
    """Notes how `action` ended in this rank."""
    try:
        outcome = action()
    except GptMeshError as error:
        outcome = f"{type(error).__name__}: {error}"
    Path(folder, f"{name}-{find_cluster().index:02}.json").write_text(json.dumps(outcome))


def outcomes(folder, name):
    return [json.loads(path.read_text()) for path in sorted(folder.glob(f"{name}-??.json"))]


class InRank(gptmesh.Hook):
    """Calls `action(state)` after one step, in one rank."""

    def __init__(self, rank, step, action):
        self._when, self._action = (rank, step), action

    def after_step(self, state):
        if (find_cluster().index, state.step) == self._when:
            self._action(state)
