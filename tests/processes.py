"""Jobs of real processes. Their servers listen on every interface, so they get a network of their
own, with only a loopback, on a machine that allows one."""

import functools
import subprocess
import sys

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


def privately(arguments):
    return [*_prefix(), *map(str, arguments)]


def run_privately(arguments, **options):
    return subprocess.run(
        privately(arguments), capture_output=True, text=True, timeout=PATIENCE, **options
    )


def launch(count, *arguments, **options):
    return run_privately(command("launch", "--processes", count, *arguments), **options)


def run_in_job(count, function, *arguments):
    """Calls a module's function in each process of a job. It gets its arguments as text."""
    path, name = function.__code__.co_filename, function.__name__
    call = f"import runpy, sys; runpy.run_path({path!r})[{name!r}](*sys.argv[1:])"
    start = (
        "import logging, sys; from gptmesh.estimator.launcher import launch; "
        f"logging.basicConfig(level='INFO'); sys.exit(launch(sys.argv[1:], {count}))"
    )
    result = run_privately([sys.executable, "-c", start, sys.executable, "-c", call, *arguments])
    assert result.returncode == 0, result.stderr
    return result
