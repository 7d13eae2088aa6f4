"""Small models and data that many tests share."""

import contextlib
import dataclasses
import json
import math
import os
import subprocess
import sys
import tempfile
from hashlib import sha256
from pathlib import Path

import numpy as np

import gptmesh
from gptmesh.cluster.job import ONE_PROCESS
from gptmesh.config import Config
from gptmesh.model.weights import LazyWeights, weight_specs
from gptmesh.runs.checkpoint import Snapshot
from gptmesh.runs.checkpoints import Checkpoints
from gptmesh.tokenizer import load_tokenizer

SMALL = {
    "n_layer": 2,
    "n_head": 4,
    "n_embd": 32,
    "n_ctx": 16,
    "n_vocab": 37,
    "eos_id": 0,
    "attention_types": [[["global", "local"], 1]],
    "local_attention_radius": 4,
    "train_batch_size": 8,
    "warmup_steps": 2,
    "lr": 0.01,
}
DROPOUT = {"embed_dropout": 0.1, "attn_dropout": 0.1, "res_dropout": 0.1}
EXPERTS = {
    "moe_layers": [1],
    "moe_params": {"moe_num_experts": 4, "moe_hidden_size": 24, "moe_loss_coef": 0.1},
}
# For runs on text, as short as they can be.
TEXT_RUN = {
    "n_layer": 1,
    "n_head": 2,
    "n_embd": 16,
    "n_ctx": 16,
    "train_batch_size": 4,
    "train_steps": 8,
    "warmup_steps": 2,
    "lr": 0.01,
    "lr_decay_end": 100,
    "log_every": 1,
    "steps_per_checkpoint": 4,
    "eval_fraction": 0.2,
    "mesh_shape": "all:1",
}
TEXT = "The café's naïve cat sat on the mat, and the dog sat on the log.\n" * 12


def small_config(**changes):
    return Config.from_dict(SMALL | changes)


def on_mesh(description):
    """ "x:2,y:2 batch:x,heads:y" as config keys."""
    mesh_shape, _, layout = description.partition(" ")
    return {"mesh_shape": mesh_shape, "layout": layout or None}


def random_weights(config, seed=0, std=0.2):
    """Large enough that every weight, gain and bias shows in the output."""
    generator = np.random.default_rng(seed)
    return {
        name: generator.normal(spec.mean, std, spec.shape).astype(np.float32)
        for name, spec in weight_specs(config).items()
    }


def snapshot_of(arrays):
    return Snapshot(LazyWeights({name: x.shape for name, x in arrays.items()}, arrays.__getitem__))


def language_model(config, arrays=None, tokenizer=None):
    from gptmesh.language_model import LanguageModel

    tokenizer = load_tokenizer(tokenizer) if tokenizer else None
    return LanguageModel(
        config, tokenizer, snapshot_of(arrays or random_weights(config)), ONE_PROCESS
    )


def counting_batch(config, step):
    """Rows that count upwards, which any model soon learns. Some end in padding."""
    generator = np.random.default_rng(step)
    rows = generator.integers(0, config.n_vocab, (config.train_batch_size, 1))
    stream = ((rows + np.arange(config.n_ctx + 1)) % config.n_vocab).astype(np.int32)
    labels = stream[:, 1:].copy()
    labels[::3, config.n_ctx // 2 :] = -1
    return {"tokens": stream[:, :-1]}, labels


@dataclasses.dataclass
class Trained:
    figures: list
    arrays: dict

    def series(self, name):
        return np.array([step[name] for step in self.figures])


def training_graph(config):
    from gptmesh.mesh.variables import VariableStore
    from gptmesh.runtime import tf

    with tf.Graph().as_default() as graph:
        tokens = tf.zeros([config.train_batch_size, config.n_ctx], tf.int32)
        spec = gptmesh.model_fn({"tokens": tokens}, tokens, "train", {"config": config})
        return graph, VariableStore.of_default_graph(), spec.train_op


def train_steps(config, steps, arrays=None, batch=counting_batch, model_path=None, hooks=()):
    """Trains through `model_fn`, and reads the result back from the checkpoint."""
    figures = []

    class Recorder(gptmesh.Hook):
        def after_step(self, state):
            figures.append(state.figures)

    with tempfile.TemporaryDirectory() as scratch:
        folder = str(model_path or scratch)
        config = config.replace(model_path=folder)
        params = {"config": config, "start": snapshot_of(arrays) if arrays else None}
        with contextlib.closing(gptmesh.Estimator(gptmesh.model_fn, params)) as estimator:
            hooks = [Recorder(), *hooks]
            estimator.train(lambda: (batch(config, step) for step in range(steps)), hooks)
        return Trained(figures, stored_arrays(folder))


def gradients(config, arrays, batch=counting_batch):
    """The loss and gradients of one batch: with beta1 = 0, Adam's mean is the gradient."""
    trained = train_steps(config.replace(beta1=0.0, gradient_clipping=None), 1, arrays, batch)
    slots = {k.removesuffix("/adam_m"): v for k, v in trained.arrays.items() if "/adam_m" in k}
    return trained.figures[0]["loss"], slots


def stored_arrays(model_path):
    checkpoint = Checkpoints(str(model_path)).latest(ONE_PROCESS)
    return {name: checkpoint.read(name) for name in checkpoint.shapes}


def assert_same_bits(first, second):
    assert first.keys() == second.keys()
    assert [name for name in first if first[name].tobytes() != second[name].tobytes()] == []


def assert_all_close(actual, expected, **tolerances):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], err_msg=name, **tolerances)


def write_run_inputs(folder, **changes):
    """A config and a text in `folder`, for a run in `folder/run`."""
    folder.mkdir(exist_ok=True)
    config, text = folder / "model.json", folder / "text.txt"
    config.write_text(json.dumps(TEXT_RUN | {"model_path": str(folder / "run")} | changes))
    text.write_text(TEXT, "utf-8")
    return config, text


def contents(folder):
    """Each file's digest and each link's target, by its path within the folder."""
    found = {}
    for above, folders, files in os.walk(folder):
        for path in (Path(above, name) for name in folders + files):
            if path.is_symlink() or path.is_file():
                own = (
                    os.readlink(path)
                    if path.is_symlink()
                    else sha256(path.read_bytes()).hexdigest()
                )
                found[path.relative_to(folder).as_posix()] = own
    return found


def logged(model_path, split, name="metrics.jsonl"):
    lines = map(json.loads, (model_path / name).read_text().splitlines())
    return [line for line in lines if line["split"] == split]


def command(*arguments):
    return [sys.executable, "-m", "gptmesh", *map(str, arguments)]


def run_command(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, **options)


class StopAt(gptmesh.Hook):
    def __init__(self, step):
        self._step = step

    def after_step(self, state):
        if state.step == self._step:
            state.request_stop("asked to")


def after_each_step(monkeypatch, action):
    """For commands, which take no hooks."""
    from gptmesh.training.hooks.log import LogHook

    original = LogHook.after_step
    monkeypatch.setattr(LogHook, "after_step", lambda *args: (original(*args), action(args[1])))


def cpu_mesh(axes, rules):
    from gptmesh.mesh.placement import PlacementMesh

    count = math.prod(axes.values())
    return PlacementMesh(axes, rules, [f"/device:CPU:{index}" for index in range(count)])


def ancestors(op):
    found, waiting = set(), [op]
    while waiting:
        op = waiting.pop()
        new = {*(x.op for x in op.inputs), *op.control_inputs} - found
        found |= new
        waiting += new
    return found


def sampled(model, prompts, options, first_number=0, **more):
    """From ids to new ids."""
    from gptmesh.sampling.engine import Sample

    samples = (Sample(prompt, n) for n, prompt in enumerate(prompts, first_number))
    return [sample.tokens for sample in model.sample(samples, options, **more)]
