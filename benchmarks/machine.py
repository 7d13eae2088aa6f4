"""What the machine is, and the most that it can do."""

import importlib.metadata
import os
import platform
import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from gptmesh.cluster.machine import processor_name

PRODUCT_SIZE = 2048
_PACKAGES = (
    "gptmesh",
    "tensorflow",
    "mesh-tensorflow",
    "torch",
    "jax",
    "transformers",
    "peft",
    "trl",
    "numpy",
)
_BANDWIDTH_BYTES = 1 << 30  # Far more than any processor's caches hold.

Work = Callable[[], object]


def describe() -> str:
    versions = [f"Python {platform.python_version()}"]
    for package in _PACKAGES:
        try:
            versions.append(f"{package} {importlib.metadata.version(package)}")
        except importlib.metadata.PackageNotFoundError:
            continue
    return f"{_processor()}, {cores()} cores. {', '.join(versions)}."


def peak_memory_bytes() -> int:
    """The most that this process has had resident."""
    # On Linux `ru_maxrss` starts from the parent's figure.
    if kibibytes := _proc_field("self/status", "VmHWM"):
        return int(kibibytes.split()[0]) * 1024
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def product_flops(library: str) -> float:
    """FLOP/s of a library's fastest square float32 product."""
    matrix = np.random.default_rng(0).standard_normal((PRODUCT_SIZE,) * 2, dtype=np.float32)
    return 2 * PRODUCT_SIZE**3 / _fastest(PRODUCTS[library](matrix))


def read_bandwidth() -> float:
    """Bytes per second read on all cores: the better of a scan and a matrix-vector product."""
    matrix = np.ones((_BANDWIDTH_BYTES // 4 // 1024, 1024), np.float32)
    parts = np.array_split(matrix, cores())
    with ThreadPoolExecutor(len(parts)) as threads:
        scan = _fastest(lambda: list(threads.map(np.max, parts)))
    return matrix.nbytes / min(scan, _fastest(lambda: matrix @ matrix[0]))


def _onednn_product(matrix: np.ndarray) -> Work:
    from gptmesh.runtime import tf

    tensor, product = tf.constant(matrix), tf.function(tf.matmul)
    return lambda: product(tensor, tensor)


def _xla_product(matrix: np.ndarray) -> Work:
    import jax

    jax.config.update("jax_platforms", "cpu")
    array, product = jax.device_put(matrix), jax.jit(jax.numpy.matmul)
    return lambda: product(array, array).block_until_ready()


def _numpy_product(matrix: np.ndarray) -> Work:
    result = np.empty_like(matrix)
    return lambda: np.matmul(matrix, matrix, out=result)


def _torch_product(matrix: np.ndarray) -> Work:
    import torch

    tensor, result = torch.tensor(matrix), torch.empty(matrix.shape)
    return lambda: torch.mm(tensor, tensor, out=result)


PRODUCTS = {
    "TensorFlow with oneDNN": _onednn_product,
    "XLA": _xla_product,
    "NumPy": _numpy_product,
    "PyTorch": _torch_product,
}


def _fastest(work: Work, budget_seconds: float = 1.5) -> float:
    work()
    seconds: list[float] = []
    while sum(seconds) < budget_seconds:
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def processor_flags() -> list[str]:
    return (_proc_field("cpuinfo", "flags") or "").split()


def is_amd() -> bool:
    return _proc_field("cpuinfo", "vendor_id") == "AuthenticAMD"


def _processor() -> str:
    name = processor_name()
    # A virtual machine often hides the model, and the vector width explains most of the peak.
    flags = processor_flags()
    if "avx512f" in flags:
        return f"{name} with AVX-512"
    return f"{name} with AVX2" if "avx2" in flags else name


def _proc_field(file: str, field: str) -> str | None:
    path = Path("/proc", file)
    found = path.exists() and re.search(rf"^{field}\s*:\s*(.+)$", path.read_text(), re.MULTILINE)
    return found[1] if found else None
