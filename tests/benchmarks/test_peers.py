import importlib
import threading
import time

import numpy as np
import pytest

from benchmarks import inputs, jobs, machine, quantization, worker
from benchmarks.__main__ import _is_too_slow
from benchmarks.agreement import LOSS_TOLERANCES
from benchmarks.contender import Clock, Shape
from benchmarks.peers import llama_cpp
from gptmesh.config import Config
from gptmesh.errors import InputError
from gptmesh.model.weights import weight_shapes
from gptmesh.runs.sources import StoredModel
from tests.helpers import snapshot_of
from tests.sizes import sized

SIZES = {"n_layer": 1, "n_head": 2, "n_embd": 16, "n_ctx": 8, "n_vocab": 31}
SHAPE = Shape("test", batch=3, **SIZES)


class Steps:
    """Stands in for the clock, and stops after a number of steps."""

    def __init__(self, count):
        self.count, self.losses = count, []

    def step(self, loss):
        self.losses.append(float(loss))
        return len(self.losses) < self.count


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Weights large enough that every one of them shows in the loss."""
    folder, random = tmp_path_factory.mktemp("inputs"), np.random.default_rng(0)
    weights = {
        name: random.normal(name.endswith("/g"), 0.4, shape).astype(np.float32)
        for name, shape in weight_shapes(Config(**SIZES)).items()
    }
    windows = random.integers(SHAPE.n_vocab, size=(2, SHAPE.batch, SHAPE.n_ctx + 1))
    inputs.write(folder, weights, [(window[:, :-1], window[:, 1:]) for window in windows])
    return folder


def losses(name, task, folder, count, *precision):
    steps = Steps(count)
    getattr(importlib.import_module(jobs.TRAINERS[name]), task)(SHAPE, folder, steps, *precision)
    return steps.losses


@pytest.mark.slow
@pytest.mark.parametrize("task", ["train", "score"])
def test_pytorch_and_jax_compute_the_same_losses(task, folder):
    first, second = (losses(name, task, folder, 21) for name in ("torch", "jax"))
    np.testing.assert_allclose(first, second, atol=2e-5)
    assert (first[-1] < first[0] - 0.1) == (task == "train")


@pytest.mark.parametrize("name", sized(slow=["torch"], release=["torch.compile"]))
def test_a_process_of_its_own_gives_every_figure_and_the_same_losses(name, folder):
    expected = losses("torch", "train", folder, 5)
    [result] = jobs.run([jobs.Job("train", name, SHAPE)], folder)
    assert result.error is None
    assert {"startup_seconds", "tokens_per_second", "peak_memory_bytes"} <= set(result.figures)
    measured = result.figures["losses"]
    np.testing.assert_allclose(measured, expected[: len(measured)], atol=2e-5)


@pytest.mark.parametrize("name", sized(slow=["torch"], release=["jax"]))
def test_a_peer_in_bfloat16_differs_from_float32_by_rounding(name, folder):
    exact, rounded = (losses(name, "train", folder, 5, x) for x in ("float32", "bfloat16"))
    assert 1e-4 < np.abs(np.subtract(exact, rounded)).max() < LOSS_TOLERANCES["bfloat16"]


def test_a_process_ends_at_its_time_limit(folder):
    [result] = jobs.run([jobs.Job("train", "torch", SHAPE)], folder, time_limit=0.01)
    assert (result.error, result.figures) == (None, {"losses": [], "time_limit": 0.01})


def test_compiling_does_not_use_up_the_time_limit(monkeypatch):
    clock, done, waits = Clock(), threading.Event(), []
    clock.step_ends.append(time.perf_counter() - 10)
    monkeypatch.setattr(done, "wait", waits.append)
    monkeypatch.setattr(worker, "_give_up", lambda *_: waits.append("ended"))
    worker._watch(done, clock, SHAPE, {"time_limit": 180})
    assert waits == [180, pytest.approx(170, abs=5), "ended"]

    def is_last_turn(name, cold, losses):
        job = jobs.Job("train", name, SHAPE, cold=cold)
        return _is_too_slow(jobs.Result(job, {"time_limit": 180, "losses": losses}))

    assert not is_last_turn("torch.compile", True, [])
    assert is_last_turn("torch.compile", False, []) and is_last_turn("torch.compile", True, [5.0])
    assert is_last_turn("torch", True, [])


def test_llama_cpp_is_held_to_the_processor_and_tuned_for_each_build(tmp_path, monkeypatch):
    def measured(features, fastest):
        def speed(job, settings, *_):
            return settings.flash_attention == fastest

        monkeypatch.setattr(llama_cpp, "_build_features", lambda _: features)
        monkeypatch.setattr(llama_cpp, "_tokens_per_second", speed)
        job = jobs.Job("decode", "llama.cpp", batch=1, weight_dtype="int8")
        figures = llama_cpp.measure(job, tmp_path)
        return figures["settings"].split()[-1], figures["lacks"]

    for name in (*jobs.LLAMA_PROGRAMS, "Q8_0.gguf"):
        (tmp_path / name).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("GPTMESH_KERNELS", raising=False)
    later = ["AVX_VNNI", "AVX512_VNNI", "AVX512_BF16"]
    monkeypatch.setattr(machine, "processor_flags", lambda: [x.lower() for x in ["AVX2", *later]])
    assert measured(["AVX2"], "on") == measured(["AVX2"], "off") == ("on", later)
    assert measured(["AVX2", *later], "off") == ("off", [])
    (tmp_path / "llama-bench").write_text("Another version.")
    monkeypatch.setenv("GPTMESH_KERNELS", "avx2")
    assert measured(["AVX2"], "off") == ("off", [])


@pytest.mark.parametrize("keys", [{"n_embd": 256}, {"no_weight_tie": True}])
def test_q4_0_is_refused_where_llama_quantize_gives_other_weights(keys):
    with pytest.raises(InputError, match="only for a tied token table"):
        quantization.as_q4_0(StoredModel(Config(**SIZES | keys), None, snapshot_of({})))


def test_a_process_that_fails_says_why(tmp_path):
    [result] = jobs.run([jobs.Job("product", "no such library")], tmp_path)
    assert "KeyError: 'no such library'" in result.error
