"""How costs grow with the context, the depth and the cache: `python -m benchmarks.growth`."""

import argparse
import ctypes
import itertools
import statistics
import time

import gptmesh
from benchmarks.contender import SMOLLM, Shape
from benchmarks.stepper import Stepper
from gptmesh.kernels import library
from gptmesh.runtime import tf


def _working_mib(model: Stepper) -> float:
    """The most that a step holds beyond the weights and slots, in the arena and in TensorFlow."""
    arena_peak = library.open_library(library.chosen()).gptmesh_arena_peak
    arena_peak.restype = ctypes.c_int64
    arena_peak()
    tf.config.experimental.reset_memory_stats("CPU:0")
    before = tf.config.experimental.get_memory_info("CPU:0")["current"]
    model.step()
    return (
        float(tf.config.experimental.get_memory_info("CPU:0")["peak"] - before + arena_peak())
        / 2**20
    )


def context() -> None:
    for kind in ("global", "local"):
        shapes = [Shape("", 2, 4, 256, n_ctx, 256, batch=1) for n_ctx in (2048, 4096)]
        short, long = (Stepper(shape, attention_types=[[[kind], 2]]) for shape in shapes)
        slower = statistics.median(long.step() / short.step() for _ in range(5))
        memory = " to ".join(f"{_working_mib(model):.1f}" for model in (short, long))
        print(f"Context 2,048 to 4,096, {kind}: {memory} MiB, {slower:.2f} times the time")


def deltanet() -> None:
    """Two layers of Qwen3.5-0.8B's, with next to no MLP or vocabulary."""
    keys = {"deltanet_heads": 16, "deltanet_head_dim": 128, "n_inner": 64, "rotary_emb": True}
    shapes = [Shape("", 2, 8, 1024, n_ctx, 256, batch=1) for n_ctx in (512, 1024, 2048, 4096)]
    models = [Stepper(shape, 1, attention_types=[[["deltanet"], 2]], **keys) for shape in shapes]
    turns = [[model.step() for model in models] for _ in range(5)]
    for shape, model, seconds in zip(shapes, models, zip(*turns, strict=True), strict=True):
        ms = 1e3 * statistics.median(seconds)
        print(f"DeltaNet at context {shape.n_ctx:,}: {_working_mib(model):.0f} MiB, {ms:.0f} ms")


def reversible() -> None:
    for on in (False, True):
        shapes = [Shape("", n_layer, 2, 64, 64, 256, batch=128) for n_layer in (6, 24)]
        memory = " to ".join(f"{_working_mib(Stepper(s, reversible=on)):.1f}" for s in shapes)
        print(f"6 to 24 {'reversible' if on else 'ordinary'} layers: {memory} MiB")


def building() -> None:
    for n_layer in (2, 6, 12, 24, 48):  # The first pays for tracing the kernels.
        with tf.Graph().as_default() as graph:
            config = gptmesh.Config(n_layer=n_layer, n_vocab=256)
            tokens = tf.zeros([config.train_batch_size, config.n_ctx], tf.int32)
            start = time.process_time()
            gptmesh.model_fn({"tokens": tokens}, tokens, "train", {"config": config})
            seconds, size = time.process_time() - start, len(graph.get_operations())
        print(f"Building {n_layer} layers: {seconds:.1f} processor seconds, {size:,} operations")


def cache() -> None:
    model = gptmesh.load(SMOLLM, eos_id=None)
    config = model.config
    for length in (32, 992):
        times: list[float] = []
        for _ in range(2):  # The first compiles.
            times.clear()
            model.generate(
                " a" * length,
                max_tokens=32,
                on_text=lambda *_, times=times: times.append(time.perf_counter()),
            )
        ms = 1e3 * statistics.median(b - a for a, b in itertools.pairwise(times))
        size = config.n_layer * (length + 32) * 2 * config.kv_heads * config.head_width * 4
        print(f"A token after {length}: {ms:.1f} ms, with {size / 1e6:.0f} MB of cache")


PARTS = {part.__name__: part for part in (context, deltanet, reversible, building, cache)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    for name in parser.parse_args().parts:
        PARTS[name]()
