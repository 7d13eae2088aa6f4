"""One measurement, and the fresh process that takes it."""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.contender import Shape

OURS = "gptmesh"
TRAINERS = {
    OURS: "benchmarks.ours",
    "torch": "benchmarks.peers.torch_eager",
    "torch.compile": "benchmarks.peers.torch_compiled",
    "jax": "benchmarks.peers.jax_jitted",
}
DECODERS = {OURS: "benchmarks.ours", "transformers": "benchmarks.peers.transformers_generate"}


@dataclasses.dataclass(frozen=True)
class Job:
    task: str  # train, startup (its first step alone), score, decode, product or bandwidth
    contender: str
    shape: Shape | None = None
    batch: int | None = None  # Of prompts to decode.
    cold: bool = True  # False where compiled code may be left from an earlier turn.

    @property
    def case(self) -> str:
        """What the contenders that are compared with this one have in common."""
        if self.shape is not None:
            return self.shape.name
        return "machine" if self.batch is None else f"batch {self.batch}"


@dataclasses.dataclass(frozen=True)
class Result:
    job: Job
    figures: dict[str, Any]
    error: str | None = None


def run(job: Job, folder: Path) -> Result:
    """Runs a job in its own process. A failure is a result too, so that the rest can go on."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        output = Path(scratch, "figures.json")
        order = {**dataclasses.asdict(job), "folder": str(folder), "output": str(output)}
        environment = dict(os.environ)
        if job.contender == "torch.compile":
            cache = Path(scratch) if job.task == "startup" else folder / f"{job.task}-cache"
            cache.mkdir(exist_ok=True)
            # Precompiled headers go to the temporary folder, wherever the cache is.
            environment.update(TORCHINDUCTOR_CACHE_DIR=str(cache), TMPDIR=str(cache))
        process = subprocess.run(
            [sys.executable, "-m", "benchmarks.worker", json.dumps(order), repr(time.time())],
            cwd=Path(__file__).parent.parent,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if process.returncode != 0:
            last_lines = "\n".join(process.stdout.splitlines()[-15:])
            return Result(job, {}, f"exit status {process.returncode}\n{last_lines}")
        return Result(job, json.loads(output.read_text()))
