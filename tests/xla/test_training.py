"""Training on the xla engine gives the native engine's losses and weights, on any layout."""

import contextlib
import math
import random
import shutil

import numpy as np
import pytest

import gptmesh
from gptmesh.cluster.engine import on_xla
from gptmesh.errors import InputError, RunError
from gptmesh.estimator.restore import model_binder
from gptmesh.mesh.shim import tf
from gptmesh.mesh.tracing import XlaFunction
from gptmesh.model.decoder import decoder_of
from gptmesh.model.repeats import Run, find_runs
from gptmesh.plan.estimate import Planner
from gptmesh.plan.hardware import gpu
from gptmesh.runs.checkpoints import Checkpoints
from tests.forked import start, status_of
from tests.helpers import (
    DROPOUT,
    EXPERTS,
    StopAt,
    assert_all_close,
    assert_same_bits,
    counting_batch,
    language_model,
    logged,
    on_mesh,
    random_weights,
    small_config,
    snapshot_of,
    stored_arrays,
    train_steps,
    write_run_inputs,
)
from tests.model.test_combinations import draw, on_one_device, train_and_resume
from tests.objectives.test_objectives import pair_batch
from tests.sizes import sized
from tests.training.test_kills import kill, wait_until
from tests.xla.engines import mesh_of, natively

# A large epsilon keeps Adam from magnifying the rounding of a gradient near zero.
LOOPED = {"n_layer": 3, "attention_types": None, "no_bias": True, "epsilon": 1e-3}
PAIRS = {"objective": "dpo", "n_ctx": 22, "train_batch_size": 4}


def assert_trains_as_natively(config, batch=counting_batch, native_config=None, hooks=()):
    arrays, tolerance = random_weights(config), 1e-4
    found = train_steps(config, 3, arrays, batch, hooks=hooks)
    with natively():
        other = native_config or on_one_device(config)
        expected = train_steps(other, 3, arrays, batch, hooks=hooks)
    assert found.figures[0].keys() == expected.figures[0].keys()
    np.testing.assert_allclose(found.series("loss"), expected.series("loss"), 0, tolerance)
    for name in (name for name in found.figures[0] if name.startswith("grad_norm")):
        np.testing.assert_allclose(
            found.series(name), expected.series(name), tolerance, err_msg=name
        )
    assert_all_close(found.arrays, expected.arrays, rtol=0, atol=tolerance)
    return found


def draw_for_xla(seed):
    """Deep enough to loop over some blocks, and perhaps with adapters on a narrow base."""
    config, rng = draw(seed).replace(offload=False), random.Random(-seed)
    first, second = config.layer_attention
    kinds = rng.choice([[first, second] * 2, [first, second, second], [second] * 3])
    experts = [n for n in range(len(kinds)) if config.moe_layers and (n % 2 or len(kinds) == 3)]
    with contextlib.suppress(InputError):
        config = config.replace(
            n_layer=len(kinds), attention_types=[[kinds, 1]], moe_layers=experts
        )
    if config.rezero:  # With no norm, squares of squares would overflow at this depth.
        config = config.replace(activation_function="gelu")
    if rng.random() < 0.4:
        config = config.replace(lora_rank=2, weight_dtype=rng.choice(["auto", "bfloat16", "int8"]))
    return config


@pytest.mark.parametrize("seed", sized(slow=[2], release=[0, 1, *range(3, 16)]))
def test_a_random_combination_trains_as_natively_and_resumes_exactly(seed, tmp_path):
    config = draw_for_xla(seed).replace(model_path=str(tmp_path), steps_per_checkpoint=2)
    arrays = random_weights(config)
    losses, unbroken, resumed = train_and_resume(config, arrays)
    with natively():
        expected = train_steps(on_one_device(config), 4, arrays).series("loss")
    np.testing.assert_allclose(losses, expected, rtol=0, atol=1e-4, equal_nan=False)
    assert_same_bits(resumed, unbroken)


def test_most_draws_loop_over_layers():
    looped = [config for config in map(draw_for_xla, range(16)) if decoder_of(config).stacks]
    assert len(looped) > 4 and decoder_of(draw_for_xla(2)).stacks
    for key in ("lora_rank", "moe_layers", "split_weights", "split_slots", "recompute_grad"):
        assert any(getattr(config, key) for config in looped), key


CASES = {
    "ZeRO-1 summed in the loop, with experts and dropout": on_mesh("x:2,y:2 batch:x,experts:y")
    | {"split_slots": True, **DROPOUT, **EXPERTS, "moe_layers": [0, 1, 2], "n_ctx": 24},
    "FSDP in microbatches": on_mesh("x:2,y:2 batch:x,heads:y,vocab:y")
    | {"split_weights": True, "tokens_per_mb_per_replica": 32, "log_grads": True},
    "Adasum": on_mesh("x:4 batch:x") | {"gradient_combination": "adasum"},
    "int8 cut between its blocks": on_mesh("x:2 intermediate_expanded:x")
    | {"lora_rank": 2, "weight_dtype": "int8", "lora_dropout": 0.1, "lora_token_ids": [3]},
    "int8 cut through its blocks": on_mesh("x:2,y:2 batch:x,embd:y")
    | {"lora_rank": 2, "weight_dtype": "int8", "split_weights": True},
    "int4 experts": on_mesh("x:2 experts:x")
    | {"lora_rank": 2, "weight_dtype": "int4", **EXPERTS, "moe_layers": [0, 1, 2]},
    "long rows": {"n_ctx": 2048, "train_batch_size": 1, "n_layer": 2},
}


@pytest.mark.parametrize("name", sized(list(CASES)[:1], list(CASES)[1:2], list(CASES)[2:]))
def test_a_loop_over_layers_trains_as_natively(name):
    config = small_config(**LOOPED | CASES[name])
    assert_trains_as_natively(config, native_config=config if name == "Adasum" else None)


@pytest.mark.slow
def test_dpo_with_adapters_over_a_narrow_base():
    keys = {"lora_rank": 2, "weight_dtype": "int8", **on_mesh("x:2 intermediate_expanded:x")}
    assert_trains_as_natively(small_config(**LOOPED | PAIRS | keys), pair_batch)


@pytest.mark.release
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_16_bits_stay_near_float32(precision):
    config = small_config(**LOOPED, **on_mesh("x:4 heads:x,intermediate_expanded:x"))
    arrays = random_weights(config)
    found = train_steps(config.replace(precision=precision), 4, arrays)
    with natively():
        expected = train_steps(on_one_device(config), 4, arrays).series("loss")
    assert not found.series("skipped_steps").any()
    assert 1e-6 < np.abs(found.series("loss") - expected).max() < 0.03


def test_a_frozen_base_is_held_as_narrow_as_it_allows_and_stacked(tmp_path):
    config = small_config(**LOOPED, lora_rank=2, model_path=str(tmp_path))
    arrays = random_weights(config)
    for name in ("h0/attn/q/kernel", "h1/attn/q/kernel", "h2/attn/q/kernel", "h0/attn/k/kernel"):
        arrays[name] = np.round(arrays[name] * 64) / 64
    params = {"config": config, "start": snapshot_of(arrays)}
    with contextlib.closing(gptmesh.Estimator(gptmesh.model_fn, params)) as estimator:
        estimator.evaluate(lambda: [counting_batch(config, 0)])
        variables = estimator.runner.store.variables
        held = [variables[f"h1/attn/{x}/kernel"].held.buffers[0].array for x in "qk"]
        assert [(x.dtype.name, len(x)) for x in held] == [("bfloat16", 3), ("float32", 3)]
        assert_same_bits({name: x for name, _, x in estimator.runner.fetch_variables()}, arrays)
    assert variables["wte"].held.buffers[0].array is None
    with pytest.raises(InputError, match="is closed"):
        next(estimator.predict(lambda: [counting_batch(config, 0)]))


@pytest.mark.parametrize(
    ("dtype", "mesh"),
    [
        ("int8", "x:4 intermediate_expanded:x"),
        ("int4", "x:4 intermediate_expanded:x,experts:x"),
        ("int4", "x:3 batch:x"),
        ("int8", "x:2,y:2 features_per_head:x,vocab:y"),
    ],
)
def test_integer_weights_are_the_native_ones_in_the_planned_bytes_wherever_they_are_cut(
    dtype, mesh, monkeypatch
):
    monkeypatch.setattr("gptmesh.mesh.regions.BAND_ELEMENTS", 2**13)
    keys = {"n_embd": 128, "n_inner": 320, "n_layer": 2, "train_batch_size": 6, "lora_rank": 2}
    keys |= {"weight_dtype": dtype, "split_weights": "batch" in mesh} | EXPERTS
    config = small_config(**LOOPED | keys | on_mesh(mesh))

    def held(config):
        runner = language_model(config, random_weights(config)).runner
        with runner.building("test"):
            binder = model_binder(runner.params)
            (binder.declare if on_xla() else binder.bind)()
        runner.start(binder.hooks)
        whole = {name: np.zeros(x.shape, np.float32) for name, x in runner.store.variables.items()}
        for name, region, value in runner.fetch_variables():
            whole[name][region] = value
        return whole, runner.store.variables.values()

    found, variables = held(config)
    with natively():
        assert_all_close(found, held(on_one_device(config))[0], rtol=0, atol=0)
    buffers = {buffer for variable in variables for buffer in variable.held.buffers}
    n_bytes = sum(math.prod(x.shape) * x.dtype.size for x in buffers)
    assert Planner(config, gpu()).estimate(config).weights == pytest.approx(n_bytes, rel=0.1)


@pytest.mark.parametrize("mesh", sized(slow=["x:2 batch:x"], release=["p:2,x:2 layers:p,batch:x"]))
def test_a_killed_run_resumes_bit_for_bit_and_moves_between_the_engines(mesh, tmp_path):
    keys = DROPOUT | {"n_layer": 2, "no_bias": True, "train_steps": 200, "eval_steps": 0}
    keys |= {"steps_per_checkpoint": 20, "keep_checkpoints": 20, "epsilon": 1e-3, "lr": 1e-3}
    keys |= on_mesh(mesh) | {"split_slots": True}
    inputs = {name: write_run_inputs(tmp_path / name, **keys) for name in ("unbroken", "killed")}
    unbroken, killed, moved = (tmp_path / name / "run" for name in (*inputs, "moved"))
    gptmesh.train(*inputs["unbroken"])
    command = "train", inputs["killed"][0], "--data", inputs["killed"][1]
    process = start(*command)
    wait_until(lambda: len(Checkpoints(str(killed)).begun_steps()) > 1, process)
    kill(process)
    shutil.copytree(killed, moved)
    assert status_of(start(*command)) == 0
    assert_same_bits(stored_arrays(killed), stored_arrays(unbroken))

    first = Checkpoints(str(moved)).steps()[-1]
    assert first < 190
    there, back = map(on_mesh, ("x:2 batch:x", mesh)) if "layers" in mesh else ({}, {})
    with natively():
        gptmesh.train(moved, hooks=[StopAt(first + 5)], **there)
    gptmesh.train(moved, hooks=[StopAt(first + 10)], **back)
    found, expected = (
        [x["loss"] for x in logged(run, "train")][: first + 10] for run in (moved, unbroken)
    )
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("mesh", sized(slow=["x:2 batch:x"], release=["p:2 layers:p"]))
def test_devices_whose_replicas_differ_stop_the_run(mesh, tmp_path):
    class Damage(gptmesh.Hook):
        def after_step(self, state):
            variable = state._store.variables["wte"]
            [buffer], runtime = variable.held.buffers, variable._mesh.runtime
            right = runtime.get(buffer.array)
            buffer.array = runtime.put([right, np.nextafter(right, 9, dtype=np.float32)])

    keys = on_mesh(mesh) | {"eval_steps": 0, "no_bias": True, "compare_replicas_every": 1}
    keys["n_layer"] = 1 + ("layers" in mesh)
    with pytest.raises(RunError, match=r'step 1: devices 0 and 1 of process 0 .* of "wte"'):
        gptmesh.train(*write_run_inputs(tmp_path, **keys), hooks=[Damage()])


def test_offload_is_refused_before_the_run_starts(tmp_path, cli):
    config, text = write_run_inputs(tmp_path, offload=True)
    status, _, message = cli("train", config, "--data", text)
    assert status == 2 and '"offload" does not work on the xla engine' in message
    assert not (tmp_path / "run").exists()


def test_weights_that_do_not_fit_give_one_message(tmp_path, cli, monkeypatch):
    def put(*_):
        raise ValueError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate")

    monkeypatch.setattr("gptmesh.pjrt.devices.Devices.put", put)
    config, text = write_run_inputs(tmp_path, no_bias=True)
    status, _, message = cli("train", config, "--data", text)
    assert status == 1 and "a device ran out of memory" in message


def test_an_operation_that_xla_lacks_is_named():
    function = XlaFunction(
        mesh_of(small_config()), lambda x: tf.strings.length(tf.as_string(x)), np.int32(0)
    )
    with pytest.raises(InputError, match="cannot compile TensorFlow's AsString"):
        function(1)


@pytest.mark.parametrize(
    ("blocks", "runs"),
    [
        ("a", [(0, 1, 1)]),
        ("aaaa", [(0, 1, 4)]),
        ("ababa", [(0, 2, 2), (4, 1, 1)]),
        ("baaa", [(0, 1, 1), (1, 1, 3)]),
        ("aabaabaabaa", [(0, 3, 3), (9, 1, 2)]),
    ],
)
def test_blocks_are_covered_by_repeating_patterns(blocks, runs):
    assert find_runs(blocks) == [Run(*run) for run in runs]
