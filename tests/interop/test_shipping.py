"""A model trained here on a 2x2 mesh, in each form that it can be shipped in."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import gptmesh
from gptmesh.runtime import tf
from gptmesh.sampling.options import SamplingOptions
from tests.helpers import (
    DROPOUT,
    assert_same_bits,
    logged,
    on_mesh,
    sampled,
    stored_arrays,
    write_run_inputs,
)

pytestmark = pytest.mark.usefixtures("uncompiled")

TOKENS = np.random.default_rng(0).integers(0, 257, (3, 16), np.int32)
SAMPLING = {
    "max_tokens": 20,
    "temperature": 0.9,
    "top_k": 40,
    "top_p": 0.9,
    "repetition_penalty": 1.1,
}
WITH_TENSORFLOW_ALONE = """
import json, sys
sys.modules["gptmesh"] = sys.modules["mesh_tensorflow"] = None
import tensorflow as tf
model, tokens, sampling = tf.saved_model.load(sys.argv[1]), *map(json.loads, sys.argv[2:])
logits, generate = model.signatures["logits"], model.signatures["generate"]
tokens, lengths, seed = tf.constant(tokens), tf.constant([16, 3, 0]), tf.constant(7, tf.int64)
options = {name: tf.constant(value) for name, value in sampling.items()}
results = {
    "logits": logits(tokens=tokens)["logits"],
    "short": logits(tokens=tokens[:1, :5])["logits"],
    "sampled": generate(tokens=tokens, lengths=lengths, seed=seed, **options)["tokens"],
    "greedy": model.generate(tokens[:1, :5], temperature=0.0)["tokens"],
}
print(json.dumps({name: value.numpy().tolist() for name, value in results.items()}))
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shipping")
    shape = {"n_layer": 2, "n_embd": 32, "attention_types": [[["global", "local"], 1]]}
    keys = {"local_attention_radius": 4, "qkv_bias": False, "train_steps": 20, "eval_steps": 0}
    mesh = on_mesh("x:2,y:2 batch:x,heads:y,vocab:y,intermediate_expanded:y")
    gptmesh.train(*write_run_inputs(folder, **shape, **keys, **mesh, **DROPOUT))
    assert logged(folder / "run", "train")[-1]["loss"] < 3.5
    return folder / "run"


@pytest.fixture(scope="module")
def model(run):
    return gptmesh.load(run)


def weights_of(run):
    return {k: v for k, v in stored_arrays(run).items() if "adam" not in k and "guard" not in k}


def transformers_logits(folder):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return theirs(torch.tensor(TOKENS).long()).logits.detach()


@pytest.mark.slow
def test_the_savedmodel_scores_and_samples_with_tensorflow_alone(run, model, tmp_path, cli):
    assert cli("export", run, "--format", "savedmodel", "--output", tmp_path)[0] == 0
    arguments = tmp_path, json.dumps(TOKENS.tolist()), json.dumps(SAMPLING)
    result = subprocess.run(
        [sys.executable, "-c", WITH_TENSORFLOW_ALONE, *arguments], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    found, expected = json.loads(result.stdout), model.logits(TOKENS)
    np.testing.assert_allclose(found["logits"], expected, atol=1e-4)
    np.testing.assert_allclose(found["short"], expected[:1, :5], atol=1e-4)
    prompts = [TOKENS[0], TOKENS[1, :3], []]
    assert found["sampled"] == sampled(model, prompts, SamplingOptions(**SAMPLING, seed=7))
    assert found["greedy"] == sampled(model, [TOKENS[0, :5]], SamplingOptions(temperature=0))
    assert (tmp_path / "tokenizer.json").read_bytes() == (run / "tokenizer.json").read_bytes()


def test_transformers_gives_the_same_logits_and_import_the_same_weights(run, model, tmp_path, cli):
    assert cli("export", run, "--format", "hf", "--output", tmp_path / "hf")[0] == 0
    np.testing.assert_allclose(
        transformers_logits(tmp_path / "hf"), model.logits(TOKENS), atol=1e-4
    )
    assert cli("import", tmp_path / "hf", "--output", tmp_path / "back")[0] == 0
    assert_same_bits(weights_of(tmp_path / "back"), weights_of(run))


def test_adapters_alone_are_trained_and_are_merged_on_export(run, model, tmp_path):
    _, text = write_run_inputs(tmp_path)
    keys = {
        "n_ctx": 16,
        "lora_rank": 2,
        "lora_alpha": 6,
        "lr": 0.01,
        "train_steps": 15,
        "eval_fraction": 0.2,
    }
    gptmesh.train("finetune", text, init_from=run, model_path=tmp_path / "run", **keys)
    before, after = weights_of(run), weights_of(tmp_path / "run")
    assert_same_bits({name: after[name] for name in before}, before)
    assert (
        gptmesh.load(tmp_path / "run").score(text.read_text())["loss"]
        < model.score(text.read_text())["loss"]
    )
    gptmesh.export_model(tmp_path / "run", tmp_path / "hf", "hf")
    unmerged = gptmesh.keras_layer(tmp_path / "run")(TOKENS)
    np.testing.assert_allclose(transformers_logits(tmp_path / "hf"), unmerged, atol=1e-4)


@pytest.mark.slow
def test_the_keras_layer_trains_and_survives_save_and_load(run, model, tmp_path):
    keras, layer = tf.keras, gptmesh.keras_layer(run)
    np.testing.assert_allclose(layer(TOKENS), model.logits(TOKENS), atol=1e-4)
    assert not np.allclose(layer(TOKENS, training=True), layer(TOKENS, training=True), atol=1e-3)
    network = keras.Sequential([keras.Input([None], dtype="int32"), layer])
    network.compile(keras.optimizers.Adam(0.01), keras.losses.SparseCategoricalCrossentropy(True))
    losses = network.fit(TOKENS[:, :-1], TOKENS[:, 1:], epochs=25, verbose=0).history["loss"]
    assert losses[-1] < losses[0] - 2
    network.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(loaded(TOKENS), network(TOKENS), atol=1e-6)


def test_a_keras_model_saved_or_pickled_by_0_1_0_gives_the_logits_that_it_gave_then():
    stored = Path(__file__).with_name("stored")
    expected = [-0.31891, -0.19819, 0.0052, -0.45823, 0.14001, 1.00936, -0.01402, -0.53691]
    pickled = pickle.loads((stored / "layer-0.1.0.pickle").read_bytes())
    saved = tf.keras.models.load_model(stored / "model-0.1.0.keras", {"GPTLayer": gptmesh.GPTLayer})
    for network in (pickled, saved):
        logits = network(np.array([[3, 1, 4, 1, 5]]))
        np.testing.assert_allclose(logits[0, -1, :8], expected, atol=2e-5)
