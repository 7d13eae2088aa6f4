"""int16 and `auto`: what is chosen, what is recorded, and what opens where."""

import json
import logging
import shutil

import numpy as np
import pytest

import gptmesh
from gptmesh.cluster import machine
from gptmesh.cluster.engine import Accelerators
from gptmesh.cluster.job import ONE_PROCESS, Job
from gptmesh.kernels import library
from gptmesh.mesh import precision
from tests.helpers import (
    StopAt,
    assert_same_bits,
    gradients,
    logged,
    on_mesh,
    random_weights,
    small_config,
    stored_arrays,
    train_steps,
    write_run_inputs,
)

pytestmark = pytest.mark.usefixtures("native_kernels")

MODEL = {"n_layer": 1, "n_embd": 64, "n_ctx": 64, "attention_types": None}
RUN = {"n_embd": 64, "n_ctx": 64, "precision": "auto", "train_steps": 4, "steps_per_checkpoint": 2}


def pretend(patch, gain, bfloat16=False, amx=False):
    patch.setattr(precision, "int16_gain", lambda _: gain)
    patch.setattr(machine, "has_amx", lambda: amx)
    patch.setattr(machine, "has_instructions_for", lambda x: bfloat16 or x != "bfloat16")


def recorded(run):
    return json.loads((run / "config.json").read_text())["precision"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """An unbroken run for which `auto` chose int16, and one stopped half-way."""
    if library.available() == [library.TENSORFLOW]:
        pytest.skip("the native kernels are not built")
    root = tmp_path_factory.mktemp("runs")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv(library.VARIABLE, raising=False)
        pretend(patch, 2.0)
        for name, hooks in (("unbroken", []), ("half", [StopAt(2)])):
            gptmesh.train(*write_run_inputs(root / name, **RUN), hooks=hooks)
    return root / "unbroken/run", root / "half/run"


@pytest.fixture(scope="module")
def in_float32():
    config = small_config(**MODEL)
    return gradients(config, random_weights(config))


@pytest.mark.parametrize("mesh", ["all:1", "x:2 heads:x,intermediate_expanded:x,vocab:x"])
def test_int16_gives_float32s_gradients_but_for_rounding(mesh, in_float32):
    config = small_config(**MODEL, **on_mesh(mesh), precision="int16")
    (loss, found), (exact_loss, exact) = gradients(config, random_weights(config)), in_float32
    assert loss == pytest.approx(exact_loss, abs=2e-4)
    matrices = [name for name in exact if name.endswith(("kernel", "wte"))]
    errors = [np.linalg.norm(found[x] - exact[x]) / np.linalg.norm(exact[x]) for x in matrices]
    # Another order of float32 sums would stay below the first, and bfloat16 passes the second.
    assert min(errors) > 1e-5 and max(errors) < 2e-3


@pytest.mark.parametrize(
    ("processor", "choice"),
    [
        ({"gain": 1.0}, "float32"),
        ({"gain": 1.3}, "int16"),
        ({"gain": 1.0, "bfloat16": True}, "bfloat16"),
        ({"gain": 2.0, "bfloat16": True}, "int16"),
        ({"gain": 2.0, "bfloat16": True, "amx": True}, "bfloat16"),
    ],
)
def test_auto_chooses_by_processor_and_for_training_alone(processor, choice, monkeypatch, cli):
    pretend(monkeypatch, **processor)
    config = precision.for_training(small_config(precision="auto"), ONE_PROCESS, None)
    assert (config.precision, precision.for_inference(config).precision) == (choice, "float32")
    assert json.loads(cli("info", "--json")[1])["auto_precision"] == choice


@pytest.mark.parametrize(("has_it", "choice"), [(True, "bfloat16"), (False, "float32")])
def test_auto_is_bfloat16_on_a_gpu_that_has_it(has_it, choice, monkeypatch):
    monkeypatch.setattr(precision, "accelerators", lambda: Accelerators("gpu", 1))
    monkeypatch.setattr(precision, "gpus_have_bfloat16", lambda: has_it)
    config = precision.for_training(small_config(precision="auto"), ONE_PROCESS, None)
    assert config.precision == precision.for_inference(config).precision == choice


def test_processes_that_would_choose_differently_all_take_float32(monkeypatch):
    monkeypatch.setattr(Job, "gather", lambda *_: ["int16", "bfloat16"])
    config = precision.for_training(small_config(precision="auto"), ONE_PROCESS, None)
    assert config.precision == "float32"


def test_the_gain_is_measured():
    assert 0.05 < precision.int16_gain(library.chosen()) < 10


def test_a_run_resumes_with_its_choice_bit_for_bit(runs, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "gptmesh")
    pretend(monkeypatch, 1.0)
    run = shutil.copytree(runs[1], tmp_path / "run")
    gptmesh.train(*write_run_inputs(tmp_path, **RUN), hooks=[StopAt(3)])
    gptmesh.train(run, precision="auto")
    assert caplog.text.count('Precision: int16, which "auto" keeps') == 2
    assert recorded(run) == "int16" and "Changed" not in caplog.text
    assert_same_bits(stored_arrays(run), stored_arrays(runs[0]))


@pytest.mark.parametrize(("asked", "expected"), [({}, "float32"), ({"precision": "auto"}, "int16")])
def test_only_an_override_makes_auto_replace_a_named_precision(
    asked, expected, tmp_path, monkeypatch
):
    pretend(monkeypatch, 2.0)
    keys = {"train_steps": 2, "eval_steps": 0}
    gptmesh.train(*write_run_inputs(tmp_path, **keys, precision="float32"), hooks=[StopAt(1)])
    gptmesh.train(*write_run_inputs(tmp_path, **keys, precision="auto"), **asked)
    assert recorded(tmp_path / "run") == expected
    assert gptmesh.load_config(tmp_path / "run").auto_precision == bool(asked)


def test_a_new_choice_outlasts_a_run_that_ends_before_it_saves(tmp_path, monkeypatch):
    class Killed(gptmesh.Hook):
        def after_step(self, state):
            state.can_save = False
            raise SystemExit

    pretend(monkeypatch, 2.0)
    run, keys = tmp_path / "run", {"train_steps": 3, "eval_steps": 0}
    gptmesh.train(*write_run_inputs(tmp_path, **keys, precision="float32"), hooks=[StopAt(1)])
    with pytest.raises(SystemExit):
        gptmesh.train(run, precision="auto", hooks=[Killed()])
    gptmesh.train(run)
    assert recorded(run) == "int16"


def test_a_chosen_int16_is_chosen_again_where_it_cannot_run(runs, monkeypatch):
    pretend(monkeypatch, 2.0)
    monkeypatch.setenv(library.VARIABLE, library.TENSORFLOW)
    config = precision.for_training(gptmesh.load_config(runs[0]), ONE_PROCESS, None)
    assert config.precision == "float32"


@pytest.mark.parametrize("record", ["auto", "float16"])
def test_a_record_that_is_none_of_autos_choices_is_not_kept(record, monkeypatch):
    pretend(monkeypatch, 2.0)
    config = precision.for_training(small_config(precision="auto"), ONE_PROCESS, record)
    assert config.precision == "int16"


def test_a_runs_config_is_auto_until_its_precision_is_changed(runs, tmp_path, monkeypatch):
    config = gptmesh.load_config(runs[0])
    assert (config.precision, precision.for_inference(config).precision) == ("int16", "float32")
    assert not gptmesh.load_config(runs[0], ["precision=int16"]).auto_precision
    pretend(monkeypatch, 2.0)
    keys = json.loads((runs[0] / "config.json").read_text())
    keys |= {"precision": "float32", "model_path": str(tmp_path / "copy"), "eval_steps": 0}
    (tmp_path / "copy.json").write_text(json.dumps(keys))
    gptmesh.train(tmp_path / "copy.json", write_run_inputs(tmp_path)[1], train_steps=1)
    assert recorded(tmp_path / "copy") == "float32"


def test_an_estimator_keeps_the_choice_too(tmp_path, monkeypatch):
    for gain in (2.0, 1.0):
        pretend(monkeypatch, gain)
        train_steps(small_config(**MODEL, precision="auto"), 1, model_path=tmp_path)
    manifest = json.loads((tmp_path / "checkpoints/step-2/manifest.json").read_text())
    assert manifest["config"]["precision"] == "int16"


def test_validation_and_eval_are_in_float32_unless_int16_is_named(runs, cli):
    auto, named = (
        json.loads(cli("eval", runs[0], "--json", *flags)[1])["loss"]
        for flags in ([], ["--set", "precision=int16"])
    )
    assert auto == logged(runs[0], "eval")[-1]["loss"]
    assert named != auto and named == pytest.approx(auto, abs=1e-3)


@pytest.mark.usefixtures("uncompiled")
def test_an_int16_run_opens_and_resumes_without_native_kernels(runs, tmp_path, monkeypatch, cli):
    run = shutil.copytree(runs[1], tmp_path / "run")
    stored = json.loads((run / "config.json").read_text())
    assert stored.pop("auto_precision")  # Without it, the run named int16.
    (run / "config.json").write_text(json.dumps(stored))
    pretend(monkeypatch, 2.0)
    monkeypatch.setenv(library.VARIABLE, library.TENSORFLOW)
    status, _, messages = cli("eval", run)
    assert status == 0 and messages.count("so this model runs in float32") == 1
    status, _, messages = cli("train", run)
    assert status == 0 and 'Changed: precision from "int16" to "float32"' in messages
    assert logged(run, "train")[-1]["loss"] == pytest.approx(
        logged(runs[0], "train")[-1]["loss"], abs=1e-3
    )
    assert cli("train", runs[0])[0] == 0  # A finished run has nothing to refuse.


@pytest.mark.parametrize("without", ["tensorflow_kernels", "xla_engine"])
def test_training_in_int16_is_refused_without_native_kernels(without, request, tmp_path, cli):
    request.getfixturevalue(without)
    config, text = write_run_inputs(tmp_path, precision="int16")
    status, _, message = cli("train", config, "--data", text)
    assert status == 2 and message.count("\n") == 1 and "--set precision=auto" in message
    with pytest.raises(gptmesh.InputError, match="needs the native kernels"):
        train_steps(small_config(precision="int16"), 1)


def test_a_plan_is_in_the_precision_of_its_hardware(monkeypatch, cli):
    pretend(monkeypatch, 2.0)
    for hardware, choice in (("cpu", "int16"), ("h100", "bfloat16")):
        plan = cli("plan", "quickstart", "--hardware", hardware, "--json")[1]
        assert json.loads(plan)["precision"] == choice
    status, _, message = cli("plan", "quickstart", "--hardware=h100", "--set", "precision=int16")
    assert status == 2 and "int16 is for processors" in message
