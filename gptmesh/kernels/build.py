"""Compiles the C sources once for each instruction set: `python -m gptmesh.kernels.build`.

setup.py runs this file before gptmesh is installed, so it imports only the standard library.
"""

import argparse
import contextlib
import hashlib
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

PACKAGE = Path(__file__).parent
SOURCES = PACKAGE / "c"
# Fastest first, with the float32 lanes of a vector and the compiler's flags.
INSTRUCTION_SETS = {
    "avx512": (16, ["-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mavx2", "-mfma"]),
    "avx2": (8, ["-mavx2", "-mfma"]),
    "neon": (4, ["-DNEON"]),  # Every 64-bit Arm processor has it, with FMA.
    "portable": (4, []),
}
_FLAGS = [
    *("-std=gnu11", "-O2", "-g0", "-fPIC", "-pthread", "-fvisibility=hidden"),
    # Multiplications and additions may fuse, but no sum is reordered and NaNs are kept.
    *("-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing"),
]
_STRICT_FLAGS = ["-Wall", "-Wextra", "-Wshadow", "-Werror"]
_STAMP = "sources.sha256"


class BuildError(Exception):
    pass


def instruction_sets() -> list[str]:
    """Those of this kind of processor."""
    machine = platform.machine().lower()
    if machine in ("x86_64", "amd64"):
        return [name for name in INSTRUCTION_SETS if name != "neon"]
    return ["neon", "portable"] if machine in ("aarch64", "arm64") else ["portable"]


def library_path(folder: Path, name: str) -> Path:
    return folder / f"libgptmesh_{name}.so"


def system_compiler() -> list[str] | None:
    """The first that can build a program against the C library."""
    named = [shlex.split(os.environ["CC"])] if os.environ.get("CC") else []
    program = b"#include <pthread.h>\nint main(void) { return 0; }\n"
    for compiler in (*named, ["cc"], ["gcc"], ["clang"]):
        with tempfile.TemporaryDirectory() as folder, contextlib.suppress(OSError):
            command = [*compiler, "-x", "c", "-", "-o", os.path.join(folder, "probe")]
            if subprocess.run(command, input=program, capture_output=True).returncode == 0:
                return compiler
    return None


def _digest() -> str:
    digest = hashlib.sha256(repr((INSTRUCTION_SETS, _FLAGS)).encode())
    for path in sorted(SOURCES.glob("*.[ch]")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def built_files(folder: Path) -> list[Path]:
    """The files that a build leaves."""
    return [*(library_path(folder, name) for name in instruction_sets()), folder / _STAMP]


def is_current(folder: Path) -> bool:
    """Whether a folder's libraries were built from these sources, which `git pull` may change."""
    built = all(path.exists() for path in built_files(folder))
    return built and (folder / _STAMP).read_text() == _digest()


def build(folder: Path, flags: Sequence[str] = ()) -> None:
    zig = [sys.executable, "-m", "ziglang", "cc", "-mcpu=baseline"]
    failure = BuildError("there is no C compiler")
    for compiler in filter(None, [system_compiler(), zig if find_spec("ziglang") else None]):
        try:
            return _build_with([*compiler, *_FLAGS, *flags], folder)
        except BuildError as error:
            failure = error
    raise failure


def _build_with(compiler: Sequence[str], folder: Path) -> None:
    def run(arguments: Sequence[str | Path]) -> None:
        result = subprocess.run([*compiler, *arguments], capture_output=True, text=True)
        if result.returncode:
            raise BuildError(f"the compiler failed:\n{result.stderr.strip()}")

    folder.mkdir(parents=True, exist_ok=True)
    digest, names, sources = _digest(), instruction_sets(), sorted(SOURCES.glob("*.c"))
    with (
        tempfile.TemporaryDirectory(dir=folder) as scratch,
        ThreadPoolExecutor(os.cpu_count()) as pool,
    ):
        objects = {name: [Path(scratch, f"{name}_{x.stem}.o") for x in sources] for name in names}
        steps = [
            [*INSTRUCTION_SETS[name][1], "-c", str(source), "-o", str(result)]
            for name in names
            for source, result in zip(sources, objects[name], strict=True)
        ]
        list(pool.map(run, steps))
        for name in names:
            run(["-shared", *objects[name], "-o", library_path(Path(scratch), name), "-lm", "-ldl"])
        for name in names:  # By renaming, so a running program keeps the library that it has.
            library_path(Path(scratch), name).replace(library_path(folder, name))
    (folder / _STAMP).write_text(digest)


def main() -> None:
    parser = argparse.ArgumentParser(description="Builds gptmesh's native kernels.")
    parser.add_argument("--strict", action="store_true", help="treat warnings as errors")
    strict = parser.parse_args().strict
    try:
        build(PACKAGE, _STRICT_FLAGS if strict else ())
    except (BuildError, OSError) as error:
        sys.exit(f"error: {error}\n`pip install ziglang` brings a compiler that builds them.")


if __name__ == "__main__":
    main()
