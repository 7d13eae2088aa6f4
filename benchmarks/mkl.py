"""Lets PyTorch multiply at its best on AMD's processors with AVX-512.

Its matrix library, MKL, asks who made the processor, and then runs AMD's at under half their speed.
Its users load a library first that answers "Intel", and so do these benchmarks.
"""

import atexit
import functools
import os
import subprocess
import tempfile
from pathlib import Path

from benchmarks import machine
from gptmesh.kernels.build import system_compiler

_SOURCE = b"int mkl_serv_intel_cpu_true(void) { return 1; }\n"


@functools.cache
def library() -> Path | None:
    """To load before PyTorch. None where it is not needed."""
    if not (machine.is_amd() and "avx512f" in machine.processor_flags()):
        return None
    compiler, folder = system_compiler(), tempfile.TemporaryDirectory()
    if compiler is None:
        raise SystemExit("error: install a C compiler, or PyTorch would run at half its speed.")
    atexit.register(folder.cleanup)
    path = Path(folder.name, "libmkl_answer.so")
    command = [*compiler, "-shared", "-fPIC", "-x", "c", "-", "-o", str(path)]
    subprocess.run(command, input=_SOURCE, check=True)
    return path


def environment() -> dict[str, str]:
    """For a new process."""
    path = library()
    return {"LD_PRELOAD": f"{path} {os.environ.get('LD_PRELOAD', '')}".strip()} if path else {}
