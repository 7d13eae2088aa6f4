"""A measurement, and the fresh process that takes it."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import mkl
from benchmarks.contender import SMOLLM, Shape

OURS = "gptmesh"
TRAINERS = {
    OURS: "benchmarks.ours",
    "torch": "benchmarks.peers.torch_eager",
    "torch.compile": "benchmarks.peers.torch_compiled",
    "jax": "benchmarks.peers.jax_jitted",
}
FINE_TUNERS = {OURS: "benchmarks.ours", "transformers": "benchmarks.peers.transformers_train"}
DECODERS = {OURS: "benchmarks.ours", "transformers": "benchmarks.peers.transformers_generate"}
LLAMA_CPP = "llama.cpp"  # A program that times itself.
LLAMA_PROGRAMS = ("llama-bench", "llama-batched-bench", "llama-quantize", "llama-completion")
CONTENDERS = (*(TRAINERS | FINE_TUNERS | DECODERS), LLAMA_CPP)


def trainers_of(shape: Shape) -> dict[str, str]:
    return FINE_TUNERS if shape.init_from else TRAINERS


def like_dtype(contender: str, weight_dtype: str) -> str | None:
    """What a decoder holds to be set against ours. transformers has only float32."""
    if contender != "transformers":
        return weight_dtype
    return "float32" if weight_dtype in ("auto", "float32") else None


@dataclasses.dataclass(frozen=True)
class Job:
    task: str  # train, startup (its first step alone), score, decode, prompt, product or bandwidth
    contender: str
    shape: Shape | None = None
    batch: int | None = None  # Of prompts to decode.
    cold: bool = True  # False where compiled code may be left from an earlier turn.
    weight_dtype: str = "auto"  # How a decoder holds its weights.
    model: str = SMOLLM  # That is decoded.
    precision: str = "float32"  # Of training.

    @property
    def case(self) -> str:
        """What the contenders that are compared with this one have in common."""
        if self.shape is not None:
            return self.shape.name
        if self.batch is None:
            return "machine"
        model = f"{Path(self.model).name}, " * (self.model != SMOLLM)
        return f"{model}batch {self.batch}"

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Job":
        shape = Shape(**values["shape"]) if values["shape"] else None
        return dataclasses.replace(cls(**values), shape=shape)


@dataclasses.dataclass(frozen=True)
class Result:
    job: Job
    figures: dict[str, Any]  # Empty after an error, and for a program that is not installed.
    error: str | None = None

    @property
    def precision(self) -> str:
        """The one that it trained in, which the job may have left to it."""
        return str(self.figures.get("precision", self.job.precision))


def run(jobs: Sequence[Job], folder: Path, time_limit: float | None = None) -> list[Result]:
    """Runs a job in its own process, or several that decode with the same weights.

    A failure is a result too, so that the rest can go on. Training ends after `time_limit` seconds.
    """
    job = jobs[0]
    if job.contender == LLAMA_CPP and not all(map(shutil.which, LLAMA_PROGRAMS)):
        return [Result(x, {}) for x in jobs]
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        output = Path(scratch, "figures.json")
        order: dict[str, Any] = {"jobs": [dataclasses.asdict(x) for x in jobs]}
        order |= {"folder": str(folder), "output": str(output), "time_limit": time_limit}
        # Models are fetched beforehand, so that no start-up waits for the network.
        environment = os.environ | {"HF_HUB_OFFLINE": "1"} | mkl.environment()
        # With its CUDA plug-in, JAX would take a GPU, or complain that there is none.
        environment["JAX_PLATFORMS"] = "cpu"
        environment.setdefault("GPTMESH_ENGINE", "tensorflow")
        if job.contender == "torch.compile":
            kept = folder / f"{job.task}-{job.precision}-cache"
            cache = Path(scratch) if job.task == "startup" else kept
            if job.cold and cache != Path(scratch):  # An earlier run may have used the folder.
                shutil.rmtree(cache, ignore_errors=True)  # noqa: TID251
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
            return [Result(x, {}, f"exit status {process.returncode}\n{last_lines}") for x in jobs]
        return list(map(Result, jobs, json.loads(output.read_text())))
