"""The GPUs that this process may use."""

import contextlib
import functools
import importlib.metadata
import logging
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

from gptmesh.cluster.members import gpus_by_local_rank
from gptmesh.errors import InputError

logger = logging.getLogger(__name__)

VISIBLE = "CUDA_VISIBLE_DEVICES"
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg")
_OLDEST_JAX = (0, 10)


class Gpu(NamedTuple):
    name: str
    memory: int | None  # In bytes. One that shares the host's memory reports none.


def _installed() -> tuple[Gpu, ...]:
    """This machine's, hidden or not, as nvidia-smi lists them. It needs no JAX."""
    tool = shutil.which("nvidia-smi")
    return _listed_by(tool) if tool else ()


@functools.cache
def _listed_by(tool: str) -> tuple[Gpu, ...]:
    text = _output_of([tool, "--query-gpu=memory.total,name", "--format=csv,noheader,nounits"])
    return tuple(
        Gpu(name, int(mebibytes) * 2**20 if mebibytes.isdecimal() else None)
        for mebibytes, name in re.findall("^(.+?), (.+)$", text, re.MULTILINE)
    )


def gpu_memory() -> int | None:
    """The bytes of this machine's smallest GPU, if they are known."""
    return min((gpu.memory for gpu in _installed() if gpu.memory), default=None)


def gpus_have_bfloat16() -> bool:
    """False if this machine has one from before Ampere, whose compute capability is 8."""
    tool = shutil.which("nvidia-smi")
    return not tool or all(major >= 8 for major in _capabilities(tool))


@functools.cache
def _capabilities(tool: str) -> list[int]:
    text = _output_of([tool, "--query-gpu=compute_cap", "--format=csv,noheader"])
    return [int(major) for major in re.findall(r"^(\d+)\.\d+$", text, re.MULTILINE)]


def count_gpus() -> int:
    """Those that JAX can use. Only a machine that has a GPU driver is asked."""
    if not (_may_have_gpus() and jax_may_use("cuda", "gpu")):
        return 0
    if not (count := count_apart("cuda")) and (idle := unhidden_gpus()):
        warn_once_of_unusable(idle[0].name, "cuda", f"{VISIBLE}=-1")
    return count


def jax_may_use(*names: str) -> bool:
    """Whether the user's JAX_PLATFORMS, if any, has one of these."""
    listed = os.environ.get("JAX_PLATFORMS")
    return not listed or not set(names).isdisjoint(listed.split(","))


def has_jax() -> bool:
    """Of a version that the `xla` engine runs on."""
    try:
        version = importlib.metadata.version("jax")
    except importlib.metadata.PackageNotFoundError:
        return False
    return tuple(map(int, version.split(".")[:2])) >= _OLDEST_JAX


def unhidden_gpus() -> tuple[Gpu, ...]:
    """The installed ones, unless CUDA_VISIBLE_DEVICES hides them all."""
    installed, first = _installed(), os.environ.get(VISIBLE, "0").split(",")[0].strip()
    # CUDA reads the list up to the first entry that is no GPU's number or UUID.
    is_gpu = int(first) < len(installed) if first.isdecimal() else first[:4] in ("GPU-", "MIG-")
    return installed if is_gpu else ()


def _may_have_gpus() -> bool:
    _hide_other_tasks_gpus()
    return os.environ.get(VISIBLE) not in ("", "-1") and any(map(os.path.exists, _DRIVER_FILES))


def count_apart(platform: str) -> int:
    """Another process counts JAX's devices, since this one's are fixed once JAX has started."""
    return _counted(platform, os.environ.get(VISIBLE))


@functools.cache
def _counted(platform: str, visible: str | None) -> int:
    """The answer depends on `visible`, which the other process reads from its environment."""
    if not has_jax():
        return 0
    program = (
        f"import os; os.environ.update(JAX_PLATFORMS={platform!r}, "
        "XLA_PYTHON_CLIENT_PREALLOCATE='false'); import jax; print(); "
        "print(jax.local_device_count())"
    )
    last = _output_of([sys.executable, "-c", program]).rstrip().rpartition("\n")[2]
    return int(last) if last.isdecimal() else 0


def _output_of(command: Sequence[str]) -> str:
    """Nothing, if it fails."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        null = subprocess.DEVNULL
        return subprocess.check_output(command, stdin=null, stderr=null, text=True, timeout=300)
    return ""


@functools.cache
def warn_once_of_unusable(name: str, extra: str, to_go_without: str) -> None:
    logger.warning(
        "JAX cannot use this machine's %s, so all runs on the processor. Install its plug-in, on "
        'Python 3.11 or later: pip install -e ".[%s]". If that is there, `python -c "import jax; '
        'jax.devices()"` shows what fails. To go without it, set %s.',
        *(name, extra, to_go_without),
    )


def visible_gpus() -> list[str]:
    """Their names for CUDA."""
    count = count_gpus()
    listed = os.environ.get(VISIBLE)
    return listed.split(",")[:count] if listed else [str(number) for number in range(count)]


def choose_gpus(ids: Sequence[str]) -> None:
    """Hides all but these, which count among the visible ones. Call it before any GPU is used."""
    if not ids:
        return
    numbers = [] if list(ids) == ["none"] else [_number(text) for text in ids]
    if numbers:
        _hide_other_tasks_gpus()
    listed = os.environ.get(VISIBLE)
    names = dict(enumerate(listed.split(","))) if listed is not None else {}
    chosen = [str(n) if listed is None else names.get(n, "-1") for n in numbers]
    os.environ[VISIBLE] = ",".join(chosen) or "-1"
    if len(set(numbers)) < len(numbers) or count_gpus() < len(numbers):
        raise InputError(
            f"--gpu_ids: JAX does not see {len(numbers)} different GPUs as {' '.join(ids)}. "
            "Check nvidia-smi, JAX_PLATFORMS and that the cuda extra is installed, or drop the "
            "flag."
        )


def _hide_other_tasks_gpus() -> None:
    """Under Slurm. It must come before CUDA starts, and does nothing the second time."""
    if own := gpus_by_local_rank(os.environ.get(VISIBLE), os.environ):
        os.environ[VISIBLE] = own


def _number(text: str) -> int:
    if not (match := re.fullmatch(r"/?(?:device:)?(?:GPU:)?(\d{1,4})", text, re.IGNORECASE)):
        raise InputError(f'--gpu_ids: "{text}" is not a GPU. Write 0, device:GPU:0 or none.')
    return int(match[1])
