"""Jobs of real processes. Their servers listen on every interface, so they get a network of their
own, with only a loopback, on a machine that allows one."""

import functools
import subprocess
import sys
from pathlib import Path

from tests.helpers import command

PATIENCE = 900
_PRIVATE = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]


@functools.cache
def _prefix():
    try:
        subprocess.run([*_PRIVATE, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return []
    return _PRIVATE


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


def run_in_job(count, function, *arguments):
    start = (
        "import logging, sys; from gptmesh.estimator.launcher import launch; "
        f"logging.basicConfig(level='INFO'); sys.exit(launch(sys.argv[1:], {count}))"
    )
    result = run_privately([sys.executable, "-c", start, *calling(function, *arguments)])
    assert result.returncode == 0, result.stderr
    return result
