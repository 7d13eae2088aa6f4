import json
import re
import shlex

import pytest

import gptmesh
from gptmesh.cluster import engine, machine
from gptmesh.cluster.job import can_share
from gptmesh.cluster.members import Cluster
from gptmesh.config import parse_overrides, read_config_values, write_run_config
from gptmesh.errors import InputError
from gptmesh.mesh.tiling import count_microbatches
from gptmesh.plan import mesh_choice, search
from gptmesh.plan.hardware import gpu
from gptmesh.plan.mesh_choice import fit_for_training
from gptmesh.runs.job import join_to_train
from tests.helpers import on_mesh, small_config, write_run_inputs

GPT2 = {"n_layer": 12, "n_head": 12, "n_embd": 768, "n_ctx": 1024, "attention_types": None}


def gpt2(**changes):
    return small_config(**GPT2 | {"n_vocab": 50257} | changes)


@pytest.fixture
def computer(monkeypatch):
    def has(cores, gibibytes):
        monkeypatch.setattr(machine, "usable_cores", lambda: cores)
        monkeypatch.setattr(machine, "usable_memory", lambda: int(gibibytes * 2**30))

    return has


@pytest.mark.parametrize(
    ("cores", "gibibytes", "batch", "mesh_shape", "microbatches"),
    [
        (8, 64, 64, "all:8", 2),  # Of 4,096 tokens at most.
        (8, 64, 12, "all:4", 1),  # The replicas divide both the cores and the batch.
        (8, 64, 7, "all:1", 7),
        (8, 7, 32, "all:2", 16),  # Each replica has gradients of its own.
        (8, 2, 32, "all:1", 32),
    ],
)
@pytest.mark.usefixtures("tensorflow_kernels")
def test_the_mesh_is_chosen_from_cores_memory_and_batch(
    cores, gibibytes, batch, mesh_shape, microbatches, computer
):
    computer(cores, gibibytes)
    config = fit_for_training(gpt2(train_batch_size=batch))
    assert (config.mesh_shape, count_microbatches(config)) == (mesh_shape, microbatches)


@pytest.mark.usefixtures("native_kernels")
@pytest.mark.parametrize(
    ("cores", "batch", "mesh_shape"),
    [(2, 64, "all:1"), (8, 64, "all:1"), (32, 64, "all:4"), (32, 6, "all:2"), (20, 7, "all:1")],
)
def test_on_native_kernels_a_replica_has_eight_cores_at_least(cores, batch, mesh_shape, computer):
    computer(cores, 64)
    assert fit_for_training(gpt2(train_batch_size=batch)).mesh_shape == mesh_shape


def test_a_precision_that_the_processor_lacks_is_announced(monkeypatch, caplog):
    monkeypatch.setattr(machine, "_read", lambda _: [])
    fit_for_training(small_config(precision="bfloat16"))
    assert "slower than float32" in caplog.text


def test_the_advice_for_a_model_that_will_not_fit_makes_it_fit(computer, caplog):
    computer(2, 4)
    config = gpt2(train_batch_size=16, **on_mesh("x:1"))
    assert fit_for_training(config) == config
    advice = re.search(r"there is 4 GiB\. With (.*) it needs", caplog.text)[1]
    caplog.clear()
    fit_for_training(config.replace(**parse_overrides(shlex.split(advice)[1::2])))
    assert not caplog.text


def test_a_model_too_large_for_one_process_is_told_how_many_it_needs(computer, caplog):
    computer(2, 2)
    fit_for_training(gpt2())
    assert re.search(r"It fits on [24] processes .* --set mesh_shape=", caplog.text)


def test_auto_layout_keeps_the_mesh(computer):
    computer(4, 64)
    config = fit_for_training(gpt2(train_batch_size=2, **on_mesh("x:2,y:2 embd:x")), "layout")
    assert config.mesh_shape == "x:2,y:2"
    assert (config.shards("batch"), config.shards("heads"), config.shards("embd")) == (2, 2, 1)


def test_auto_mesh_replaces_one_that_is_too_large_for_the_machine(computer):
    computer(4, 64)
    config = gpt2(train_batch_size=256, **on_mesh("x:64,y:4 batch:x,heads:y"))
    with pytest.raises(InputError, match="has 256 devices"):
        fit_for_training(config)
    assert fit_for_training(config, "mesh").mesh_axes == {"all": 4}


@pytest.mark.parametrize(
    ("gpus", "batch", "gibibytes", "shards"),
    [
        (0, 8, 64, (4, 1)),
        (2, 8, 64, (8, 1)),
        (0, 2, 64, (2, 2)),  # The batch is too small for them all.
        (0, 8, 2, (1, 4)),  # No process can hold the model.
    ],
)
def test_a_chosen_mesh_has_all_the_devices_of_all_processes(
    gpus, batch, gibibytes, shards, computer, monkeypatch
):
    computer(2, gibibytes)
    monkeypatch.setattr(mesh_choice, "find_cluster", lambda: Cluster(("a:1", "b:1", "c:1", "d:1")))
    monkeypatch.setattr(engine, "count_gpus", lambda: gpus)
    config = fit_for_training(gpt2(train_batch_size=batch))
    assert (config.shards("batch"), config.shards("heads")) == shards
    assert config.n_devices == 4 * max(1, gpus)


def test_a_chosen_mesh_gives_each_process_a_block_of_it(monkeypatch):
    monkeypatch.setattr(mesh_choice, "find_cluster", lambda: Cluster(("a:1", "b:1", "c:1")))
    monkeypatch.setattr(engine, "count_gpus", lambda: 2)
    # Two stages of three replicas would be faster, but would cut the second process in two.
    config = gpt2(n_layer=16, n_ctx=64, n_vocab=257, train_batch_size=96)
    assert search.best_layouts(config, gpu(), 6)[0].config.mesh_shape == "stages:2,data:3"
    assert can_share(fit_for_training(config, "mesh").mesh_axes, 3)


def test_a_choice_keeps_the_replicas_that_the_result_depends_on(computer):
    computer(4, 64)
    adasum = gpt2(gradient_combination="adasum", **on_mesh("x:2,y:2 batch:x"))
    assert fit_for_training(adasum, "mesh").shards("batch") == 2
    weighted = gpt2(gradient_combination="weighted", replica_weights=[1, 3])
    assert fit_for_training(weighted).mesh_shape == "all:2"


def test_a_gpu_that_is_too_small_is_noticed(monkeypatch, tmp_path, caplog):
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho 81920, Large\necho 3072, Small\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(engine, "count_gpus", lambda: 2)
    fit_for_training(gpt2(**on_mesh("x:2 batch:x")))
    assert "there is 2.76 GiB" in caplog.text


@pytest.mark.parametrize(("auto", "kept"), [("mesh", None), ("layout", "x:16")])
def test_a_layout_that_is_to_be_replaced_need_not_be_valid(auto, kept):
    keys = ["mesh_shape=x:16", "layout=batch:x", "train_batch_size=8"]
    config = join_to_train(read_config_values("quickstart", keys), auto)[1].build()
    assert (config.mesh_shape, config.layout_rules) == (kept, {})


def test_a_runs_own_mesh_gives_way_on_a_smaller_machine(computer, tmp_path):
    write_run_config(str(tmp_path), gpt2(train_batch_size=32, **on_mesh("all:32 batch:all")))
    for cores, mesh in ((32, "all:32"), (4, None)):
        computer(cores, 64)
        assert join_to_train(read_config_values(str(tmp_path)), None)[1].build().mesh_shape == mesh


def test_a_run_that_is_resumed_by_its_config_keeps_the_mesh_that_was_chosen(
    computer, tmp_path, uncompiled
):
    keys = on_mesh("all:2 batch:all") | {"tokens_per_mb_per_replica": 16, "train_steps": 1}
    gptmesh.train(*write_run_inputs(tmp_path, **keys))
    path, _ = write_run_inputs(tmp_path)
    path.write_text(
        json.dumps({k: x for k, x in json.loads(path.read_text()).items() if k not in keys})
    )
    computer(8, 64)
    resumed, new = (join_to_train(read_config_values(str(path)), None, x)[1] for x in (False, True))
    planned = ["mesh_shape", "layout", "tokens_per_mb_per_replica"]
    assert [resumed.values[key] for key in planned] == [keys[key] for key in planned]
    _, planned_anew = join_to_train(read_config_values(str(path)), "mesh")
    assert [x.values.get(key) for x in (new, planned_anew) for key in planned] == [None] * 6


def test_an_evaluator_task_does_not_train(monkeypatch):
    monkeypatch.setenv("TF_CONFIG", '{"cluster": {}, "task": {"type": "evaluator"}}')
    with pytest.raises(InputError, match="--watch"):
        join_to_train(read_config_values("quickstart"), None)
