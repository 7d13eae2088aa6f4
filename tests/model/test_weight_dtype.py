"""`weight_dtype`: how matrices are held when they are not trained."""

import contextlib

import ml_dtypes
import numpy as np
import pytest

import gptmesh
from gptmesh.cluster.job import ONE_PROCESS
from gptmesh.kernels.rounding import to_integers
from gptmesh.language_model import LanguageModel
from gptmesh.mesh import regions
from gptmesh.runs.sources import StoredModel
from gptmesh.sampling.options import SamplingOptions
from tests.helpers import (
    EXPERTS,
    StopAt,
    assert_same_bits,
    language_model,
    on_mesh,
    random_weights,
    sampled,
    small_config,
    snapshot_of,
    stored_arrays,
    train_steps,
    write_run_inputs,
)

pytestmark = pytest.mark.usefixtures("uncompiled", "native_kernels")
WIDE = {"n_embd": 96, "n_inner": 256, "n_layer": 1, "attention_types": None}
TOKENS = np.arange(32).reshape(2, 16)


def to_bfloat16(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


def rows_to_int8(rows):
    parts = []
    for block in np.split(rows, range(64, rows.shape[1], 64), 1):
        fraction, exponent = np.frexp(np.abs(block).max(1, keepdims=True) / np.float32(127))
        step = np.ldexp(np.floor(fraction.astype(np.float64) * 2**16 + 0.5) / 2**16, exponent)
        parts.append(np.rint(block / step.astype(np.float32)) * step)
    return np.concatenate(parts, 1).astype(np.float32)


def rows_to_int4(rows):
    """The search for scales has its own tests."""
    values, scales = to_integers(rows, "int4")
    return (values * scales[..., None]).reshape(len(rows), -1)[:, : rows.shape[1]]


def round_one(name, x, dtype):
    """In blocks along the inputs, or along a table's rows. A table keeps 8 bits."""
    if dtype == "bfloat16":
        return to_bfloat16(x)
    if name == "wte":
        return rows_to_int8(x)
    if "/moe/" in name:
        return np.stack([round_one("", matrix, dtype) for matrix in x])
    rows = x.reshape(np.prod(x.shape[: 2 if "/o/" in name else 1]), -1).T
    return (rows_to_int8 if dtype == "int8" else rows_to_int4)(rows).T.reshape(x.shape)


def rounded(arrays, dtype):
    matrices = [k for k in arrays if k == "wte" or "kernel" in k or "/moe/w_" in k]
    return arrays | {name: round_one(name, arrays[name], dtype) for name in matrices}


def loaded(config, arrays):
    return contextlib.closing(
        LanguageModel.of(StoredModel(config, None, snapshot_of(arrays)), ONE_PROCESS)
    )


def results(model):
    nll = model.scorer.score_batch(TOKENS.astype(np.int32), TOKENS[::-1].astype(np.int32))["nll"]
    options = SamplingOptions(max_tokens=20, temperature=0)
    return model.logits(TOKENS), nll, sampled(model, [[1, 2, 3]], options)


def held_bytes(model, name):
    [part] = model.runner.store.variables[name].slices
    return model.runner.session.run(part.variable).nbytes


@pytest.mark.parametrize(
    ("dtype", "mesh", "keys"),
    [
        ("bfloat16", "x:1", {"logit_soft_cap": 5.0}),
        ("int4", "x:2 experts:x,heads:x", EXPERTS | {"moe_layers": [0]}),
        ("int8", "x:2 heads:x,vocab:x,intermediate_expanded:x", {}),
        pytest.param("int8", "x:2 embd:x", EXPERTS | {"n_layer": 2}, marks=pytest.mark.slow),
        pytest.param("int8", "x:2 batch:x", {"split_weights": True}, marks=pytest.mark.slow),
    ],
)
def test_a_loaded_model_is_that_of_the_rounded_weights_on_any_mesh(dtype, mesh, keys):
    config = small_config(**WIDE | keys)
    arrays = random_weights(config)
    base = rounded(arrays, dtype)
    with loaded(config.replace(weight_dtype=dtype, **on_mesh(mesh)), arrays) as model:
        logits, nll, tokens = results(model)
        for name, region, held in model.runner.fetch_variables():
            np.testing.assert_array_equal(held, base[name][region], name)
    with contextlib.closing(language_model(config, base)) as model:
        expected = results(model)
    np.testing.assert_allclose(logits, expected[0], atol=1e-4)
    np.testing.assert_allclose(nll, expected[1], atol=1e-4)
    assert tokens == expected[2]


def test_tensorflows_kernels_round_alike_and_say_that_it_saves_nothing(monkeypatch, caplog):
    config = small_config(**WIDE, weight_dtype="int8")
    with loaded(config, random_weights(config)) as model:
        expected = model.logits(TOKENS)
    monkeypatch.setenv("GPTMESH_KERNELS", "tensorflow")
    with loaded(config, random_weights(config)) as model:
        np.testing.assert_allclose(model.logits(TOKENS), expected, atol=1e-4)
    assert "saves nothing" in caplog.text


@pytest.mark.parametrize(
    ("dtype", "bytes_of_narrow", "bytes_of_wide"),
    [
        ("auto", 2, 4),
        ("float32", 4, 4),
        ("bfloat16", 2, 2),
        ("int8", 68 / 64, 68 / 64),
        ("int4", 68 / 64, 18 / 32),
    ],
)
def test_matrices_take_the_memory_of_their_type(dtype, bytes_of_narrow, bytes_of_wide):
    experts = {"moe_layers": [1], "moe_params": {"moe_num_experts": 2, "moe_hidden_size": 16}}
    keys = {"n_embd": 64, "n_vocab": 48, "n_layer": 2}
    config = small_config(**WIDE | keys | experts, weight_dtype=dtype)
    arrays = random_weights(config)
    arrays["wte"] = to_bfloat16(arrays["wte"])
    with loaded(config, arrays) as model:
        model.logits(TOKENS)
        sizes = dict.fromkeys(["h0/mlp/c_fc/kernel", "h1/moe/w_in"], bytes_of_wide)
        for name, size in (sizes | {"wte": bytes_of_narrow}).items():
            assert held_bytes(model, name) == size * arrays[name].size


@pytest.mark.parametrize(
    ("dtype", "mesh", "keys"),
    [
        ("int8", "x:2 heads:x,vocab:x,intermediate_expanded:x", {"tokens_per_mb_per_replica": 64}),
        ("bfloat16", "x:1", {"recompute_grad": True}),
        ("int4", "x:2 experts:x,vocab:x", EXPERTS | {"moe_layers": [0]}),
    ],
)
def test_adapters_train_on_the_rounded_base_and_it_has_no_slots(dtype, mesh, keys, monkeypatch):
    monkeypatch.setattr(regions, "BAND_ELEMENTS", 2000)
    config = small_config(**WIDE | keys, lora_rank=2)
    arrays = random_weights(config)
    base = rounded(arrays, dtype)
    plain = {"weight_dtype": "float32", "tokens_per_mb_per_replica": None, "recompute_grad": False}
    expected = train_steps(config.replace(**plain), 4, base)
    run = train_steps(config.replace(weight_dtype=dtype, **on_mesh(mesh)), 4, arrays)
    np.testing.assert_allclose(run.series("loss"), expected.series("loss"), atol=1e-4)
    for name in base:
        is_adapter = "/lora_" in name
        assert (f"{name}/adam_m" in run.arrays) == is_adapter
        assert np.array_equal(run.arrays[name], base[name]) != is_adapter


def test_adapters_are_not_rounded_with_the_base_when_they_are_loaded():
    config = small_config(**WIDE, lora_rank=2)
    arrays = random_weights(config)
    with loaded(config.replace(weight_dtype="int8"), arrays) as model:
        logits = model.logits(TOKENS)
    with loaded(config, rounded(arrays, "int8")) as model:
        np.testing.assert_allclose(logits, model.logits(TOKENS), atol=1e-4)


def test_a_run_on_an_int4_base_resumes_bit_for_bit(tmp_path):
    runs = []
    for name, stops in (("whole", []), ("broken", [StopAt(3)])):
        config, text = write_run_inputs(
            tmp_path / name, lora_rank=2, weight_dtype="int4", eval_steps=0
        )
        gptmesh.train(config, text, hooks=stops)
        gptmesh.train(config, text)
        runs.append(stored_arrays(tmp_path / name / "run"))
    assert_same_bits(*runs)


def test_the_logged_norms_are_those_of_the_rounded_base():
    config, norms = small_config(**WIDE, lora_rank=2, weight_dtype="int4"), {}
    arrays = random_weights(config)

    class Recorder(gptmesh.Hook):
        def before_training(self, state):
            norms.update(state.weight_norms())

    train_steps(config.replace(**on_mesh("x:2 vocab:x")), 1, arrays, hooks=[Recorder()])
    expected = {name: np.linalg.norm(x) for name, x in rounded(arrays, "int4").items()}
    assert norms == pytest.approx(expected, rel=1e-5)


def test_neither_a_resume_nor_a_watcher_rounds_a_runs_base(tmp_path, cli):
    config, text = write_run_inputs(tmp_path, lora_rank=2, train_steps=1, eval_steps=0)
    gptmesh.train(config, text)
    status, _, errors = cli("eval", tmp_path / "run", "--watch", "--set=weight_dtype=int8")
    assert status == 0 and "`best` is left alone" in errors
    assert not (tmp_path / "run/best").exists()
    with pytest.raises(gptmesh.InputError, match="would round its base for good"):
        gptmesh.train(config, text, train_steps=2, weight_dtype="int8")
