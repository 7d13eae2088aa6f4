"""The cores and memory that this process may use, within a container's limits.

A job's processes on one machine share it equally.
"""

import contextlib
import ctypes
import math
import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from gptmesh.cluster.members import find_cluster

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
_SPARE_DEVICES = 16


def _read(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's control group and those above it, any of which may set a limit."""
    for line in _read(OWN_CGROUPS) or ["0::/"]:
        _, controllers, name = [*line.split(":", 2), "", ""][:3]
        if not controllers or controller in controllers.split(","):
            root, own = CGROUP_ROOT / (controllers and controller), Path(name.lstrip("/"))
            yield from (root / folder for folder in (own, *own.parents))


def usable_cores() -> int:
    """Physical cores: a second thread on a core does not speed up matmuls."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    for group in _cgroups("cpu"):
        version_1 = _read(group / "cpu.cfs_quota_us") + _read(group / "cpu.cfs_period_us")
        quota = _read(group / "cpu.max") or version_1
        if len(quota) == 2 and quota[0].isdigit():
            limits.append(math.ceil(int(quota[0]) / int(quota[1])))
    share = min(limits) // find_cluster().size_on_this_host
    return max(1, min(share, len(cpus_by_core()) or share))


def most_logical_devices() -> int:
    """More than cores gain nothing, but a few let a cluster's layout be tried on a laptop."""
    return max(usable_cores(), _SPARE_DEVICES)


def threads_per_device(n_devices: int) -> int:
    return max(1, usable_cores() // n_devices)


def cpus_by_core() -> list[set[int]]:
    """The logical processors that this process may run on, by core. Only Linux tells."""
    cores: dict[str, set[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else ():
        siblings = _read(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))
        cores.setdefault("".join(siblings) or str(cpu), set()).add(cpu)
    return list(cores.values())


def usable_memory() -> int:
    """In bytes. It is the total, not what is free now, so that choices made from it repeat."""
    limits = [int(psutil.virtual_memory().total)]
    for group in _cgroups("memory"):
        limit = _read(group / "memory.max") + _read(group / "memory.limit_in_bytes")
        limits += [int(value) for value in limit if value.isdigit()]
    return min([min(limits) // find_cluster().size_on_this_host, *_own_memory_limits()])


def _own_memory_limits() -> list[int]:
    if sys.platform == "win32":
        return []
    import resource

    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS))
    return [limit for limit in limits if limit != resource.RLIM_INFINITY]


def processor_name() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.M):
            return " ".join(found[1].split())
    return platform.processor() or platform.machine()


def has_instructions_for(precision: str) -> bool:
    """Whether the processor multiplies matrices of this type natively, as far as Linux tells."""
    flags = {
        "bfloat16": {"avx512_bf16", "amx_bf16", "bf16"},
        "float16": {"avx512_fp16", "amx_fp16"},
    }
    return precision not in flags or bool(flags[precision] & set(_read(Path("/proc/cpuinfo"))))


def has_amx() -> bool:
    """Whether the processor has Intel's matrix units, which multiply bfloat16."""
    return "amx_bf16" in _read(Path("/proc/cpuinfo"))


def return_freed_memory() -> None:
    """glibc keeps what a burst of large arrays freed, and TensorFlow's allocator cannot use it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def memory_in_use() -> int:
    with contextlib.suppress(psutil.Error):
        return int(psutil.Process().memory_info().rss)
    return 0
