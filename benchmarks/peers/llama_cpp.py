"""llama.cpp, timed by its own programs. They feed random tokens, and sample none.

Its best settings depend on the processor, so the first turn tries them all and keeps the fastest.
"""

import itertools
import json
import os
import re
import shutil
import statistics
import subprocess
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import gptmesh
from benchmarks import machine
from benchmarks.contender import LONG_PROMPT_TOKENS, NEW_TOKENS, PROMPT_TOKENS
from benchmarks.jobs import LLAMA_PROGRAMS, Job

# Its types of as many bits as each of ours.
_TYPES = {"auto": ("F16", "BF16"), "float32": ("F32",), "int8": ("Q8_0",), "int4": ("Q4_0",)}
_EXPORTED = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_AVX2_FEATURES = {"avx": "AVX", "avx2": "AVX2"}
_LATER_FEATURES = {
    "avx_vnni": "AVX_VNNI",
    "avx512f": "AVX512",
    "avx512_vnni": "AVX512_VNNI",
    "avx512_bf16": "AVX512_BF16",
}
_TRIAL_TOKENS = 16


class _Settings(NamedTuple):
    type: str
    flash_attention: str
    cache: str  # Whether a batch's sequences share one KV cache.


def measure(job: Job, folder: Path) -> dict[str, Any]:
    features = _build_features(_model_file(job.model, _TYPES[job.weight_dtype][0], folder))
    settings = _best_settings(job, folder, _build_name(features))
    return {
        "tokens_per_second": _tokens_per_second(job, settings, folder),
        "settings": f"{settings.type} --flash-attn {settings.flash_attention} {settings.cache}",
        "build": ", ".join(features),
        "lacks": _lacking(features),
    }


def _build_name(features: list[str]) -> str:
    """Settings that were the fastest for one build, or number of cores, need not be for another."""
    files = [os.stat(shutil.which(name) or name) for name in LLAMA_PROGRAMS]
    facts = features, machine.cores(), [(x.st_size, x.st_mtime_ns) for x in files]
    return f"{zlib.crc32(repr(facts).encode()):08x}"


def _best_settings(job: Job, folder: Path, build: str) -> _Settings:
    path = folder / f"{job.task}-{job.batch}-{job.weight_dtype}-{build}.json"
    if not path.exists():
        caches = [""] if job.batch == 1 else ["", "--kv-unified"]
        tried = itertools.product(_TYPES[job.weight_dtype], ("off", "on"), caches)
        best = max(tried, key=lambda x: _tokens_per_second(job, _Settings(*x), folder, True))
        path.write_text(json.dumps(best))
    return _Settings(*json.loads(path.read_text()))


def _tokens_per_second(job: Job, settings: _Settings, folder: Path, trial: bool = False) -> float:
    shared = ["--model", _model_file(job.model, settings.type, folder), "--n-gpu-layers", 0]
    shared += ["--threads", machine.cores(), "--flash-attn", settings.flash_attention]
    if job.batch == 1:
        sizes = ["--n-prompt", 0, "--n-depth", PROMPT_TOKENS, "--n-gen", NEW_TOKENS]
        if job.task == "prompt":
            sizes = ["--n-prompt", LONG_PROMPT_TOKENS, "--n-gen", 0]
        repeats = ["--repetitions", 1 if trial else 3]
        [test] = json.loads(_run("llama-bench", *shared, *sizes, *repeats, "-o", "json").stdout)
        return float(statistics.harmonic_mean(test["samples_ts"]))
    assert job.batch is not None
    sizes = [
        "-npl",
        job.batch,
        "-npp",
        PROMPT_TOKENS,
        "-ntg",
        _TRIAL_TOKENS if trial else NEW_TOKENS,
    ]
    sizes += ["--ctx-size", job.batch * (PROMPT_TOKENS + NEW_TOKENS), *settings.cache.split()]
    output = _run("llama-batched-bench", *shared, *sizes, "--output-format", "jsonl").stdout
    return float(json.loads(output)["speed_tg"])


def _build_features(model: Path) -> list[str]:
    """The benchmark programs do not tell them."""
    options = ["-p", "a", "-n", 1, "-c", 64, "-no-cnv", "--no-warmup", "--verbose"]
    log = _run("llama-completion", "--model", model, *options).stderr
    line = re.search(r"system_info:.* CPU : (.*)", log)
    return re.findall(r"(\w+) = 1\b", line[1]) if line else []


def _lacking(features: list[str]) -> list[str]:
    """Some packaged builds use no AVX, and a lead over one of those means nothing."""
    flags = set(machine.processor_flags())
    is_held = os.environ.get("GPTMESH_KERNELS") == "avx2"
    wanted = _AVX2_FEATURES if is_held else _AVX2_FEATURES | _LATER_FEATURES
    return [x for flag, x in wanted.items() if flag in flags and x not in features]


def _model_file(model: str, kind: str, folder: Path) -> Path:
    """Written for the first turn, and kept for the others."""
    path = folder / f"{kind}.gguf"
    if not path.exists():
        if kind in _EXPORTED:
            gptmesh.export_model(model, path, "gguf", dtype=_EXPORTED[kind])
        else:
            draft = path.with_suffix(".draft")
            _run("llama-quantize", _model_file(model, "BF16", folder), draft, kind)
            draft.rename(path)
    return path


def _run(*command: object) -> subprocess.CompletedProcess[str]:
    words = [str(word) for word in command]
    done = subprocess.run(
        words, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        raise RuntimeError(f"{words[0]} failed:\n{done.stderr[-1000:]}")
    return done
