"""All of `--tpu` that runs without one. Every test replaces the resolver or the connection."""

import json

import numpy as np
import pytest

import gptmesh
from gptmesh.errors import InputError
from gptmesh.mesh import tpu
from gptmesh.plan.mesh_choice import fit_for_training
from gptmesh.runtime import tf
from tests.fake_tpu import EmulatedTpu, topology
from tests.helpers import (
    DROPOUT,
    assert_all_close,
    logged,
    on_mesh,
    random_weights,
    small_config,
    stored_arrays,
    train_steps,
    write_run_inputs,
)

pytestmark = pytest.mark.usefixtures("uncompiled")

ONE_LAYER = {"n_layer": 1, "attention_types": None}
MODERN = {"n_kv_head": 2} | dict.fromkeys(
    ("rotary_emb", "rms_norm", "qk_norm", "mlp_glu", "no_bias", "mask_documents"), True
)
LINEAR = {"attention_types": [[["linear"], 1]], "qkv_bias": False}


class Resolver:
    """Describes two hosts, whose addresses nothing connects to."""

    def __init__(self, name):
        if name != "pod":
            raise ValueError(f"Could not lookup TPU metadata from name '{name}'.\nMore.")

    def master(self):
        return "grpc://first.invalid:8470"

    def cluster_spec(self):
        return tf.train.ClusterSpec({"worker": ["first.invalid:8470", "second.invalid:8470"]})

    def get_job_name(self):
        return "worker"


@pytest.fixture(autouse=True)
def no_real_tpu(monkeypatch):
    monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", Resolver)
    monkeypatch.setattr(tpu, "_initialize", lambda *_: topology(hosts=2, cores_per_host=2))


@pytest.fixture
def emulated(monkeypatch):
    fake = EmulatedTpu.of(4)
    monkeypatch.setattr(tpu, "_connect", lambda _: fake)
    return fake


def test_each_core_gets_its_own_rows_and_variables_in_one_replicated_program():
    config = small_config(**ONE_LAYER, **on_mesh("x:2,y:2 batch:x,heads:y"))
    with tpu.connected("pod"), tf.Graph().as_default() as graph:
        cores = tpu.current().cores
        tokens = tf.compat.v1.placeholder(tf.int32, [None, None])
        gptmesh.model_fn({"tokens": tokens}, tokens, "train", {"config": config})
    assert sorted(cores) == [f"/job:worker/task:{t}/device:TPU:{n}" for t in "01" for n in "01"]
    [metadata] = (op for op in graph.get_operations() if op.type == "TPUReplicateMetadata")
    assert metadata.get_attr("num_replicas") == 4
    [call] = (op for op in graph.get_operations() if op.type == "StatefulPartitionedCall")
    assert call.get_attr("_tpu_replicate") == metadata.get_attr("_tpu_replicate")
    rows = call.inputs[0].op.inputs[0].op.inputs
    assert [x.value_index for x in rows] == [0, 0, 1, 1]
    handles = [x.op for x in call.inputs[2:] if not x.name.startswith("global_step")]
    assert len(handles) > 50
    for handle in handles:
        assert handle.type == "TPUReplicatedInput"
        assert [x.device for x in handle.inputs] == cores


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "keys"),
    [
        ("x:2,y:2 batch:x,heads:y,intermediate_expanded:y,vocab:y", MODERN | {"opt_name": "muon"}),
        pytest.param(
            "x:2,y:2 batch:x,embd:y,memory_length:y",
            {"recompute_grad": True, "tokens_per_mb_per_replica": 32},
            marks=pytest.mark.release,
        ),
        pytest.param(
            "x:2,y:2 sequence:x,vocab:y",
            LINEAR | {"opt_name": "adafactor", "reversible": True},
            marks=pytest.mark.release,
        ),
    ],
)
def test_xla_replicas_train_as_one_device_does(mesh, keys, emulated):
    config = small_config(**ONE_LAYER | DROPOUT | keys, epsilon=1e-4)
    weights = random_weights(config)
    expected = train_steps(config, 3, weights)
    with tpu.connected("emulated"):
        found = train_steps(config.replace(**on_mesh(mesh)), 3, weights)
    assert "all-reduce" in emulated.programs[0].text
    for figure in ("loss", "grad_norm"):
        np.testing.assert_allclose(found.series(figure), expected.series(figure), rtol=1e-4)
    assert_all_close(found.arrays, expected.arrays, atol=1e-4)


@pytest.mark.slow
def test_a_run_evaluates_samples_and_saves_as_it_does_on_one_device(emulated, tmp_path, cli):
    keys = {"train_steps": 2, "predict_steps": 1, "sample_tokens": 4, "epsilon": 1e-4}
    spread = on_mesh("x:2,y:2 batch:x,vocab:y") | {"split_weights": True}
    for name, changes, flags in (("cpu", {}, []), ("tpu", spread, ["--tpu", "emulated"])):
        config, text = write_run_inputs(tmp_path / name, **keys | changes)
        assert cli("train", config, "--data", text, *flags)[0] == 0
    cpu, on_tpu = (tmp_path / name / "run" for name in ("cpu", "tpu"))
    assert "opt-barrier" in emulated.programs[0].text
    assert_all_close(stored_arrays(on_tpu), stored_arrays(cpu), atol=1e-4)
    assert logged(on_tpu, "eval")[-1]["loss"] == pytest.approx(
        logged(cpu, "eval")[-1]["loss"], 1e-4
    )
    assert (on_tpu / "samples.jsonl").read_text() == (cpu / "samples.jsonl").read_text()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (on_mesh("x:8 batch:x"), "has 8 devices, and the TPU has 4 cores"),
        ({"offload": True}, '"offload" cannot work on a TPU'),
        ({"moe_layers": [0]}, '"moe_layers" cannot work on a TPU'),
        ({"precision": "float16"}, 'no "float16"'),
    ],
)
def test_what_cannot_work_there_is_refused_by_name(keys, message):
    with tpu.connected("pod"), pytest.raises(InputError, match=message):
        fit_for_training(small_config(**keys))


def test_a_chosen_mesh_has_all_the_cores():
    with tpu.connected("pod"):
        assert fit_for_training(small_config()).mesh_shape == "all:4"
    assert tpu.current() is None


def test_a_tpu_that_cannot_be_reached_gives_one_line():
    with pytest.raises(InputError, match=r'^--tpu: "typo" cannot be used \(Could not.*\'\.\)'):
        tpu.connected("typo").__enter__()


def test_several_processes_are_refused(monkeypatch):
    cluster = {"worker": ["first.invalid:1", "second.invalid:1"]}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": {"type": "worker"}}))
    with pytest.raises(InputError, match="one process"):
        tpu.connected("pod").__enter__()
